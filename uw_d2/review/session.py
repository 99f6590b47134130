"""The state that all browser tabs share: one survey, its decision log and its audit."""

import secrets
from collections.abc import Callable, Iterable
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.review.request_fields import ConflictError, RequestFields
from uw_d2.survey.audit import COUNTS_FILE, POINTS_FILE, update_audit
from uw_d2.survey.audit_sample import AuditFrame
from uw_d2.survey.manifest import MANIFEST_FILE, Survey
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.survey.verification.decisions import Decision
from uw_d2.survey.verification.frames import VerifiedMaxN
from uw_d2.survey.verification.verifier import Verification, verify_deployment
from uw_d2.utils.file_io import hash_bytes


class ReviewSession:
    """The review of ``survey``. It is not thread-safe.

    Attributes:
        id: Changes if a repeated survey changes the deployments or their detections.
        revision: Changes with every decision.
        verifications: The current results of each deployment.
        undo_functions: By action ID, how to undo the actions that change the audit's files.
    """

    def __init__(self, survey: Survey) -> None:
        self._manifest_version = _get_file_versions(survey.directory, MANIFEST_FILE)
        self.survey, self.log = survey, DecisionLog(survey.directory)
        decisions = self.log.decisions
        self.verifications = [verify_deployment(item, decisions) for item in survey.deployments]
        self.audit = update_audit(survey)
        self._audit_versions = _get_file_versions(survey.directory, COUNTS_FILE, POINTS_FILE)
        self.deployment_indices = {item.name: i for i, item in enumerate(survey.deployments)}
        self.undo_functions: dict[str, Callable[[], None]] = {}
        self.revision = secrets.token_hex(8)
        runs = [verification.table.run for verification in self.verifications]
        retained_keys = [
            anchor.key
            for verification in self.verifications
            for anchor in verification.track_verifier.retained_anchors.values()
        ]
        self.id = hash_bytes(repr((survey, runs, retained_keys)).encode())

    @property
    def is_outdated(self) -> bool:
        """Whether the survey command has run again since this session was opened."""
        return self._manifest_version != _get_file_versions(self.survey.directory, MANIFEST_FILE)

    def get_deployment_index(self, fields: RequestFields) -> int:
        """Return the field ``deployment`` of ``fields``."""
        return fields.get_integer("deployment", range(len(self.verifications)))

    def get_audit_position(self, frame: AuditFrame) -> tuple[int, float]:
        """Return the deployment index and the position of the audited ``frame``."""
        table = self.verifications[index := self.deployment_indices[frame.video]].table
        return index, float(table.positions[table.index.get_frame_index(frame.number)])

    def compute_max_n(self, deployment_index: int) -> dict[str, VerifiedMaxN]:
        """Return a deployment's verified MaxN by class, given the decisions and the audit."""
        name = self.survey.deployments[deployment_index].name
        return self.verifications[deployment_index].compute_max_n(
            self.audit.get_verified_counts(name)
        )

    def register_undo(self, undo: Callable[[], None]) -> str:
        """Return the ID of a new action, which ``undo`` reverts."""
        self.undo_functions[action_id := secrets.token_hex(8)] = undo
        return action_id

    def update_revision(self) -> None:
        """Record a change that this session has made."""
        self._audit_versions = _get_file_versions(self.survey.directory, COUNTS_FILE, POINTS_FILE)
        self.revision = secrets.token_hex(8)

    def reload_audit(self) -> bool:
        """Read the audit's files if another program has changed them, and return whether it has."""
        versions = _get_file_versions(self.survey.directory, COUNTS_FILE, POINTS_FILE)
        if is_changed := versions != self._audit_versions:
            self.audit = update_audit(self.survey)
            self.update_revision()
        return is_changed

    def save_decision(self, decision: Decision) -> str:
        """Append ``decision`` to the log, apply it, and return its ID."""
        self.log.append(decision)
        self._apply_decisions(_collect_footage(decision))
        return decision.id

    def undo_action(self, action_id: str) -> None:
        """Undo the decision or the audit action ``action_id``."""
        if action_id in self.undo_functions:
            self.undo_functions[action_id]()
            del self.undo_functions[action_id]
            return
        decisions = self.log.decisions
        index = next((i for i, item in enumerate(decisions) if item.id == action_id), None)
        if index is None:
            raise UserError("that action can no longer be undone. Correct the result instead.")
        subjects = _collect_subjects(decisions[index])
        if any(subjects & _collect_subjects(later) for later in decisions[index + 1 :]):
            raise ConflictError("another tab has made a later decision about the same item.")
        self.log.append(Decision(undoes=action_id))
        self._apply_decisions(_collect_footage(decisions[index]))

    def _apply_decisions(self, footage_hashes: Iterable[str]) -> None:
        previous_verifications, decisions = self.verifications, self.log.decisions
        self.verifications = [
            Verification(verification.track_verifier, decisions)
            if any(map(verification.table.has_footage, footage_hashes))
            else verification
            for verification in previous_verifications
        ]
        self.revision = secrets.token_hex(8)
        # Counts that were taken from a frame's marked animals follow later changes of those.
        for frame in self.audit.frames:
            index = self.deployment_indices[frame.video]
            if frame.verified and self.verifications[index] is not previous_verifications[index]:
                _, position = self.get_audit_position(frame)
                before = previous_verifications[index].get_frame(position)
                after = self.verifications[index].get_frame(position)
                counts = {label: count for label, count in frame.verified.items() if count}
                is_derived = before.is_complete and after.is_complete and before.counts == counts
                if is_derived and after.counts != counts:
                    self.audit.set_counts(frame.id, after.counts)


def _collect_footage(decision: Decision) -> set[str]:
    footage_hashes = {anchor.footage for verdict in decision.animals for anchor in verdict.tracks}
    return footage_hashes | ({decision.frame.footage} if decision.frame else set())


def _collect_subjects(decision: Decision) -> set[object]:
    if decision.frame:
        return {(decision.frame.footage, decision.frame.time)}
    return {anchor.key for verdict in decision.animals for anchor in verdict.tracks}


def _get_file_versions(directory: Path, *names: str) -> list[tuple[int, int, int]]:
    statuses = (path.stat() for name in names if (path := directory / name).exists())
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]
