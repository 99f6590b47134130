"""The requests of the Tracks tab."""

from collections import defaultdict

from uw_d2.errors import UserError
from uw_d2.review.request_fields import Json, RequestFields
from uw_d2.review.session import ReviewSession
from uw_d2.survey.verification.decisions import Decision, Status
from uw_d2.survey.verification.verifier import Verification

_COLUMNS = ("deployment", "id", "modelLabel", "score", "position", "status", "label", "animalId")
_STATUS_BY_ACTION: dict[str, Status] = {
    "accept": "accepted",
    "rename": "accepted",
    "merge": "accepted",
    "reject": "rejected",
    "reset": "unchecked",
}


def list_tracks(session: ReviewSession, fields: RequestFields) -> Json:
    """Return every track as a row of ``_COLUMNS``, by deployment and then by time."""
    rows = []
    for deployment_index, verification in enumerate(session.verifications):
        table, verifier = verification.table, verification.track_verifier
        positions = dict(
            zip(table.index.frame_numbers.tolist(), table.positions.tolist(), strict=True)
        )
        for track_id, state in verification.tracks.items():
            if anchor := verifier.retained_anchors.get(track_id):
                score, position = 0.0, table.get_position(anchor.footage, anchor.path[0][0])
            else:
                individual = table.index.individuals[track_id]
                score, position = round(individual.score, 3), positions[individual.first_number]
            description = track_id, verifier.model_labels[track_id], score, position
            rows.append(
                (deployment_index, *description, state.status, state.label, state.animal_id)
            )
    rows.sort(key=lambda row: (row[0], row[4]))
    return {"columns": _COLUMNS, "rows": rows}


def decide_tracks(session: ReviewSession, fields: RequestFields) -> Json:
    """Apply ``action`` to ``tracks``, and to the tracks that are merged with them.

    Each of ``tracks`` has the status and class that the page showed. If another tab has changed
    them since, that animal is skipped and counted in ``conflictCount``.
    """
    action = fields.get_choice("action", tuple(_STATUS_BY_ACTION))
    new_label = fields.get_label("label") if action in ("rename", "merge") else None
    status = _STATUS_BY_ACTION[action]
    animal_ids, conflict_count = defaultdict[int, set[int]](set), 0
    for row in fields.get_rows("tracks", "deployment", "id", "status", "label"):
        tracks = session.verifications[index := session.get_deployment_index(row)].tracks
        state = tracks[row.get_integer("id", tracks)]
        shown_status, shown_label = row.get_value("status", str), row.get_value("label", str)
        current = state.status, state.label
        if current in ((shown_status, shown_label), (status, new_label or shown_label)):
            animal_ids[index].add(state.animal_id)
        else:
            conflict_count += 1
    if action == "merge" and len(animal_ids) > 1:
        raise UserError(f"tracks: a merge takes one video, got {len(animal_ids)}.")
    verdicts = []
    for index, ids in animal_ids.items() if action != "merge" or not conflict_count else ():
        verification = session.verifications[index]
        groups = _collect_members(verification, ids)
        if action == "merge":
            groups = [[track_id for group in groups for track_id in group]]
        for group in groups:
            label = new_label or verification.tracks[group[0]].label
            verdicts.append(verification.track_verifier.build_verdict(group, status, label))
    action_id = session.save_decision(Decision(animals=verdicts)) if verdicts else None
    return {"actionId": action_id, "conflictCount": conflict_count}


def _collect_members(verification: Verification, animal_ids: set[int]) -> list[list[int]]:
    members = defaultdict(list)
    for track_id, state in verification.tracks.items():
        if state.animal_id in animal_ids:
            members[state.animal_id].append(track_id)
    return list(members.values())
