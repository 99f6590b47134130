"""The state of each track of a deployment, given the decisions."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from uw_d2.survey.verification.decisions import Decision, Status, TrackAnchor, TrackVerdict
from uw_d2.survey.verification.detection_table import DetectionTable
from uw_d2.survey.verification.matching import match_tracks


@dataclass(frozen=True, slots=True)
class TrackState:
    """What was decided about a track.

    Attributes:
        label: The verified class of an accepted track. Otherwise, the model's class.
        animal_id: The ID of the track that represents the animal. Merged tracks have the same one.
        decision_index: The position of the deciding record in the log, or -1.
    """

    status: Status
    label: str
    animal_id: int
    decision_index: int = -1


class _Claim(NamedTuple):
    """The latest verdict about ``anchor``."""

    decision_index: int
    verdict: TrackVerdict
    anchor: TrackAnchor


class TrackVerifier:
    """Applies decisions to the tracks of ``table``, and caches the matches of their anchors.

    An animal that was accepted in an earlier run, and that the current run does not track, is
    retained as a track with a negative ID: a model cannot overwrite what a person verified.

    Attributes:
        model_labels: The model's class of each track, by ID.
        retained_anchors: The anchor of each retained track, by ID.
    """

    def __init__(self, table: DetectionTable) -> None:
        self.table = table
        self.model_labels = {item.id: item.label for item in table.index.individuals.values()}
        self._matches: dict[str, list[int]] = {}
        self._claims: dict[int, list[_Claim]] = {}
        self._unchecked_states = {
            track_id: TrackState("unchecked", label, track_id)
            for track_id, label in self.model_labels.items()
        }
        self.retained_anchors: dict[int, TrackAnchor] = {}

    def apply_decisions(self, decisions: Sequence[Decision]) -> dict[int, TrackState]:
        """Return each track's state by ID, given ``decisions``, the whole log."""
        latest_claims = {
            anchor.key: _Claim(index, verdict, anchor)
            for index, decision in enumerate(decisions)
            for verdict in decision.animals
            for anchor in verdict.tracks
            if self.table.has_footage(anchor.footage)
        }
        self._match_new_anchors(latest_claims)
        self._retain_unmatched_tracks(latest_claims, decisions)
        self._claims = defaultdict(list)
        for key, claim in latest_claims.items():
            for track_id in self._matches[key]:
                self._claims[track_id].append(claim)

        states = dict(self._unchecked_states)
        deciding_claims, ids_by_verdict = {}, defaultdict(list)
        for track_id, claims in self._claims.items():
            latest = max(claims, key=lambda claim: claim.decision_index)
            verdicts = [claim.verdict for claim in claims if claim.anchor.run == latest.anchor.run]
            # If the model joins two tracks that had different verdicts, a person must decide again.
            outcomes = {(v.status, v.status == "accepted" and v.label) for v in verdicts}
            if len(outcomes) == 1 and latest.verdict.status != "unchecked":
                deciding_claims[track_id] = latest
                for verdict in verdicts:
                    ids_by_verdict[id(verdict)].append(track_id)
        animal_ids = _find_representatives(ids_by_verdict.values())
        for track_id, (index, verdict, _) in deciding_claims.items():
            label = verdict.label if verdict.status == "accepted" else self.model_labels[track_id]
            animal_id = animal_ids.get(track_id, track_id)
            states[track_id] = TrackState(verdict.status, label, animal_id, index)
        return states

    def get_anchor(self, track_id: int) -> TrackAnchor:
        """Return the anchor of the current or retained track ``track_id``."""
        label = self.model_labels[track_id]
        return self.retained_anchors.get(track_id) or self.table.build_track_anchor(track_id, label)

    def build_verdict(self, track_ids: Sequence[int], status: Status, label: str) -> TrackVerdict:
        """Return the verdict that ``track_ids`` are one animal with ``status`` and ``label``."""
        anchors = list(map(self.get_anchor, track_ids))
        matched_keys = {
            claim.anchor.key for track_id in track_ids for claim in self._claims.get(track_id, ())
        }
        replaced_keys = sorted(matched_keys - {anchor.key for anchor in anchors})
        return TrackVerdict(status, label, anchors, replaced_keys)

    def _match_new_anchors(self, claims: dict[str, _Claim]) -> None:
        table, anchors_by_run = self.table, defaultdict(list)
        for key in sorted(claims.keys() - self._matches.keys()):
            anchor = claims[key].anchor
            if anchor.run == table.run and anchor.individual in table.tracks:
                self._matches[key] = [anchor.individual]
            else:
                anchors_by_run[anchor.run].append(anchor)
        for anchors in anchors_by_run.values():
            matches = match_tracks(anchors, table, self.model_labels)
            self._matches |= zip((anchor.key for anchor in anchors), matches, strict=True)

    def _retain_unmatched_tracks(
        self, claims: dict[str, _Claim], decisions: Sequence[Decision]
    ) -> None:
        replacement_indices = {
            key: index
            for index, decision in enumerate(decisions)
            for verdict in decision.animals
            for key in verdict.replaces
        }
        for key, (index, verdict, anchor) in claims.items():
            is_current = verdict.status == "accepted" and replacement_indices.get(key, -1) < index
            if self._matches[key] or not is_current:
                continue
            if any(self.table.is_surveyed(point[0]) for point in anchor.path):
                track_id = -len(self.retained_anchors) - 1
                self._matches[key], self.retained_anchors[track_id] = [track_id], anchor
                self.model_labels[track_id] = anchor.label
                self._unchecked_states[track_id] = TrackState("unchecked", anchor.label, track_id)


def _find_representatives(groups: Iterable[list[int]]) -> dict[int, int]:
    """Join the ``groups`` of track IDs that overlap, and map their IDs to one ID of each union."""
    unions: dict[int, set[int]] = {}
    for group in groups:
        if len(group) > 1:
            union = set(group).union(*(unions.get(track_id, ()) for track_id in group))
            unions |= dict.fromkeys(union, union)
    return {
        track_id: min(union, key=lambda member: (member < 0, abs(member)))
        for track_id, union in unions.items()
    }
