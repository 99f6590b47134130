"""The animals in each frame of a deployment, given the decisions, and the verified MaxN."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from uw_d2.survey.verification.decisions import Animal, Decision, FrameVerdict, TrackAnchor
from uw_d2.survey.verification.detection_table import DetectionTable
from uw_d2.survey.verification.matching import match_boxes
from uw_d2.survey.verification.tracks import TrackState


@dataclass(frozen=True)
class FrameState:
    """A frame after all track and frame decisions.

    Attributes:
        position: Seconds in a video, or the frame number in an image set.
        number: The frame number. ``None`` if the frame was checked at another sample rate, and is
            not sampled now.
        animals: Including the removed ones. Only those of an edited frame have outlines.
        detection_indices: For each animal, the index of its detection in the frame, or ``None``.
        checked_labels, is_complete: As in ``FrameVerdict``.
        decision_index: The position of the frame's latest decision in the log, or -1.
    """

    position: float
    number: int | None
    animals: Sequence[Animal]
    detection_indices: Sequence[int | None]
    checked_labels: Sequence[str] = ()
    is_complete: bool = False
    decision_index: int = -1

    @property
    def counts(self) -> dict[str, int]:
        """The number of animals that were not removed, for each class that has any."""
        return dict(Counter(animal.label for animal in self.animals if not animal.is_removed))

    def is_checked(self, label: str) -> bool:
        """Return whether a person confirmed the count of the class ``label``."""
        return self.is_complete or label in self.checked_labels

    def count_animals(self, label: str) -> int:
        """Return the number of animals of the class ``label`` that were not removed."""
        return sum(animal.label == label and not animal.is_removed for animal in self.animals)


@dataclass(frozen=True)
class VerifiedMaxN:
    """The MaxN of one class in one deployment.

    Attributes:
        count: The largest count in a checked frame. It is 0 if people excluded every detection,
            and otherwise ``None`` until a frame is checked.
        position: That of the first checked frame with that count, if it is above 0.
        checked_counts: The count in each frame in which the class was checked, by position.
        pending: The position and the count of each unchecked frame with more than ``count``
            animals, by descending count.
    """

    count: int | None
    position: float | None
    checked_counts: Mapping[float, int]
    pending: Sequence[tuple[float, int]]

    @property
    def is_final(self) -> bool:
        """Whether no unchecked frame has more detections than ``count``."""
        return not self.pending


class FrameVerifier:
    """Applies ``decisions``, the whole log, and ``track_states`` to the frames of ``table``.

    ``retained_anchors`` has the accepted tracks of earlier runs that ``table`` lacks, by ID.

    Attributes:
        labels: ``(D,)`` each detection's class after the track decisions, or ``None``.
        edited_frames: The frames that have a decision, by position.
    """

    def __init__(
        self,
        table: DetectionTable,
        track_states: dict[int, TrackState],
        decisions: Sequence[Decision],
        retained_anchors: Mapping[int, TrackAnchor],
    ) -> None:
        self._retained_anchors = retained_anchors
        self._table, self._track_states = table, track_states
        self.labels = _compute_detection_labels(table, track_states)
        verdicts = {}
        for index, frame in enumerate(decision.frame for decision in decisions):
            if frame and table.has_footage(frame.footage) and table.is_surveyed(frame.time):
                position = table.get_position(frame.footage, frame.time)
                verdicts[table.snap_position(position)] = frame, index
        self.edited_frames = {
            position: self._build_state(position, *verdicts[position])
            for position in sorted(verdicts)
        }

    def get_frame(self, position: float) -> FrameState:
        """Return the state of the edited or sampled frame at ``position``."""
        position = self._table.snap_position(position)
        return self.edited_frames.get(position) or self._build_state(position, None, -1)

    def compute_max_n(self, label: str, audit_counts: Mapping[float, int]) -> VerifiedMaxN:
        """Return the MaxN of the class ``label``, and the frames that could still exceed it.

        ``audit_counts`` has verified counts by position, which override the marked animals.
        """
        table = self._table
        frame_indices, counts = np.unique_counts(table.index.frame_indices[self.labels == label])
        positions = table.positions[frame_indices].tolist()
        unchecked_counts = dict(zip(positions, counts.tolist(), strict=True))
        checked_counts: dict[float, int] = {}
        for frame in self.edited_frames.values():
            target = checked_counts if frame.is_checked(label) else unchecked_counts
            target[frame.position] = frame.count_animals(label)
        for position, retained_count in self._count_retained_animals(label).items():
            unchecked_counts[position] = unchecked_counts.get(position, 0) + retained_count
        checked_counts = dict(sorted((checked_counts | dict(audit_counts)).items()))
        count = max(checked_counts.values(), default=0)
        pending = [
            item
            for item in unchecked_counts.items()
            if item[1] > count and item[0] not in checked_counts
        ]
        pending.sort(key=lambda item: (-item[1], item[0]))
        is_verified = checked_counts or (not pending and (table.labels == label).any())
        max_position = max(checked_counts, key=checked_counts.__getitem__) if count else None
        return VerifiedMaxN(count if is_verified else None, max_position, checked_counts, pending)

    def _count_retained_animals(self, label: str) -> Counter[float]:
        """Count the retained animals of the class ``label`` in each sampled frame, by position."""
        table, counts = self._table, Counter[float]()
        for track_id, anchor in self._retained_anchors.items():
            if (
                state := self._track_states[track_id]
            ).status == "accepted" and state.label == label:
                first, last = table.convert_to_path(anchor)[[0, -1], 0]
                start, end = (
                    table.positions.searchsorted(first),
                    table.positions.searchsorted(last, "right"),
                )
                counts.update(table.positions[start:end].tolist())
        return counts

    def _build_state(
        self, position: float, verdict: FrameVerdict | None, decision_index: int
    ) -> FrameState:
        table, frame_index = self._table, self._table.find_frame_index(position)
        start, end, number = 0, 0, None
        if frame_index is not None:
            start, end = table.index.offsets[frame_index : frame_index + 2].tolist()
            number = int(table.index.frame_numbers[frame_index])
        state = FrameState(position, number, [], [], decision_index=decision_index)
        if verdict and verdict.region == table.hash_region(position):
            state = replace(
                state, checked_labels=verdict.checked_labels, is_complete=verdict.is_complete
            )
        animals = list(verdict.animals) if verdict else []
        matches = match_boxes(
            [animal.box for animal in animals],
            [animal.label for animal in animals],
            table.index.boxes[start:end],
            [self.labels[index] or table.labels[index] for index in range(start, end)],
        )
        for animal_index, detection_index in matches.items():
            animals[animal_index] = self._apply_track_state(
                animals[animal_index], start + detection_index, state
            )
        detection_indices = list(map(matches.get, range(len(animals))))
        for detection_index in sorted(set(range(end - start)) - set(matches.values())):
            index = start + detection_index
            label, box = self.labels[index], table.index.boxes[index].tolist()
            # In a checked class, the person has already counted every animal.
            is_removed = label is None or state.is_checked(label)
            animal = Animal(label or table.labels[index], box, float(table.index.scores[index]))
            animals.append(replace(animal, is_removed=is_removed, track_label=label))
            detection_indices.append(detection_index)
        return replace(state, animals=animals, detection_indices=detection_indices)

    def _apply_track_state(self, animal: Animal, index: int, frame: FrameState) -> Animal:
        """Combine ``animal`` with the track of the detection ``index``. The later decision wins."""
        track_label = self.labels[index]
        if track_label == animal.track_label:
            return animal
        track = self._track_states.get(int(self._table.index.individual_ids[index]))
        is_edited = animal.track_label != (None if animal.is_removed else animal.label)
        is_decided = is_edited or frame.is_checked(animal.label)
        if is_decided and not (track and track.decision_index > frame.decision_index):
            return replace(animal, track_label=track_label)
        is_removed = track_label is None or (animal.is_removed and is_edited)
        label = track_label or animal.label
        return replace(animal, label=label, is_removed=is_removed, track_label=track_label)


def _compute_detection_labels(
    table: DetectionTable, track_states: dict[int, TrackState]
) -> NDArray[np.object_]:
    """Return the ``(D,)`` classes after the track decisions, with ``None`` for an exclusion."""
    labels, animal_ids = table.labels.copy(), table.index.individual_ids.copy()
    for track_id, indices in table.tracks.items():
        if (state := track_states[track_id]).status != "unchecked":
            labels[indices] = state.label if state.status == "accepted" else None
            animal_ids[indices] = state.animal_id
    # Merged tracks that share a frame are duplicate detections of one animal.
    keys = table.index.frame_indices * (animal_ids.max(initial=0) + 1) + animal_ids
    is_duplicate = animal_ids > 0
    is_duplicate[np.unique(keys, return_index=True)[1]] = False
    labels[is_duplicate] = None
    return labels
