"""The footage of each deployment: a video with its chapters, or the images of one directory."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from uw_d2.errors import UserError
from uw_d2.media.image_io import is_video
from uw_d2.media.inputs import group_chapters
from uw_d2.media.video_source import VideoSource
from uw_d2.survey.settings import Settings
from uw_d2.utils.file_io import hash_bytes, hash_file_sampled
from uw_d2.utils.paths import make_names_distinct, sort_naturally


@dataclass(frozen=True)
class SurveySource:
    """One recording, or one image set.

    Attributes:
        name: The value of the ``video`` column.
        files: The chapters or the images, in order.
        file_hashes: The content hash of each file, which is empty if the file cannot be read.
        boundaries: For an image set, optionally each image's quadrat as normalized XY pairs.
    """

    name: str
    files: tuple[Path, ...]
    file_hashes: tuple[str, ...] = ()
    boundaries: Sequence[Sequence[float]] = ()

    @property
    def is_video(self) -> bool:
        """False for an image set."""
        return is_video(self.files[0])

    @property
    def footage_hash(self) -> str:
        """A hash that does not change when the files are moved or copied."""
        names = [] if self.is_video else [path.name for path in self.files]
        return hash_bytes(repr((names, list(self.file_hashes))).encode())

    def format_failure(self, message: str) -> str:
        """Start ``message`` with ``name``, and remove the local directory, for the report."""
        reason = message.replace(f"{self.files[0].parent}{os.sep}", "")
        return f"{self.name}: {reason.removeprefix(f'{Path(self.name).name}: ')}"

    def with_hashes(self) -> Self:
        """Return a copy with ``file_hashes``."""
        return replace(self, file_hashes=tuple(map(_hash_readable_file, self.files)))

    def get_frame_settings(self, settings: Settings, frame_number: int) -> Settings:
        """Return ``settings`` with the boundary of image ``frame_number``, if it has its own."""
        return (
            replace(settings, boundary=self.boundaries[frame_number])
            if self.boundaries
            else settings
        )

    def open_video(self, settings: Settings) -> VideoSource:
        """Return the frames that ``settings`` samples from a video."""
        return VideoSource(self.files, settings.rate, settings.start, settings.end)


def group_sources(files: Mapping[Path, Path]) -> list[SurveySource]:
    """Return one source per recording and per directory of images.

    Args:
        files: Absolute paths by their relative name, as in ``MediaInputs``.
    """
    names = {path: name for name, path in files.items()}
    recordings = {group[0]: group for group in group_chapters(filter(is_video, names))}
    groups = defaultdict[Path, list[Path]](list)
    for path in names:
        if path in recordings or not is_video(path):
            groups[path if is_video(path) else path.parent].append(path)
    return [
        SurveySource(names[key].as_posix(), recordings[key])
        if key in recordings
        else SurveySource(
            get_directory_name(names[paths[0]], paths[0]), tuple(sort_naturally(paths))
        )
        for key, paths in groups.items()
    ]


def get_directory_name(name: Path, path: Path) -> str:
    """Return the name of a source that is the directory of ``path``, a file named ``name``."""
    return name.parent.as_posix() if name.parent.name else path.parent.name or "stills"


def choose_subdirectories(sources: Sequence[SurveySource]) -> list[str]:
    """Return a name for each source's output directories, which is unique on any file system."""
    # Flattened, so that a video's output directory is never inside that of an image set.
    flat_names = [
        Path("_".join(name.parts) + ("" if is_video(name) else ".x"))
        for name in (Path(source.name) for source in sources)
    ]
    return [name.stem for name in make_names_distinct(flat_names)]


def _hash_readable_file(path: Path) -> str:
    try:
        return hash_file_sampled(path)
    except UserError:
        return ""  # The job reports it when it reads the frames.
