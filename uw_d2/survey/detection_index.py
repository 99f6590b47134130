"""The frames, detections and individuals of one deployment, as arrays that load in milliseconds."""

import math
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from uw_d2.survey.frame_store import Observation
from uw_d2.survey.track_aggregation import TrackAggregator
from uw_d2.utils.file_io import atomic_write

INDEX_FILE = "index.npz"


class Individual(NamedTuple):
    """A confirmed track, or a detection in an image set.

    Attributes:
        id: The value of the ``individual`` column, which is unique within a deployment.
        label: The class with the highest sum of scores.
        score: The mean detection score.
        detection_count: The number of frames in which it is detected.
        first_number: The number of its first frame.
        last_number: The number of its last frame.
        best_number: The frame of its best thumbnail, or else of its best detection.
        best_position: That detection's index in the frame's ``sightings``.
        has_thumbnail: Whether the frame store has a thumbnail of that detection.
    """

    id: int
    label: str
    score: float
    detection_count: int
    first_number: int
    last_number: int
    best_number: int
    best_position: int
    has_thumbnail: bool


@dataclass(frozen=True)
class DetectionIndex:
    """The outputs for F frames with D detections, of C instance and S semantic classes.

    Detections are in the order of their frames, and then of each frame's ``sightings``.

    Attributes:
        instance_classes: ``(C,)`` names.
        frame_numbers: ``(F,)`` ascending frame numbers.
        times: ``(F,)`` seconds from the deployment's first frame. NaN in an image set.
        cover: ``(F, S)`` percentages of the valid pixels.
        offsets: ``(F + 1,)``. Frame ``i`` has the detections ``offsets[i]:offsets[i + 1]``.
        class_indices: ``(D,)`` indices into ``instance_classes``.
        scores: ``(D,)`` detection scores.
        boxes: ``(D, 4)`` XYXY boxes in frame pixels.
        individual_ids: ``(D,)`` individual IDs, or 0 for a detection in an unconfirmed track.
        individual_rows: ``(I, 9)`` fields of ``Individual``, with a class index as the label.
    """

    instance_classes: NDArray[np.str_]
    frame_numbers: NDArray[np.int64]
    times: NDArray[np.float64]
    cover: NDArray[np.float64]
    offsets: NDArray[np.int64]
    class_indices: NDArray[np.int64]
    scores: NDArray[np.float64]
    boxes: NDArray[np.float64]
    individual_ids: NDArray[np.int64]
    individual_rows: NDArray[np.float64]

    @classmethod
    def from_tracks(
        cls,
        observations: Iterable[Observation],
        aggregator: TrackAggregator,
        instance_classes: Sequence[str],
    ) -> Self:
        """Index ``observations``, which ``aggregator`` has tracked."""
        class_indices = {name: index for index, name in enumerate(instance_classes)}
        frame_values, detection_values, frame_count = array("d"), array("d"), 0
        for observation in observations:
            frame_count += 1
            time = math.nan if observation.time is None else observation.time
            frame_values.extend([observation.number, time, len(observation.sightings)])
            frame_values.extend(observation.cover.values())
            for detection in observation.sightings:
                detection_values.extend([class_indices[detection.label], detection.score])
                detection_values.extend(detection.box)
        frames = np.array(frame_values).reshape(frame_count, -1)
        detections = np.array(detection_values).reshape(-1, 6)
        individual_rows = [
            (
                *(individual_id, class_indices[track.label], track.score, track.detection_count),
                *(track.first_observation.number, track.last_number, track.best.frame_number),
                *(track.best.detection_index, track.best.has_thumbnail),
            )
            for individual_id, track in aggregator.individuals.items()
        ]
        individual_ids = (number or 0 for number in aggregator.iterate_individual_ids())
        return cls(
            instance_classes=np.array(instance_classes, np.str_),
            frame_numbers=frames[:, 0].astype(np.int64),
            times=frames[:, 1],
            cover=frames[:, 3:],
            offsets=np.cumulative_sum(frames[:, 2], dtype=np.int64, include_initial=True),
            class_indices=detections[:, 0].astype(np.int64),
            scores=detections[:, 1],
            boxes=detections[:, 2:],
            individual_ids=np.fromiter(individual_ids, np.int64),
            individual_rows=np.array(individual_rows, float).reshape(-1, len(Individual._fields)),
        )

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read the file that ``save`` wrote to ``path``."""
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        """Write the arrays to ``path`` atomically."""
        arrays: dict[str, Any] = {field.name: getattr(self, field.name) for field in fields(self)}
        with atomic_write(path) as file:
            np.savez(file, **arrays)

    @cached_property
    def frame_indices(self) -> NDArray[np.int64]:
        """``(D,)`` index of each detection's frame in ``frame_numbers``."""
        return np.repeat(np.arange(len(self.frame_numbers)), np.diff(self.offsets))

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """``(F, C)`` number of detections of each class in each frame."""
        counts = np.zeros((len(self.frame_numbers), len(self.instance_classes)), np.int64)
        np.add.at(counts, (self.frame_indices, self.class_indices), 1)
        return counts

    @cached_property
    def individuals(self) -> dict[int, Individual]:
        """The individuals by ID, which are consecutive from 1."""
        classes, individuals = self.instance_classes.tolist(), {}
        for number, label, score, *integers, has_thumbnail in self.individual_rows.tolist():
            values = int(number), classes[int(label)], score, *map(int, integers)
            individuals[int(number)] = Individual._make((*values, bool(has_thumbnail)))
        return individuals

    def get_frame_index(self, frame_number: int) -> int:
        """Return the index of ``frame_number`` in ``frame_numbers``, or raise ``KeyError``."""
        index = int(np.searchsorted(self.frame_numbers, frame_number))
        if index == len(self.frame_numbers) or self.frame_numbers[index] != frame_number:
            raise KeyError(frame_number)
        return index

    def get_detection_slice(self, frame_number: int) -> slice:
        """Return the slice of the per-detection arrays that belongs to ``frame_number``."""
        index = self.get_frame_index(frame_number)
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))
