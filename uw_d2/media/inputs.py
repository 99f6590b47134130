"""Discovery of the images and videos in a command's inputs, and of the chapters of a recording."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from uw_d2.errors import format_count
from uw_d2.media.image_io import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from uw_d2.utils.paths import find_named_inputs, format_suffix_counts

_GOPRO_NAME = re.compile(r"(?:GOPR|(G[XHP])(?!00)(\d\d))(\d{4})\.MP4", re.IGNORECASE)


@dataclass(frozen=True)
class MediaInputs:
    """The result of ``find_media``.

    Args:
        files: Absolute paths in natural order, by their name relative to the common directory.
        skipped_counts: The number of other files in the input directories, by lowercase suffix.
    """

    files: dict[Path, Path]
    skipped_counts: Counter[str]

    def format_skipped(self) -> str | None:
        """Return a one-line message about the skipped files, or ``None`` if there are none."""
        if not self.skipped_counts:
            return None
        return (
            f"Skipped {format_count(self.skipped_counts.total(), 'file')} with an unsupported "
            f"suffix: {format_suffix_counts(self.skipped_counts)}."
        )


def find_media(
    inputs: Sequence[Path], suffixes: Sequence[str] = IMAGE_SUFFIXES + VIDEO_SUFFIXES
) -> MediaInputs:
    """Find the files in ``inputs``, searching directories for the lowercase ``suffixes``."""
    skipped_counts: Counter[str] = Counter()
    return MediaInputs(find_named_inputs(inputs, suffixes, skipped_counts), skipped_counts)


def group_chapters(paths: Iterable[Path]) -> list[tuple[Path, ...]]:
    """Group the videos at ``paths`` by recording, in order of first appearance.

    GoPro chapters in one directory form a group, in chapter order. Recording numbers repeat
    between cards, so directories are never joined. Any other file is a group of one.
    """
    groups: defaultdict[object, list[Path]] = defaultdict(list)
    for path in paths:
        match = _GOPRO_NAME.fullmatch(path.name)
        key = (path.parent, (match[1] or "GP").upper(), match[3]) if match else path
        groups[key].append(path)
    return [tuple(sorted(group, key=get_chapter_index)) for group in groups.values()]


def get_chapter_index(path: Path) -> int:
    """Return the zero-based index of a GoPro chapter in its recording; 0 for any other file."""
    match = _GOPRO_NAME.fullmatch(path.name)
    if not match or not match[1]:
        return 0
    return int(match[2]) - (match[1].upper() != "GP")  # GP01 follows GOPR.


def get_chapter_path(path: Path, index: int) -> Path:
    """Return the path of chapter ``index`` of the GoPro recording of ``path``, else ``path``."""
    if not (match := _GOPRO_NAME.fullmatch(path.name)):
        return path
    prefix = (match[1] or "GP").upper()
    prefix = f"{prefix}{index + 1:02}" if prefix != "GP" else f"GP{index:02}" if index else "GOPR"
    return path.with_name((prefix if path.name[0] == "G" else prefix.lower()) + path.name[4:])
