"""The detections of one deployment on the time axis of decisions, and their anchors."""

import json
from collections import Counter
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from uw_d2.survey.deployment import Deployment
from uw_d2.survey.verification.decisions import TrackAnchor
from uw_d2.utils.file_io import hash_bytes

_TIME_TOLERANCE_SECONDS = 0.002
_TIME_DECIMALS = 4


class DetectionTable:
    """The F frames and D detections of ``deployment``, in the order of its ``DetectionIndex``.

    Attributes:
        positions: ``(F,)`` times in seconds. In an image set, frame numbers.
        labels: ``(D,)`` the model's classes, as strings.
        tracks: The indices of each individual's detections, by ID.
        run: A hash of the footage, the detections and the individual IDs.
    """

    def __init__(self, deployment: Deployment) -> None:
        self.index, self.sample_rate = (index := deployment.index), deployment.sample_rate
        self._deployment, self._settings = deployment, deployment.settings
        times = index.times.round(_TIME_DECIMALS)
        self.positions = times if self.sample_rate else index.frame_numbers.astype(float)
        self.labels = index.instance_classes.astype(object)[index.class_indices]
        self.tracks = _group_by_individual(index.individual_ids)

        # Per file, so that adding an image or a chapter keeps the decisions. Copies of one image in
        # a set are separate frames.
        self._footage_hashes, occurrences = list[str](), Counter[str]()
        for file_hash in deployment.file_hashes[: 1 if self.sample_rate else None]:
            copy_suffix = f"-{occurrences[file_hash]}" if file_hash in occurrences else ""
            self._footage_hashes.append(file_hash + copy_suffix)
            occurrences[file_hash] += 1
        numbers = [0] if self.sample_rate else index.frame_numbers.tolist()
        self._footage_numbers = {
            self._footage_hashes[n]: n for n in numbers if self._footage_hashes
        }
        arrays = self.positions, index.offsets, index.boxes, index.individual_ids
        names = repr((self._footage_hashes, index.instance_classes.tolist())).encode()
        self.run = hash_bytes(b"".join([names, *map(np.ndarray.tobytes, arrays)]))

    def has_footage(self, footage: str) -> bool:
        """Return whether the content hash ``footage`` is that of this video or of an image."""
        return footage in self._footage_numbers

    def is_surveyed(self, time: float) -> bool:
        """Return whether an anchor's ``time`` in seconds is in the surveyed interval."""
        return not self.sample_rate or self._settings.start <= time < self._settings.end

    def get_position(self, footage: str, time: float) -> float:
        """Convert an anchor's ``footage`` and ``time`` to a value on the axis of ``positions``."""
        return time if self.sample_rate else self._footage_numbers[footage]

    def get_frame_anchor(self, position: float) -> tuple[str, float]:
        """Return the footage hash and the time for ``position``, as an anchor has them."""
        if self.sample_rate:
            return self._footage_hashes[0], position
        return self._footage_hashes[int(position)], 0.0

    def hash_region(self, position: float) -> str:
        """Return the ``FrameVerdict.region`` of the frame at ``position``."""
        settings = self._settings
        if not self.sample_rate:
            settings = self._deployment.get_frame_settings(int(position))
        region = settings.ignore, settings.boundary
        return hash_bytes(json.dumps(region).encode()) if any(region) else ""

    def find_frame_index(self, position: float) -> int | None:
        """Return the index of the frame at ``position``, or ``None`` if it was not sampled."""
        index = int(np.searchsorted(self.positions, position - _TIME_TOLERANCE_SECONDS))
        if index == len(self.positions):
            return None
        return index if self.positions[index] <= position + _TIME_TOLERANCE_SECONDS else None

    def snap_position(self, position: float) -> float:
        """Return the position of the sampled frame at ``position``, or else ``position``."""
        index = self.find_frame_index(position)
        return float(position if index is None else self.positions[index])

    def convert_to_path(self, anchor: TrackAnchor) -> NDArray[np.float64]:
        """Return the ``(T, 5)`` positions and XYXY boxes of ``anchor``."""
        path = np.array(anchor.path, float)
        path[:, 0] += self.get_position(anchor.footage, 0)
        return path

    def build_track_anchor(self, individual_id: int, label: str) -> TrackAnchor:
        """Return the anchor of the track ``individual_id``, whose model class is ``label``."""
        indices = self.tracks[individual_id]
        positions = self.positions[self.index.frame_indices[indices]]
        footage, _ = self.get_frame_anchor(positions[0])
        times = positions if self.sample_rate else np.zeros(len(indices))
        path = np.column_stack([times, self.index.boxes[indices]]).tolist()
        return TrackAnchor(footage, path, label, self.sample_rate, self.run, individual_id)


def _group_by_individual(individual_ids: NDArray[np.int64]) -> Mapping[int, NDArray[np.intp]]:
    order = np.argsort(individual_ids, kind="stable")
    unique_ids, starts = np.unique(individual_ids[order], return_index=True)
    groups = zip(unique_ids.tolist(), np.split(order, starts)[1:], strict=True)
    return {individual_id: indices for individual_id, indices in groups if individual_id}
