"""Read access to the stored outputs of one deployment, without a model."""

import json
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uw_d2.errors import UserError
from uw_d2.media.capture_metadata import Position
from uw_d2.media.frame_source import ImageSource, SourceFrame
from uw_d2.media.video_source import VideoSource
from uw_d2.structures.types import ImageArray
from uw_d2.survey.detection_index import INDEX_FILE, DetectionIndex
from uw_d2.survey.frame_store import FrameStore, get_store_path, read_frame_store
from uw_d2.survey.measurements import RESULT_FILE, ResultRow
from uw_d2.survey.settings import Settings
from uw_d2.survey.sources import SurveySource
from uw_d2.survey.track_aggregation import TrackAggregator
from uw_d2.utils.file_io import hash_file_sampled

NAVIGATION_FILE = "navigation.npy"


@dataclass(frozen=True)
class Deployment:
    """A surveyed recording or image set. Its methods can be called from any thread.

    Attributes:
        survey_directory: The survey's directory.
        name: The value of the ``video`` column.
        subdirectory: The name of its directories in ``videos/`` and ``review/``.
        footage_hash: Identifies the content of ``files``, whatever the model and settings.
        files: The chapters of the video, or the images, in order. They may no longer exist.
        file_hashes: The content hash of each of ``files``.
        store_key: The name of its frame store in ``journals/``.
        settings: The survey's settings, with this deployment's ``start`` and ``end``.
        site: The site's name, from the sites table.
        area: The surveyed area in square meters, from the sites table.
        attributes: The further columns of the sites table, by heading.
        site_time: The recording time from the sites table, in ISO 8601.
        site_position: The latitude and longitude from the sites table.
        boundaries: For an image set, optionally each image's quadrat as normalized XY pairs.
    """

    survey_directory: Path
    name: str
    subdirectory: str
    footage_hash: str
    files: tuple[Path, ...]
    file_hashes: Sequence[str]
    store_key: str
    settings: Settings
    site: str | None = None
    area: float | None = None
    attributes: dict[str, str] = field(default_factory=dict)
    site_time: str | None = None
    site_position: Sequence[float] | None = None
    boundaries: Sequence[Sequence[float]] = ()

    @property
    def directory(self) -> Path:
        """The directory of its tables and figures."""
        return self.survey_directory / "videos" / self.subdirectory

    @cached_property
    def result(self) -> ResultRow:
        """The content of its ``result.json``."""
        path = self.directory / RESULT_FILE
        result = dict(json.loads(path.read_bytes())) if path.exists() else {}
        if result.get("journal") != self.store_key:
            raise UserError(
                f"{path} is missing, or from an unfinished survey. Repeat the survey command."
            )
        return result

    @property
    def recording_time(self) -> datetime | None:
        """The time of the first frame, from the sites table or else from the file."""
        text = self.site_time or self.result.get("recording_time")
        return datetime.fromisoformat(text) if text else None

    @property
    def position(self) -> Position | None:
        """From the sites table, or else the first of ``positions``, or else from the file."""
        located = self.positions[~np.isnan(self.positions[:, 0]), :2]
        file_position = self.result.get("latitude"), self.result.get("longitude")
        values = self.site_position or (
            located[0].round(7).tolist() if len(located) else file_position
        )
        return None if values[0] is None else Position(*values)

    @cached_property
    def positions(self) -> NDArray[np.float64]:
        """``(F, 4)`` latitude, longitude, depth and altitude at each frame of ``index``, or NaN.

        They are from the navigation log, or else from the EXIF of each image.
        """
        if (path := self.directory / NAVIGATION_FILE).exists():
            return np.asarray(np.load(path))
        positions = np.full((self.result["frames"], 4), np.nan)
        if images := self.result.get("images"):
            positions[:, :2] = np.array(
                [(item["latitude"], item["longitude"]) for item in images], float
            )
        return positions

    def compute_frame_datetimes(self) -> list[datetime | None]:
        """Return the date and time of each frame of ``index``, where it is known."""
        start = self.recording_time
        if self.sample_rate:
            return [start and start + timedelta(seconds=time) for time in self.index.times.tolist()]
        texts = [image["recording_time"] for image in self.result.get("images", ())]
        times = [datetime.fromisoformat(text) if text else None for text in texts]
        if not (start and self.site_time):
            return times
        # The sites table corrects the camera's clock.
        first_time = next(filter(None, times), None)
        return [
            start + (time.replace(tzinfo=None) - first_time.replace(tzinfo=None))
            if time and first_time
            else start
            for time in times
        ]

    def get_frame_settings(self, frame_number: int) -> Settings:
        """Return ``settings`` with the boundary of image ``frame_number``, if it has its own."""
        source = SurveySource(self.name, self.files, boundaries=self.boundaries)
        return source.get_frame_settings(self.settings, frame_number)

    @property
    def sample_rate(self) -> float | None:
        """Sampled frames per second. ``None`` for an image set."""
        sample_rate: float | None = self.result["rate"]
        return sample_rate

    @cached_property
    def index(self) -> DetectionIndex:
        """Its counts, detections and individuals. Format 1 has no index, and is tracked again."""
        if (path := self.directory / INDEX_FILE).exists():
            return DetectionIndex.load(path)
        classes = list(self.result["counts"])
        with self.open_store() as store:
            aggregator = TrackAggregator(store, self.sample_rate if classes else None)
            return DetectionIndex.from_tracks(store, aggregator, classes)

    def open_store(self) -> AbstractContextManager[FrameStore]:
        """Open its frame store for reading, in the calling thread.

        Raises:
            UserError: The store was deleted, or is damaged.
        """
        return read_frame_store(get_store_path(self.survey_directory, self.store_key))

    def read_thumbnail(self, individual_id: int) -> bytes | None:
        """Return the best JPEG of ``individual_id``. A track of under a second may have none."""
        individual = self.index.individuals[individual_id]
        if not individual.has_thumbnail:
            return None
        with self.open_store() as store:
            return store.get_thumbnail(individual.best_number, individual.best_position)

    def read_frame(self, number: int) -> ImageArray:
        """Decode the sampled frame ``number`` from the footage, as uint8 ``(H, W, 3)`` RGB.

        Raises:
            UserError: The footage has moved or changed, or has no such frame.
        """
        if not self.sample_rate:
            self._require_footage([number])
            return ImageSource([self.files[number]]).read_frame(0).load_image()
        try:
            time = float(self.index.times[self.index.get_frame_index(number)])
        except KeyError:
            raise UserError(f"{self.name} has no sampled frame {number}.") from None
        return self._video.read_frame(number, time).load_image()

    def iterate_frames(
        self, start: float, end: float, sample_rate: float = math.inf
    ) -> Iterator[SourceFrame]:
        """Decode a video from ``start`` to ``end``, in seconds as in the tables.

        Args:
            start: The first frame is the one at or after this time.
            end: Exclusive.
            sample_rate: Frames per second. By default, every frame.

        Raises:
            UserError: The footage has moved or changed, or has no frame in the interval.
        """
        return VideoSource(self._chapters, sample_rate, start, end).iterate_frames()

    @cached_property
    def _video(self) -> VideoSource:
        return VideoSource(self._chapters)

    @cached_property
    def _chapters(self) -> tuple[Path, ...]:
        self._require_footage(range(len(self.files) or 1))
        return self.files

    def _require_footage(self, file_indices: Sequence[int]) -> None:
        for index in file_indices:
            if index not in range(len(self.files)) or not (path := self.files[index]).is_file():
                raise UserError(
                    f"The footage of {self.name} is not at its recorded path. Repeat the survey "
                    "command with its current path."
                )
            if hash_file_sampled(path) != self.file_hashes[index]:
                raise UserError(f"{path} has changed since it was surveyed as {self.name}.")
