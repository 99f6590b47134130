"""The verified results of a deployment: the model's output plus the decisions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property

from uw_d2.survey.deployment import Deployment
from uw_d2.survey.verification.decisions import Decision, Status
from uw_d2.survey.verification.detection_table import DetectionTable
from uw_d2.survey.verification.frames import FrameState, FrameVerifier, VerifiedMaxN
from uw_d2.survey.verification.tracks import TrackState, TrackVerifier


class Verification:
    """What follows from ``decisions``, the whole log, for the deployment of ``track_verifier``.

    Attributes:
        tracks: The state of each individual, by ID. A negative ID is an animal that a person
            accepted in an earlier run, and that the current run does not track.
    """

    def __init__(self, track_verifier: TrackVerifier, decisions: Sequence[Decision]) -> None:
        self.track_verifier, self.table = track_verifier, track_verifier.table
        self.tracks: dict[int, TrackState] = track_verifier.apply_decisions(decisions)
        self._decisions = decisions

    @cached_property
    def classes(self) -> list[str]:
        """The model's classes, then those that people added."""
        labels = {track.label for track in self.tracks.values()} | {
            animal.label
            for frame in self.edited_frames
            for animal in frame.animals
            if not animal.is_removed
        }
        model_classes = self.table.index.instance_classes.tolist()
        return [*model_classes, *sorted(labels.difference(model_classes))]

    @cached_property
    def max_n(self) -> dict[str, VerifiedMaxN]:
        """The verified MaxN of each of ``classes``, from the decisions alone."""
        return {label: self._frames.compute_max_n(label, {}) for label in self.classes}

    def compute_max_n(
        self, audit_counts: Mapping[int, Mapping[str, int]]
    ) -> dict[str, VerifiedMaxN]:
        """Return the verified MaxN of each class, including those that only the audit has.

        ``audit_counts`` has the audit's verified counts, by frame number and class.
        """
        if not audit_counts:
            return self.max_n
        model_classes = set(self.table.index.instance_classes.tolist())
        labels = [label for counts in audit_counts.values() for label in counts if counts[label]]
        counts_by_label: dict[str, dict[float, int]] = {x: {} for x in (*self.classes, *labels)}
        for number, counts in audit_counts.items():
            position = float(self.table.positions[self.table.index.get_frame_index(number)])
            for label, counts_by_position in counts_by_label.items():
                # As in the estimates, a completely counted frame has none of an unlisted class.
                if label in counts or counts.keys() >= model_classes:
                    counts_by_position[position] = counts.get(label, 0)
        return {
            label: self._frames.compute_max_n(label, counts)
            for label, counts in counts_by_label.items()
        }

    @property
    def edited_frames(self) -> list[FrameState]:
        """The frames that have a decision, in order."""
        return list(self._frames.edited_frames.values())

    @property
    def checked_frames(self) -> list[FrameState]:
        """The frames in which a person confirmed at least one class, in order."""
        return [frame for frame in self.edited_frames if frame.is_complete or frame.checked_labels]

    @cached_property
    def detection_verdicts(self) -> list[tuple[Status, str | None]]:
        """The status of each detection of the index, and its verified class if it was accepted."""
        index, labels = self.table.index, self._frames.labels.tolist()
        is_checked = [
            track_id > 0 and self.tracks[track_id].status != "unchecked"
            for track_id in index.individual_ids.tolist()
        ]
        for frame in self.edited_frames:
            start = 0 if frame.number is None else index.get_detection_slice(frame.number).start
            for animal, offset in zip(frame.animals, frame.detection_indices, strict=True):
                if offset is not None:
                    is_renamed = animal.label != labels[start + offset]
                    is_checked[start + offset] |= is_renamed or frame.is_checked(animal.label)
                    labels[start + offset] = None if animal.is_removed else animal.label
        return [
            ("rejected", None)
            if label is None
            else ("accepted", label)
            if checked
            else ("unchecked", None)
            for label, checked in zip(labels, is_checked, strict=True)
        ]

    def get_frame(self, position: float) -> FrameState:
        """Return the frame at ``position``, which is in ``table.positions`` or was edited."""
        return self._frames.get_frame(position)

    def count_individuals(self) -> Counter[str]:
        """Count the accepted animals by verified class. Merged tracks count once.

        This is a lower bound while any track is unchecked, since it may be renamed to any class.
        """
        accepted = (track for track in self.tracks.values() if track.status == "accepted")
        return Counter({track.animal_id: track.label for track in accepted}.values())

    def count_tracks(self, *statuses: str) -> Counter[str]:
        """Count the tracks that have one of ``statuses``, by their ``TrackState.label``."""
        return Counter(track.label for track in self.tracks.values() if track.status in statuses)

    @cached_property
    def _frames(self) -> FrameVerifier:
        return FrameVerifier(
            self.table, self.tracks, self._decisions, self.track_verifier.retained_anchors
        )


def verify_deployment(deployment: Deployment, decisions: Sequence[Decision]) -> Verification:
    """Apply ``decisions``, which are ``DecisionLog(survey.directory).decisions``, to a deployment.

    This reads only the deployment's index: neither its frame store nor its footage.
    """
    return Verification(TrackVerifier(DetectionTable(deployment)), decisions)
