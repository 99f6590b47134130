"""The requests of the Audit tab."""

from dataclasses import replace

import numpy as np

from uw_d2.errors import UserError
from uw_d2.review.frame_api import load_frame_details, save_frame
from uw_d2.review.request_fields import ConflictError, Json, RequestFields
from uw_d2.review.session import ReviewSession
from uw_d2.survey.audit import update_audit
from uw_d2.survey.audit_estimates import Estimate
from uw_d2.survey.audit_sample import MAX_FRAME_COUNT, AuditFrame
from uw_d2.survey.estimation import MIN_SAMPLE_SIZE

_HISTORY_LENGTH = 8
_MEASURES = {"counts": "mean_count", "cover": "cover_percent"}


def describe_audit(session: ReviewSession, fields: RequestFields) -> Json:
    """Return the sample, and the estimates for ``mode`` and ``site`` with their history.

    ``precision`` is the target half-width: a percentage of a count's estimate, or percentage
    points of cover.
    """
    measure = _MEASURES[fields.get_choice("mode", tuple(_MEASURES))]
    site, precision = fields.get_value("site", str) or None, fields.get_number("precision")
    if precision <= 0:
        raise UserError(f"precision: expected a value above 0, got {precision:g}.")
    audit = session.audit

    def compute_estimates(max_frame_count: int | None) -> dict[str, Estimate]:
        estimates = audit.compute_estimates(max_frame_count)
        return {row.label: row for row in estimates if (row.site, row.measure) == (site, measure)}

    estimates = compute_estimates(None)
    answered_counts = (
        count
        for count, frame in enumerate(audit.frames, 1)
        if (frame.verified if measure == "mean_count" else any(p.verified for p in frame.points))
    )
    history_sizes = np.linspace(MIN_SAMPLE_SIZE, max(answered_counts, default=0), _HISTORY_LENGTH)
    earlier_sizes = np.unique(history_sizes[history_sizes >= MIN_SAMPLE_SIZE].astype(int))[:-1]
    history = [*map(compute_estimates, earlier_sizes.tolist()), estimates]
    frame_count = sum(len(verification.table.positions) for verification in session.verifications)
    return {
        "frames": [_describe_frame(session, frame) for frame in audit.frames],
        "totalCount": min(frame_count, MAX_FRAME_COUNT),
        "estimates": [_describe_estimate(row, history, precision) for row in estimates.values()],
    }


def enlarge_audit(session: ReviewSession, fields: RequestFields) -> Json:
    """Draw or enlarge the sample to ``frameCount`` frames."""
    frame_count = fields.get_integer("frameCount", range(1, 2 * MAX_FRAME_COUNT))
    session.audit = update_audit(session.survey, min(frame_count, MAX_FRAME_COUNT))
    return {}


def save_counts(session: ReviewSession, fields: RequestFields) -> Json:
    """Save the verified ``counts`` of ``frame``, whose earlier counts the page saw as ``expected``.

    The classes whose counts equal their marked animals also become checked in the decision log.
    """
    frame_id = fields.get_value("frame", str)
    audit_frame, counts = _find_frame(session, frame_id), fields.get_counts("counts")
    previous_counts, new_counts = dict(audit_frame.verified), _drop_zeros(counts)
    expected_counts = fields.get_counts("expected")
    is_unchanged = bool(previous_counts) == bool(expected_counts) and (
        _drop_zeros(previous_counts) == _drop_zeros(expected_counts)
    )
    if not is_unchanged and _drop_zeros(previous_counts) != new_counts:
        raise ConflictError("another tab, or a spreadsheet, has changed this frame's counts.")
    index, position = session.get_audit_position(audit_frame)
    frame, *_ = load_frame_details(session, index, session.verifications[index].get_frame(position))
    labels = [label for label, count in counts.items() if frame.count_animals(label) == count]
    frame = replace(frame, checked_labels=labels, is_complete=frame.counts == new_counts)
    session.audit.set_counts(frame_id, new_counts)
    decision_id = save_frame(session, index, frame)

    def undo() -> None:
        if _drop_zeros(_find_frame(session, frame_id).verified) != new_counts:
            raise ConflictError("this frame's counts have been changed again since.")
        session.undo_action(decision_id)
        session.audit.set_counts(frame_id, previous_counts, fill_zeros=False)

    return {"actionId": session.register_undo(undo)}


def save_point(session: ReviewSession, fields: RequestFields) -> Json:
    """Save the class ``label`` of ``point`` in ``frame``, which the page saw as ``expected``."""
    frame_id, label = fields.get_value("frame", str), fields.get_label("label")

    def get_labels() -> dict[int, str | None]:
        return {point.index: point.verified for point in _find_frame(session, frame_id).points}

    def replace_label(old_label: str | None, new_label: str | None) -> None:
        if get_labels()[point_index] not in (old_label, new_label):
            raise ConflictError("another tab, or a spreadsheet, has changed this point's class.")
        session.audit.set_point(frame_id, point_index, new_label)

    point_index = fields.get_integer("point", get_labels())
    previous_label = get_labels()[point_index]
    replace_label(fields.get_label("expected") if fields.has_value("expected") else None, label)
    return {"actionId": session.register_undo(lambda: replace_label(label, previous_label))}


def _find_frame(session: ReviewSession, frame_id: str) -> AuditFrame:
    for frame in session.audit.frames:
        if frame.id == frame_id:
            return frame
    raise UserError(f"frame: {frame_id!r:.80} is not in the audit's sample.")


def _drop_zeros(counts: dict[str, int]) -> dict[str, int]:
    return {label: count for label, count in counts.items() if count}


def _describe_frame(session: ReviewSession, frame: AuditFrame) -> Json:
    deployment_index, position = session.get_audit_position(frame)
    return {
        "id": frame.id,
        "deployment": deployment_index,
        "position": position,
        "counts": list(frame.verified.items()),
        "hasAllCounts": frame.predicted.keys() <= frame.verified.keys(),
        "points": [
            {"index": point.index, "x": point.x + 0.5, "y": point.y + 0.5, "label": point.verified}
            for point in frame.points
        ],
    }


def _describe_estimate(row: Estimate, history: list[dict[str, Estimate]], precision: float) -> Json:
    half_width = precision * (row.estimate or 0) / 100 if row.measure == "mean_count" else precision
    required_count = row.compute_required_frame_count(half_width) if half_width > 0 else None
    earlier_rows = (rows[row.label] for rows in history if row.label in rows)
    return {
        "label": row.label,
        "predicted": row.predicted,
        "estimate": row.estimate,
        "low": row.low,
        "high": row.high,
        "remainingCount": required_count and max(required_count - row.checked_count, 0),
        "needsAllFrames": row.checked_count < row.total_count == required_count,
        "history": [
            (earlier.checked_count, earlier.estimate, earlier.low, earlier.high)
            for earlier in earlier_rows
            if earlier.low is not None
        ],
    }
