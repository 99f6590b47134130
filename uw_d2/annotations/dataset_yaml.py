"""Ultralytics' dataset YAML: its keys, and the directories and lists that it refers to."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

import yaml

from uw_d2.annotations.split_names import parse_split_name
from uw_d2.errors import UserError

YAML_SUFFIXES = (".yaml", ".yml")
MAX_YAML_BYTES = 1_000_000


@dataclass(frozen=True)
class DatasetYaml:
    """A parsed dataset YAML ``file``. All scalars in ``document`` are strings."""

    file: Path
    document: dict[str, Any]
    root: Path
    """The directory that the key ``path`` names if it exists, else the directory of ``file``."""
    split_paths: dict[str, list[Path]]
    """The existing image directories and list files of each split."""
    missing_paths: list[str]
    """The entries that do not exist, as ``key: value``."""

    @property
    def has_classes(self) -> bool:
        """Whether the file has ``names`` or ``nc``, and not only paths."""
        return "names" in self.document or "nc" in self.document

    @property
    def scope(self) -> Path:
        """The innermost directory that contains ``root`` and all ``split_paths``."""
        paths = [path for paths in self.split_paths.values() for path in paths]
        # On Windows, the file may be on another drive than the images.
        if not paths or paths[0].drive == self.root.drive:
            paths.append(self.root)
        return require_common_directory(paths, self.file)

    def find_data_directories(self) -> list[Path]:
        """Return the directories that contain the images and labels, none inside another."""
        directories = set() if self.split_paths else {self.root}
        for path in (path for paths in self.split_paths.values() for path in paths):
            image_directories = {path}
            if path.is_file():
                image_directories = self._find_external_directories(path)
            if path.is_relative_to(self.root):
                directories.add(self.root)
            for directory in image_directories:
                prefix, separator, suffix = f"{directory.as_posix()}/".rpartition("/images/")
                directories |= {directory, Path(f"{prefix}/labels/{suffix}") if separator else path}
        return sorted(
            path for path in directories if path.is_dir() and directories.isdisjoint(path.parents)
        )

    def _find_external_directories(self, list_file: Path) -> set[Path]:
        """Return the directories of the listed images that have no copy under ``root``."""
        lines = list_file.read_text("utf-8-sig", errors="replace").splitlines()
        examples = {os.path.dirname(x): x for x in map(normalize_separators, lines) if x}
        return {
            image.parent
            for line in examples.values()
            if os.path.isfile(image := join_path(list_file.parent, line))
            and not any(map(os.path.isfile, _list_suffixes(self.root, line)))
        }


def read_dataset_yaml(file: Path, boundary: Path | None = None) -> DatasetYaml | None:
    """Read the YAML ``file``, or return ``None`` if it has neither classes nor split paths.

    Args:
        boundary: If given, paths outside this directory count as missing.
    """
    document = read_yaml(file)
    if not isinstance(document, dict):
        return None

    def find_existing(candidates: list[Path]) -> list[Path]:
        inside = (path for path in candidates if not boundary or path.is_relative_to(boundary))
        return list(filter(os.path.exists, inside))

    declared_root = document.get("path") if isinstance(document.get("path"), str) else None
    roots = [join_path(file.parent, declared_root or ""), file.parent]
    if declared_root:
        roots += [*_list_suffixes(file.parent, declared_root), join_path(Path.cwd(), declared_root)]
    roots = list(dict.fromkeys(find_existing(roots)))
    split_paths, missing_paths, used_roots = defaultdict(list), [], list[Path]()
    for key, entries in document.items():
        split = parse_split_name(key).unqualified_split
        for entry in entries if isinstance(entries, list) else [entries]:
            if not (split and isinstance(entry, str)) or entry in ("", "null", "~"):
                continue
            # Roboflow writes `../train/images` for a directory next to the YAML file.
            local_entry = normalize_separators(entry).removeprefix("../")
            candidates = [join_path(root, name) for name in (local_entry, entry) for root in roots]
            candidates += (path for root in roots for path in _list_suffixes(root, entry))
            if paths := find_existing(candidates):
                split_paths[split].append(paths[0])
                used_roots += filter(paths[0].is_relative_to, roots)
            else:
                missing_paths.append(f"{key}: {entry}")
    root = next(iter(used_roots or roots), file.parent)
    config = DatasetYaml(file, document, root, dict(split_paths), missing_paths)
    paths = [path for paths in split_paths.values() for path in paths]
    has_splits = len(split_paths) > 1 and all(x.is_dir() or x.suffix == ".txt" for x in paths)
    return config if config.has_classes or has_splits else None


def read_yaml(file: Path) -> Any:
    """Return the content of the YAML ``file`` with strings as scalars, or raise ``UserError``."""
    if (byte_count := file.stat().st_size) > MAX_YAML_BYTES:
        raise UserError(
            f"{file}: has {byte_count:,} bytes, expected at most {MAX_YAML_BYTES:,} of YAML."
        )
    try:
        # BaseLoader parses all scalars as strings, so a class named `no` or `007` keeps its name.
        return yaml.load(file.read_bytes(), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise UserError(f"{file}: not valid YAML ({' '.join(str(error).split())}).") from None


def require_common_directory[T: PurePath](paths: Sequence[T], yaml_file: Path) -> T:
    """Return the innermost path that contains all ``paths``, which ``yaml_file`` declares."""
    for candidate in (paths[0], *paths[0].parents):
        if all(path.is_relative_to(candidate) for path in paths):
            return candidate
    drives = " and ".join(sorted({path.drive for path in paths}))
    raise UserError(f"{yaml_file}: its paths are on {drives}. Move them to one drive.")


def normalize_separators(declared_path: str) -> str:
    """Return ``declared_path`` without surrounding whitespace, and with forward slashes."""
    return declared_path.strip().replace("\\", "/")


def join_path(directory: Path, declared_path: str) -> Path:
    """Return ``declared_path`` relative to ``directory``, without ``.`` and ``..`` components."""
    return Path(os.path.normpath(directory / normalize_separators(declared_path)))


def _list_suffixes(root: Path, declared_path: str) -> list[Path]:
    """Join ``root`` with each suffix of ``declared_path``, whose prefix is another machine's."""
    path = PureWindowsPath(declared_path)
    parts = [part for part in path.parts if part not in ("..", path.anchor)]
    # `test/images` must not become `images`.
    stop = len(parts) - (len(parts) > 1 and parts[-1] == "images" and _is_split(parts[-2]))
    return [root.joinpath(*parts[start:]) for start in range(stop)]


def _is_split(name: str) -> bool:
    return bool(parse_split_name(name).split)
