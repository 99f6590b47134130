"""Aggregation of detections into tracks, and confirmation of tracks as individuals."""

from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count, islice
from statistics import median
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.survey.frame_store import FrameDetection, Observation

_CONFIRMATION_SECONDS = 3
"""A track with this duration of detections is confirmed, regardless of its detection ratio."""
_MIN_DETECTION_RATIO = 0.5
_EDGE_MARGIN = 0.005
"""Relative to the frame's longer edge."""


class ThumbnailCandidate(NamedTuple):
    """A detection that can illustrate its track. The maximum is the best one."""

    has_thumbnail: bool
    is_inside_frame: bool
    score: float
    frame_number: int
    detection_index: int


@dataclass
class Track:
    """The statistics of the detections that have one track ID."""

    first_observation: Observation
    first_frame_index: int
    first_center: NDArray[Any]
    last_number: int = 0
    last_time: float | None = None
    detection_count: int = 0
    score_sums: Counter[str] = field(default_factory=Counter)
    sizes: "array[float]" = field(default_factory=lambda: array("f"))
    """Interleaved lengths and areas of the detections that do not touch the frame's edge."""
    best: ThumbnailCandidate = ThumbnailCandidate(False, False, 0, 0, 0)  # noqa: RUF009

    @property
    def label(self) -> str:
        """The class with the highest sum of scores."""
        return self.score_sums.most_common(1)[0][0]

    @property
    def score(self) -> float:
        """The mean detection score."""
        return self.score_sums.total() / self.detection_count

    @property
    def size(self) -> tuple[float, float] | tuple[None, None]:
        """The median length and area, in pixels."""
        return (median(self.sizes[::2]), median(self.sizes[1::2])) if self.sizes else (None, None)


class TrackAggregator:
    """Tracks the detections of one source.

    Args:
        observations: The source's frames, in order.
        sample_rate: Frames per second. With ``None``, each detection is a separate individual.

    Attributes:
        individuals: The confirmed tracks, by individual ID. IDs are consecutive from 1.
        motion_estimate_count: The number of frames with a motion estimate.
    """

    def __init__(self, observations: Iterable[Observation], sample_rate: float | None) -> None:
        self._sample_rate, self._motions = sample_rate, array("d")
        self._tracks: dict[int, Track] = {}
        self._track_ids = array("q")
        self.motion_estimate_count = 0
        assign_track_ids = self._build_id_assigner()
        for frame_index, observation in enumerate(observations):
            track_ids = assign_track_ids(observation)
            self._track_ids.extend(track_ids)
            self._motions.extend(np.ravel(observation.motion or np.eye(2, 3)))
            self.motion_estimate_count += observation.motion is not None
            self._frame_size = observation.size
            for detection_index, track_id in enumerate(track_ids):
                self._update_track(track_id, frame_index, observation, detection_index)
        confirmed_ids = [
            track_id for track_id, track in self._tracks.items() if self._is_confirmed(track)
        ]
        self._individual_ids = dict(zip(confirmed_ids, count(1)))
        self.individuals = dict(enumerate(map(self._tracks.__getitem__, confirmed_ids), 1))

    def iterate_individual_ids(self) -> Iterator[int | None]:
        """Yield the individual ID of every detection in order, or ``None`` if it is unconfirmed."""
        return map(self._individual_ids.get, self._track_ids)

    def _build_id_assigner(self) -> Callable[[Observation], list[int]]:
        if not self._sample_rate:
            unused_ids = count(1)
            return lambda observation: list(islice(unused_ids, len(observation.sightings)))
        # The import takes a second, and image sets do not need it.
        from uw_d2.survey.tracking import Tracker

        tracker = Tracker(self._sample_rate)
        return lambda observation: tracker.assign_ids(observation.sightings, observation.motion)

    def _update_track(
        self, track_id: int, frame_index: int, observation: Observation, detection_index: int
    ) -> None:
        detection = observation.sightings[detection_index]
        if track_id not in self._tracks:
            center = np.reshape(detection.box, (2, 2)).mean(0)
            self._tracks[track_id] = Track(replace(observation, sightings=()), frame_index, center)
        track, is_inside_frame = self._tracks[track_id], not touches_edge(detection, observation)
        track.detection_count += 1
        track.last_number, track.last_time = observation.number, observation.time
        track.score_sums[detection.label] += detection.score  # type: ignore[assignment]
        if is_inside_frame:
            track.sizes.extend(measure_size(detection))
        has_thumbnail = observation.number % compute_thumbnail_step(self._sample_rate) == 0
        candidate = ThumbnailCandidate(
            has_thumbnail, is_inside_frame, detection.score, observation.number, detection_index
        )
        track.best = max(track.best, candidate)

    def _is_confirmed(self, track: Track) -> bool:
        """Return whether ``track`` is detected in half the frames that contain its position.

        This approximates the outcome for a single image. With a fixed minimum number of
        detections, false positives would accumulate with the number of frames.
        """
        detection_count, sample_rate = track.detection_count, self._sample_rate
        if not sample_rate or detection_count >= max(_CONFIRMATION_SECONDS * sample_rate, 2):
            return True
        matrices, visible_count = self._get_motion_matrices(), 1
        height, width = self._frame_size
        forward = matrices[track.first_frame_index + 1 :]
        backward = map(cv2.invertAffineTransform, matrices[track.first_frame_index : 0 : -1])
        for transforms in (forward, backward):
            point = track.first_center
            for matrix in islice(transforms, round(detection_count / _MIN_DETECTION_RATIO)):
                point = matrix[:, :2] @ point + matrix[:, 2]
                visible_count += bool(0 <= point[0] < width and 0 <= point[1] < height)
        has_min_ratio = detection_count >= _MIN_DETECTION_RATIO * visible_count
        return has_min_ratio and (detection_count > 1 or visible_count == 1)

    def _get_motion_matrices(self) -> NDArray[np.float64]:
        return np.frombuffer(self._motions).reshape(-1, 2, 3)


def compute_thumbnail_step(sample_rate: float | None) -> int:
    """Return the interval in frames between thumbnails: about one second at ``sample_rate``."""
    return max(round(sample_rate or 1), 1)


def measure_size(detection: FrameDetection) -> tuple[float, float]:
    """Return the maximum diameter and the area of the mask of ``detection``, in pixels."""
    coordinates = [value for polygon in detection.outline for value in polygon] or detection.box
    points = np.reshape(coordinates, (-1, 2)) @ (1, 1j)
    return float(abs(points - points[:, None]).max()), float(detection.area)


def touches_edge(detection: FrameDetection, observation: Observation) -> bool:
    """Return whether the box of ``detection`` reaches the edge of the ``observation`` frame."""
    (left, top, right, bottom), (height, width) = detection.box, observation.size
    return min(left, top, width - right, height - bottom) < _EDGE_MARGIN * max(height, width)
