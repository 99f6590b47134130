"""Finding the video or the images of a VIAME CSV file, which does not store their location."""

import json
import os
from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path, PureWindowsPath

from uw_d2.annotations.documents import read_json
from uw_d2.annotations.file_index import FileIndex
from uw_d2.errors import UserError
from uw_d2.media.image_io import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from uw_d2.media.inputs import get_chapter_index, group_chapters
from uw_d2.utils.file_io import write_bytes
from uw_d2.utils.paths import find_files, sort_naturally

UNFINISHED_SUFFIX = "-unfinished"
_VERSION_SUFFIXES = ("-corrected", "-verified", "", UNFINISHED_SUFFIX)
"""The stem suffixes of one table's versions, in order of precedence."""


def write_media_reference(csv_path: Path, files: Sequence[Path]) -> None:
    """Record the inputs of the VIAME file ``csv_path`` in a hidden file next to it.

    DIVE drops unknown metadata on export, so a field in the CSV would not survive a correction.

    Args:
        files: The chapters of a video, or the images of one directory, in order.
    """
    reference = {
        "csv_directory": os.path.abspath(csv_path.parent),
        "media_directory": os.path.abspath(files[0].parent),
        "files": [file.name for file in files],
    }
    write_bytes(get_reference_path(csv_path), json.dumps(reference).encode())


def get_reference_path(csv_path: Path) -> Path:
    """Return the file that ``write_media_reference`` writes for ``csv_path``."""
    return csv_path.with_name(f".{_split_version(csv_path)[0]}.media.json")


def read_media_reference(csv_path: Path) -> list[Path]:
    """Return the recorded inputs of ``csv_path``, or an empty list if none of them exists."""
    if not (path := get_reference_path(csv_path)).exists():
        return []
    reference = read_json(path)
    original_directory = Path(reference["media_directory"])
    directories = [original_directory]
    if original_directory.anchor == Path(reference["csv_directory"]).anchor:
        # The inputs may have moved together with the output, as on an external drive.
        relative_path = os.path.relpath(original_directory, reference["csv_directory"])
        directories.append(Path(os.path.normpath(csv_path.parent / relative_path)))
    for directory in directories:
        files = [directory / Path(name).name for name in reference["files"]]
        if any(map(os.path.isfile, files)):
            return files
    return []


def map_to_latest_versions(csv_paths: Collection[Path]) -> dict[Path, Path]:
    """Map each of ``csv_paths`` to the one that supersedes it, such as ``a-corrected.csv``."""
    latest: dict[tuple[Path, str], Path] = {}
    for path in sorted(csv_paths, key=lambda path: _split_version(path)[1]):
        latest.setdefault((path.parent, _split_version(path)[0]), path)
    return {path: latest[path.parent, _split_version(path)[0]] for path in csv_paths}


def is_overlay(file: Path) -> bool:
    """Return whether ``file`` is a visualization from ``predict`` or ``survey``, not an input."""
    if file.with_name("viame.csv").exists() and file.with_name("result.json").exists():
        return file.name in ("overlay.mp4", "cover.jpg") or file.name.startswith("maxn-")
    return any(x.name == "overlays" and x.with_name("viame").is_dir() for x in file.parents)


def list_images(directory: Path) -> list[Path]:
    """Return the images directly in ``directory``, in the order in which DIVE numbers them."""
    return sort_naturally(x for x in directory.glob("[!.]*") if x.suffix.lower() in IMAGE_SUFFIXES)


class VideoFinder:
    """Finds the video of a VIAME file by its name, under the root of ``file_index``."""

    def __init__(self, file_index: FileIndex) -> None:
        self._root = file_index.root

    def find_chapters(self, csv_path: Path, declared_name: str, is_only_table: bool) -> list[Path]:
        """Return the chapters of the video of ``csv_path``, or an empty list if there is none.

        Args:
            declared_name: The video's name in column 2, or an empty string.
            is_only_table: Whether no other VIAME file in its directory could own a video there.
        """
        # A survey writes `videos/NAME/viame.csv`.
        name = _split_version(csv_path)[0]
        name = csv_path.parent.name if name == "viame" else name
        names = [PureWindowsPath(declared_name).name, name]
        neighbors = self._videos_by_directory.get(csv_path.parent, [])
        matches = [video for video in neighbors if _has_name(video, names)]
        if not matches:
            videos = (x for videos in self._videos_by_directory.values() for x in videos)
            matches = [video for video in videos if _has_name(video, names)]
        if not matches:  # As in `dive_tracks.csv`.
            prefixes = name.rpartition("_")[0], name.rpartition("-")[0], name.partition(" (")[0]
            matches = [video for video in neighbors if _has_name(video, prefixes)]
        if not matches and is_only_table and not declared_name:
            matches = [chapters[0] for chapters in group_chapters(neighbors)]
        if len(matches) > 1:
            raise UserError(
                f"matches both {matches[0]} and {matches[1]}, expected one video. Put it next to "
                "its video, and give it the same stem."
            )
        if not matches or get_chapter_index(matches[0]):
            return matches
        groups = group_chapters(self._videos_by_directory[matches[0].parent])
        return next(list(chapters) for chapters in groups if matches[0] in chapters)

    @cached_property
    def _videos_by_directory(self) -> dict[Path, list[Path]]:
        videos: dict[Path, list[Path]] = {}
        for video in find_files(self._root, VIDEO_SUFFIXES):
            if not is_overlay(video):
                videos.setdefault(video.parent, []).append(video)
        return videos


def _has_name(video: Path, names: Sequence[str]) -> bool:
    return any(name.lower() in (video.stem.lower(), video.name.lower()) for name in names)


def _split_version(csv_path: Path) -> tuple[str, int]:
    """Return the stem of ``csv_path`` without its version suffix, and that suffix's rank."""
    suffix = max(filter(csv_path.stem.endswith, _VERSION_SUFFIXES), key=len)
    return csv_path.stem.removesuffix(suffix), _VERSION_SUFFIXES.index(suffix)
