"""The requests of the MaxN tab, and of the frame editor, which the Audit tab also uses."""

from dataclasses import replace

from uw_d2.errors import UserError
from uw_d2.review.request_fields import ConflictError, Json, RequestFields
from uw_d2.review.session import ReviewSession
from uw_d2.survey.verification.decisions import Animal, Decision, FrameVerdict
from uw_d2.survey.verification.frames import FrameState, VerifiedMaxN

_MAX_CHECKED_FRAMES, _MAX_PENDING_FRAMES = 5, 12
"""How many of each the MaxN tab lists."""
_ACTIONS = ("add", "remove", "restore", "rename", "check")


def list_max_n(session: ReviewSession, fields: RequestFields) -> Json:
    """Return each MaxN as ``series``, and the top ``frames`` of ``deployment`` and ``label``."""
    series, frames = [], []
    for index, verification in enumerate(session.verifications):
        detections = verification.table.index
        model_counts = zip(detections.instance_classes, detections.counts.T, strict=True)
        counts_by_label = dict(model_counts)
        for label, max_n in session.compute_max_n(index).items():
            if max_n.count is None and max_n.is_final:
                continue
            counts = counts_by_label.get(label)
            top_frames = _list_top_frames(max_n)
            if max_n.pending or top_frames:
                position = max_n.pending[0][0] if max_n.pending else top_frames[0]["position"]
            else:
                position = verification.table.positions[0 if counts is None else counts.argmax()]
            series.append(
                {
                    "deployment": index,
                    "label": label,
                    "modelCount": 0 if counts is None else int(counts.max()),
                    "count": max_n.count,
                    "pendingCount": len(max_n.pending),
                    "position": position,
                }
            )
    if fields.has_value("deployment"):
        max_n_by_label = session.compute_max_n(session.get_deployment_index(fields))
        if (label := fields.get_value("label", str)) in max_n_by_label:
            frames = _list_top_frames(max_n_by_label[label])
    return {"series": series, "frames": frames}


def describe_frame(session: ReviewSession, fields: RequestFields) -> Json:
    """Return the size and the animals of the frame at ``deployment`` and ``position``."""
    index, frame = find_frame(session, fields)
    frame, size, name = load_frame_details(session, index, frame)
    detections = session.verifications[index].table.index
    start = 0 if frame.number is None else detections.get_detection_slice(frame.number).start
    animals = [
        {
            "label": animal.label,
            "box": animal.box,
            "outline": animal.outline,
            "score": animal.score,
            "isRemoved": animal.is_removed,
            "track": None if offset is None else int(detections.individual_ids[start + offset]),
        }
        for animal, offset in zip(frame.animals, frame.detection_indices, strict=True)
    ]
    return {
        "deployment": index,
        "position": frame.position,
        "name": name,
        "size": size,
        "animals": animals,
    }


def edit_frame(session: ReviewSession, fields: RequestFields) -> Json:
    """Apply one ``action`` to the frame's current state, so that no other tab's edit is lost."""
    index, frame = find_frame(session, fields)
    frame, (height, width), _ = load_frame_details(session, index, frame)
    animals, action = list(frame.animals), fields.get_choice("action", _ACTIONS)
    if action == "add":
        box = fields.get_box("box")
        if min(box) < 0 or box[2] > width or box[3] > height:
            raise UserError(f"box: {box} is outside the {width}x{height} frame.")
        animals.append(Animal(fields.get_label("label"), box))
    elif action == "check":
        if fields.get_counts("counts") != frame.counts:
            raise ConflictError("another tab has changed this frame. Check it again.")
        if fields.has_value("label"):
            labels = {fields.get_label("label")}
            frame = replace(frame, checked_labels=sorted(labels.union(frame.checked_labels)))
        else:
            frame, labels = replace(frame, is_complete=True), None
        return {"actionId": _save_checked_frame(session, index, frame, labels)}
    else:
        animal_index = fields.get_integer("index", range(len(animals)))
        if list((animal := animals[animal_index]).box) != fields.get_box("box"):
            raise ConflictError("another tab has changed this frame. Repeat the edit.")
        label = fields.get_label("label") if action == "rename" else animal.label
        animals[animal_index] = replace(animal, label=label, is_removed=action == "remove")
    return {"actionId": save_frame(session, index, replace(frame, animals=animals))}


def find_frame(session: ReviewSession, fields: RequestFields) -> tuple[int, FrameState]:
    """Return the index ``deployment``, and its sampled or edited frame at ``position``."""
    index, position = session.get_deployment_index(fields), fields.get_number("position")
    frame = session.verifications[index].get_frame(position)
    if frame.number is None and frame.decision_index < 0:
        raise UserError(f"position: there is no frame at {position:g}.")
    return index, frame


def load_frame_details(
    session: ReviewSession, deployment_index: int, frame: FrameState
) -> tuple[FrameState, tuple[int, int], str | None]:
    """Return ``frame`` with its outlines from the frame store, its size and its image name."""
    deployment = session.survey.deployments[deployment_index]
    number = int(deployment.index.frame_numbers[0]) if frame.number is None else frame.number
    with deployment.open_store() as store:
        observation = store.get_observation(number)
    animals = [
        animal
        if index is None or animal.outline or animal.score is None
        else replace(animal, outline=observation.sightings[index].outline)
        for animal, index in zip(frame.animals, frame.detection_indices, strict=True)
    ]
    return replace(frame, animals=animals), observation.size, observation.image


def save_frame(session: ReviewSession, deployment_index: int, frame: FrameState) -> str:
    """Save ``frame`` as a decision, and return its ID."""
    table = session.verifications[deployment_index].table
    anchor, region = table.get_frame_anchor(frame.position), table.hash_region(frame.position)
    verdict = FrameVerdict(*anchor, frame.animals, frame.checked_labels, frame.is_complete, region)
    return session.save_decision(Decision(frame=verdict))


def _save_checked_frame(
    session: ReviewSession, deployment_index: int, frame: FrameState, labels: set[str] | None
) -> str:
    """Save ``frame``, whose counts of ``labels``, or of all classes, replace the audit's."""
    video = session.survey.deployments[deployment_index].name
    number = -1 if frame.number is None else frame.number
    old_counts = session.audit.get_verified_counts(video).get(number, {})
    labels = labels or {*old_counts, *frame.counts}
    new_counts = old_counts | {label: frame.count_animals(label) for label in sorted(labels)}
    decision_id = save_frame(session, deployment_index, frame)
    if not old_counts or new_counts == old_counts:
        return decision_id
    (frame_id,) = (x.id for x in session.audit.frames if (x.video, x.number) == (video, number))
    session.audit.set_counts(frame_id, new_counts, fill_zeros=False)

    def undo() -> None:
        if session.audit.get_verified_counts(video).get(number) != new_counts:
            raise ConflictError("this frame's counts have been changed again since.")
        session.undo_action(decision_id)
        session.audit.set_counts(frame_id, old_counts, fill_zeros=False)

    return session.register_undo(undo)


def _list_top_frames(max_n: VerifiedMaxN) -> list[Json]:
    """Return the highest checked frames, then the highest that could exceed them."""
    checked = sorted(max_n.checked_counts.items(), key=lambda item: -item[1])
    rows = [(position, count, True) for position, count in checked]
    pending = max_n.pending[:_MAX_PENDING_FRAMES]
    return [
        {"position": position, "count": count, "isChecked": is_checked}
        for position, count, is_checked in (
            *rows[:_MAX_CHECKED_FRAMES],
            *((*item, False) for item in pending),
        )
    ]
