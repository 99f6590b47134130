"""Resolving the image names in an annotation file, which do not say what they are relative to."""

import filecmp
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

from uw_d2.annotations.dataset_yaml import normalize_separators
from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.file_index import FileIndex, count_common_suffix, has_image_word
from uw_d2.annotations.split_names import SPLITS, TRAINVAL, parse_split_name
from uw_d2.errors import UserError, format_count
from uw_d2.media.image_io import IMAGE_SUFFIXES
from uw_d2.utils.paths import strip_common_directory

type _KeyFunction = Callable[[str], str]
type _Matches = dict[str, Path]
"""Images by their declared base name."""

_MAX_COMPARED_FILES = 20
_LABEL_STUDIO_PREFIX = re.compile(r"^(\?d=|[0-9a-f]{8}(-|__))")


class ImageResolver:
    """Finds the images that annotation files name, in ``file_index`` and next to its root.

    Names with the same directory part are resolved together, to whole directories. With a search
    per image, a missing one could be replaced by a frame with the same name from another dive.
    """

    def __init__(self, file_index: FileIndex) -> None:
        self._file_index = file_index
        self._list_directory = cache(_list_directory)
        self._index_scope = cache(self._build_scope_index)

    def resolve_names(
        self, file: Path, names: Sequence[str], diagnostics: Diagnostics
    ) -> list[Path | None]:
        """Return the image for each of ``names``, which the annotation ``file`` declares.

        A missing image gives ``None`` and an error in ``diagnostics``. Raises ``UserError`` if no
        image is found, or if several directories match equally well.
        """
        paths = [normalize_separators(name).rpartition("/") for name in names]
        groups: dict[str, set[str]] = defaultdict(set)
        for directory, separator, base_name in paths:
            groups[directory + separator].add(base_name)
        matches = {
            directory: self._resolve_group(file, directory, base_names, diagnostics)
            for directory, base_names in groups.items()
        }
        _remove_contested_matches(matches)
        images = [matches[directory + separator].get(name) for directory, separator, name in paths]
        if names and not any(images):
            raise UserError(
                f"no such image as {names[0]!r} under {self._file_index.root}, and none of the "
                f"{format_count(len(names), 'image')} that it lists. Put them in that directory."
            )
        self._check_split(file, filter(None, images), diagnostics)
        for name, (_, _, base_name), image in zip(names, paths, images, strict=True):
            if not image:
                others = self._index_scope(self._file_index.root, _get_name_key)[0]
                directories = ", ".join(map(str, others.get(_get_name_key(base_name), [])[:3]))
                diagnostics.errors.append(
                    f"{file}, image {name}: no such image next to the others. Add it, or remove "
                    "its entry." + (f" A file in {directories} has its name." * bool(directories))
                )
        return images

    def _check_split(self, file: Path, images: Iterable[Path], diagnostics: Diagnostics) -> None:
        file_split = parse_split_name(file.stem).split
        for directory in sorted(set(map(os.path.dirname, images))) if file_split in SPLITS else ():
            (name,) = strip_common_directory([Path(directory)], [Path(directory), file.parent])
            if _infer_split(name.parts) not in (None, file_split):
                diagnostics.warnings.append(
                    f"{file}: its {file_split} images are taken from {directory}."
                )

    def _resolve_group(
        self, file: Path, declared_directory: str, names: set[str], diagnostics: Diagnostics
    ) -> _Matches:
        # labelme2coco's names are relative to its working directory.
        bases = [*file.parents, Path.cwd()]
        for base in bases if declared_directory else bases[:1]:
            matches = self._match_directory(base / declared_directory, names, _get_name_key)
            if len(matches) == len(names):
                return matches
        for get_key in (_get_name_key, _get_approximate_key):
            matches = {}
            for directories in self._iterate_candidates(file, declared_directory, names, get_key):
                candidates = {
                    path: self._match_directory(path, names, get_key) for path in directories
                }
                selected = _select_matches(file, declared_directory, candidates)
                matches = max(matches, selected, key=len)
                if 2 * len(matches) >= len(names):
                    break
            if matches and get_key is _get_approximate_key:
                name = min(matches)
                diagnostics.warnings.append(
                    f"{file}: its image names are matched without their extension or upload "
                    f"prefix, such as {name!r} to {matches[name]}."
                )
            if matches:
                return matches
        return {}

    def _iterate_candidates(
        self, file: Path, declared_directory: str, names: set[str], get_key: _KeyFunction
    ) -> Iterator[Iterable[Path]]:
        """Yield the directories that may hold ``names``, in widening scopes around ``file``."""
        parts = Path(declared_directory).parts
        suffixes = [parts[-2:], parts[-1:]] if parts else []
        if not parts and any(map(str.isdigit, parse_split_name(file.stem).qualifiers)):
            suffixes = [(file.stem,), (file.stem, "images")]
        for scope in self._file_index.iterate_search_scopes(file.parent):
            by_key, by_suffix = self._index_scope(scope, get_key)
            # With frame names that repeat in every dive, ranking all directories is quadratic.
            for suffix in suffixes:
                directories = by_suffix.get(suffix, [])
                if any(self._match_directory(path, names, get_key) for path in directories):
                    yield directories
                    break
            else:
                yield {path for name in names for path in by_key.get(get_key(name), ())}
        # Exporters prepend a directory of the original machine. labelme2coco appends a stale
        # `imagePath` to the directory that the image is in.
        variants = dict.fromkeys([parts, tuple(takewhile("..".__ne__, parts))])
        tails = [Path(*x[start:]) for x in map(list, variants) for start in range(len(x) + 1)]
        for base in (*file.parents, Path.cwd()):
            yield from ([base / tail] for tail in tails)

    def _build_scope_index(
        self, scope: Path, get_key: _KeyFunction
    ) -> tuple[dict[str, list[Path]], dict[tuple[str, ...], list[Path]]]:
        """Return the image directories in ``scope`` by their files' keys, and by path suffix."""
        by_key, by_suffix = defaultdict(list), defaultdict(list)
        for directory in self._file_index.find_image_directories(scope):
            by_suffix[directory.parts[-1:]].append(directory)
            by_suffix[directory.parts[-2:]].append(directory)
            for key in self._list_directory(directory, get_key):
                by_key[key].append(directory)
        return by_key, by_suffix

    def _match_directory(self, directory: Path, names: set[str], get_key: _KeyFunction) -> _Matches:
        if ".." in directory.parts:
            directory = Path(os.path.realpath(directory))
        files_by_key, matches = self._list_directory(directory, get_key), {}
        for name in names if files_by_key else ():
            files = files_by_key.get(get_key(name), [])
            if name in files or len(files) == 1:
                matches[name] = directory / (name if name in files else files[0])
        return matches


def _select_matches(
    file: Path, declared_directory: str, candidates: dict[Path, _Matches]
) -> _Matches:
    """Return the matches in the best directory, and in its peers that hold the other names."""
    candidates = {directory: matches for directory, matches in candidates.items() if matches}
    if len(candidates) < 2:
        return next(iter(candidates.values()), {})
    root = os.path.commonpath([file.parent, *candidates])
    file_parts = [*file.parent.relative_to(root).parts, file.stem]
    file_split, file_words = _infer_split(file_parts), list(map(_join_qualifiers, file_parts))

    def rank_by_name(directory: Path) -> tuple[int, ...]:
        parts = directory.relative_to(root).parts
        words = [_join_qualifiers(part) for part in parts if parse_split_name(part).qualifiers]
        return (
            count_common_suffix(Path(declared_directory).parts, directory.parts),
            bool(file_split) and _infer_split(parts) == file_split,
            file.stem.removeprefix("instances_") in parts,
            # `dive1_coco.json` describes `frames/dive1`.
            sum(any(word in other for other in file_words) for word in words),
        )

    def rank_by_convention(directory: Path) -> tuple[int, ...]:
        parts = directory.relative_to(root).parts
        is_image_directory = any(map(has_image_word, parts))
        return (
            not file_split or _infer_split(parts) in (None, file_split),
            directory == file.parent,
            is_image_directory,
            is_image_directory and not any(parse_split_name(x).qualifiers for x in parts[-1:]),
            len(candidates[directory]),
        )

    peers = _select_maxima(sorted(candidates), rank_by_name)
    max_count = max(len(candidates[directory]) for directory in peers)
    eligible = [directory for directory in peers if 2 * len(candidates[directory]) >= max_count]
    first = _select_maxima(eligible, rank_by_convention)[0]
    ranks = {directory: rank_by_convention(directory) for directory in peers}
    selected: _Matches = {}
    for directory in [first, *sorted(peers, key=ranks.__getitem__, reverse=True)]:
        matches = candidates[directory]
        if not selected.keys().isdisjoint(matches):
            for name in sorted(selected.keys() & matches)[:_MAX_COMPARED_FILES]:
                is_tie = ranks[selected[name].parent] == ranks[directory]
                if is_tie and not filecmp.cmp(selected[name], matches[name], shallow=False):
                    tied = (x[name] for path in peers if name in (x := candidates[path]))
                    raise UserError(
                        f"the image name {name!r} is ambiguous: it matches "
                        f"{' and '.join(map(str, list(tied)[:5]))}. Move this file into the "
                        "directory of its images, or add that directory to each image name."
                    )
        elif ranks[directory][0] == ranks[first][0]:
            selected |= matches
    return selected


def _remove_contested_matches(matches: dict[str, _Matches]) -> None:
    """If ``dive2/`` is missing, ``dive2/a.jpg`` must not resolve to the image ``dive1/a.jpg``."""
    claims = defaultdict(list)
    for declared_directory, group in matches.items():
        for name, image in group.items():
            claims[image].append((declared_directory, name))
    for image, claimants in claims.items():
        if len(claimants) > 1:
            lengths = [count_common_suffix(Path(x).parts, image.parent.parts) for x, _ in claimants]
            for (declared_directory, name), length in zip(claimants, lengths, strict=True):
                if length < max(lengths):
                    del matches[declared_directory][name]


def _select_maxima(paths: list[Path], get_rank: Callable[[Path], tuple[int, ...]]) -> list[Path]:
    ranks = list(map(get_rank, paths))
    max_rank = max(ranks)
    return [path for path, rank in zip(paths, ranks, strict=True) if rank == max_rank]


def _join_qualifiers(name: str) -> str:
    return f" {' '.join(parse_split_name(name).qualifiers)} "


def _infer_split(names: Sequence[str]) -> str | None:
    splits = (parse_split_name(name).split for name in reversed(names))
    return next((split for split in splits if split not in (None, TRAINVAL)), None)


def _list_directory(directory: Path, get_key: _KeyFunction) -> dict[str, list[str]]:
    files_by_key = defaultdict(list)
    try:
        names = os.listdir(directory)
    except OSError:
        return {}
    for name in names:
        if get_key is _get_name_key or name.lower().endswith(tuple(IMAGE_SUFFIXES)):
            files_by_key[get_key(name)].append(name)
    return files_by_key


def _get_name_key(name: str) -> str:
    """Windows ignores case, and macOS stores names in NFD."""
    return unicodedata.normalize("NFC", name).lower()


def _get_approximate_key(name: str) -> str:
    """Label Studio percent-encodes names and prepends a hash, and people convert image formats."""
    key = _LABEL_STUDIO_PREFIX.sub("", _get_name_key(unquote(name))).replace(" ", "_")
    stem, suffix = os.path.splitext(key)
    return stem if suffix in IMAGE_SUFFIXES else key
