"""The cells that put what people verified beside the model's figures, in the survey's tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from uw_d2.survey.audit import Audit
from uw_d2.survey.deployment import Deployment
from uw_d2.survey.manifest import Survey
from uw_d2.survey.measurements import ResultRow
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.survey.verification.individuals import count_verified_individuals
from uw_d2.survey.verification.tracks import TrackState
from uw_d2.survey.verification.verifier import Verification, verify_deployment

FINAL, LOWER_BOUND, UNCHECKED, NO_DETECTIONS = "final", "lower bound", "unchecked", "no detections"
_COLUMNS_BY_TABLE = {
    "frames.csv": ("verified_count",),
    "detections.csv": ("review_status", "verified_class"),
    "individuals.csv": ("review_status", "verified_class", "verified_individual"),
}


class VerifiedResults:
    """The review decisions and the ``audit`` of ``survey``, applied to its deployments."""

    def __init__(self, survey: Survey, audit: Audit) -> None:
        self.audit, self._survey = audit, survey
        decisions = DecisionLog(survey.directory).decisions
        self._verifications = {
            deployment.name: verify_deployment(deployment, decisions)
            for deployment in survey.deployments
        }
        self._max_n = {
            name: verification.compute_max_n(audit.get_verified_counts(name))
            for name, verification in self._verifications.items()
        }
        self._individuals = {
            name: count_verified_individuals(verification, self._max_n[name])
            for name, verification in self._verifications.items()
        }

    @cached_property
    def added_classes(self) -> list[str]:
        """The classes that people added in the review or the audit, which the model lacks."""
        labels = {label for max_n in self._max_n.values() for label in max_n}
        return sorted(labels.difference(self._survey.instance_classes))

    @cached_property
    def progress(self) -> Counter[str]:
        """How many ``tracks`` and ``audit_frames`` there are, and how many of each were checked."""
        counts = Counter[str]()
        for name, verification in self._verifications.items():
            counts["tracks"] += len(verification.tracks)
            counts["checked_tracks"] += self._individuals[name].checked_tracks.total()
            positions = {x for item in self._max_n[name].values() for x in item.checked_counts}
            counts["checked_frames"] += len(positions)
        for frame in self.audit.frames:
            counts["audit_frames"] += 1
            counts["checked_audit_frames"] += bool(frame.verified)
            counts["audit_points"] += len(frame.points)
            counts["checked_audit_points"] += sum(bool(point.verified) for point in frame.points)
        return counts

    def get_verification(self, deployment: Deployment) -> Verification:
        """Return the state of the tracks and frames of ``deployment``."""
        return self._verifications[deployment.name]

    def build_summary_cells(self, deployment: Deployment, label: str) -> ResultRow:
        """Return the verified columns of ``summary.csv`` for the counted class ``label``."""
        counts, checked_tracks, unchecked_tracks = self._individuals[deployment.name]
        cells: ResultRow = {
            "checked_tracks": checked_tracks[label],
            "unchecked_tracks": unchecked_tracks[label],
        }
        if deployment.result["camera"] in ("moving", "stills"):
            cells["individuals_check"] = UNCHECKED if unchecked_tracks else NO_DETECTIONS
            if checked_tracks or counts:
                # An unchecked track of any class may yet be renamed to this one.
                cells["individuals_check"] = LOWER_BOUND if unchecked_tracks else FINAL
                cells["verified_individuals"] = counts[label]
        cells |= self._build_max_n_cells(deployment, label)
        if label in self.added_classes and unchecked_tracks:
            cells["max_n_check"] = LOWER_BOUND if "verified_max_n" in cells else UNCHECKED
        return cells

    def get_table_columns(self, file_name: str) -> tuple[str, ...]:
        """Return the columns that ``extend_rows`` adds: none until something is checked."""
        keys = ("checked_tracks", "checked_frames", "checked_audit_frames")
        return _COLUMNS_BY_TABLE[file_name] if any(self.progress[key] for key in keys) else ()

    def extend_rows(
        self, deployment: Deployment, file_name: str, rows: Iterable[ResultRow]
    ) -> Iterator[ResultRow]:
        """Add the verified cells to ``rows``, all rows of ``deployment`` in table ``file_name``."""
        verification = self.get_verification(deployment)
        if not self.get_table_columns(file_name):
            yield from rows
        elif file_name == "frames.csv":
            yield from self._extend_frame_rows(deployment, rows)
        elif file_name == "detections.csv":
            for row, verdict in zip(rows, verification.detection_verdicts, strict=True):
                yield row | dict(zip(_COLUMNS_BY_TABLE[file_name], verdict, strict=True))
        else:
            for row in rows:
                track = self.get_track_state(deployment, int(row["individual"]))
                cells = {"verified_class": track.label, "verified_individual": track.animal_id}
                yield (
                    row
                    | {"review_status": track.status}
                    | (cells if track.status == "accepted" else {})
                )

    def get_track_state(self, deployment: Deployment, track_id: int) -> TrackState:
        """Return the state of ``track_id``. In an image set, it includes its image's edits."""
        verification = self.get_verification(deployment)
        track = verification.tracks[track_id]
        if deployment.sample_rate:
            return track
        status, label = verification.detection_verdicts[verification.table.tracks[track_id][0]]
        return replace(track, status=status, label=label or track.label)

    def _build_max_n_cells(self, deployment: Deployment, label: str) -> ResultRow:
        max_n = self._max_n[deployment.name].get(label)
        if max_n is None or max_n.count is None:
            return {"max_n_check": UNCHECKED if max_n and max_n.pending else NO_DETECTIONS}
        cells: ResultRow = {
            "verified_max_n": max_n.count,
            "max_n_check": FINAL if max_n.is_final else LOWER_BOUND,
            "checked_frames": len(max_n.checked_counts),
        }
        if max_n.position is not None:
            frame = self.get_verification(deployment).get_frame(max_n.position)
            cells["verified_max_n_frame"] = frame.number
            if deployment.sample_rate:
                cells["verified_max_n_time_s"] = round(max_n.position, 3)
        return cells

    def _extend_frame_rows(
        self, deployment: Deployment, rows: Iterable[ResultRow]
    ) -> Iterator[ResultRow]:
        """A checked frame also gets a row for each added class."""
        counts = defaultdict[str, dict[str, int]](dict)
        classes = [*self._survey.instance_classes, *self.added_classes]
        for state in self.get_verification(deployment).checked_frames:
            for label in filter(state.is_checked, classes):
                counts[str(state.number)][label] = state.count_animals(label)
        for number, audit_counts in self.audit.get_verified_counts(deployment.name).items():
            counts[str(number)] |= audit_counts
        indices = Counter[str]()
        for row in rows:
            if row["count"] == "" or not (verified := counts.get(row["frame"])):
                yield row
                continue
            # The names in the rows are escaped for spreadsheets, so classes are matched by order.
            yield row | {"verified_count": verified.get(classes[indices[row["frame"]]])}
            indices[row["frame"]] += 1
            if indices[row["frame"]] == len(self._survey.instance_classes):
                for label in sorted(verified.keys() - self._survey.instance_classes):
                    yield row | {"class": label, "count": None, "verified_count": verified[label]}
