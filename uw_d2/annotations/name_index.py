"""Looking up images by the entries of a split list."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from uw_d2.annotations.dataset_yaml import join_path, normalize_separators
from uw_d2.annotations.file_index import count_common_suffix
from uw_d2.annotations.formats.mask_layouts import build_mask_key_function, get_stem_key
from uw_d2.annotations.split_names import parse_split_name
from uw_d2.media.image_io import IMAGE_SUFFIXES

_NAME_SUFFIXES = frozenset({*IMAGE_SUFFIXES, ".json", ".xml", ".txt"})


class NameIndex:
    """Looks up ``files`` by a list entry: a stem or file name, after any number of directories."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._all_files = files
        self._files: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for file in files:
            key = tuple(map(_normalize_name, (file.stem, *file.parts[-2:-4:-1])))
            for length in range(1, len(key) + 1):
                self._files[key[:length]].append(file)

    def find_files(self, entry: str, directory: Path) -> list[Path]:
        """Return the best matches for ``entry`` of a list in ``directory``."""
        *directories, name = _normalize_name(normalize_separators(entry)).split("/")
        stem, suffix = os.path.splitext(name)
        if suffix not in _NAME_SUFFIXES or (name,) in self._files:
            stem = name
        keys = ((stem, *directories[::-1][:length]) for length in (2, 1, 0))
        files: list[Path] = next(filter(None, map(self._files.get, keys)), [])
        if len(files) < 2:
            return files
        literal_directory = join_path(directory, entry).parent
        ranks = [
            (
                file.parent == literal_directory,
                count_common_suffix(directories, [part.lower() for part in file.parent.parts]),
                file.suffix.lower() == suffix,
            )
            for file in files
        ]
        max_rank = max(ranks)
        return [file for file, rank in zip(files, ranks, strict=True) if rank == max_rank]

    def find_aliased_files(self, entry: str, directory: Path) -> list[Path]:
        """Return the matches for an ``entry`` that names a mask, or has lost its leading zeros."""
        path = Path(normalize_separators(entry))
        if path.suffix.lower() not in _NAME_SUFFIXES:
            path = Path(f"{path}.png")
        if names := self._aliases.get(get_stem_key(path)):
            return [
                x for name in names for x in self.find_files(str(path.parent / name), directory)
            ]
        return self.find_files(str(path.parent / self._get_image_stem(path)), directory)

    @cached_property
    def _get_image_stem(self) -> Callable[[Path], str]:
        return build_mask_key_function(self._all_files)

    @cached_property
    def _aliases(self) -> dict[str, set[str]]:
        names = defaultdict(set)
        for file in self._all_files:
            if file.name == "img.png":  # LabelMe exports `a.json` to `a_json/img.png`.
                alias = file.parent.name.removesuffix("_json").lower()
                names[alias].add(f"{file.parent.name}/{file.name}")
            elif file.stem.isdecimal():  # Spreadsheets and pandas save `0012` as `12`.
                names[str(int(file.stem))].add(file.stem)
        return names

    def find_group(self, entry: str) -> list[Path]:
        """Return the frames of the dive or video ``entry``: its directory, or its name prefix."""
        name = _normalize_name(normalize_separators(entry)).rstrip("/").rpartition("/")[2]
        return self._groups.get(name) or self._groups.get(os.path.splitext(name)[0], [])

    @cached_property
    def _groups(self) -> dict[str, list[Path]]:
        groups = defaultdict(list)
        for file in self._all_files:
            stem = _normalize_name(file.stem)
            names = {stem[: match.start()] for match in re.finditer(r"[ _.-]", stem)}
            for name in names.union(map(_normalize_name, file.parts[-3:-1])):
                if len(name) > 1 and not parse_split_name(name).split:
                    groups[name].append(file)
        return groups


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFKC", name).lower()
