"""An audit's state, which is ``audit.csv`` for counts and ``audit_points.csv`` for cover.

People fill in the ``verified`` columns, in the review page or a spreadsheet. The other columns are
derived from the survey. A row that they have filled in is kept, even if it leaves the sample.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.structures.dataset import normalize_class_name
from uw_d2.survey.audit_estimates import Estimate, compute_estimates
from uw_d2.survey.audit_sample import MAX_FRAME_COUNT, AuditFrame, draw_frames
from uw_d2.survey.audit_table import AuditTable
from uw_d2.survey.manifest import Survey
from uw_d2.utils.locking import lock_directory

COUNTS_FILE, POINTS_FILE = "audit.csv", "audit_points.csv"
_COUNT_COLUMNS = ("video", "frame", "class", "predicted", "verified", "time_s", "image", "id")
_POINT_COLUMNS = (
    *("video", "frame", "point", "x", "y", "predicted", "verified"),
    *("time_s", "image", "id"),
)
_LOCK_FILE, _LOCK_TIMEOUT_SECONDS = ".audit.lock", 30


class Audit:
    """The drawn ``frames`` of a survey, in drawing order, with their verified values.

    Attributes:
        unused_frame_count: Verified frames that the files keep, but that are not in the sample,
            because the footage or its sampling has changed.
    """

    def __init__(self, survey: Survey, frames: list[AuditFrame]) -> None:
        self.frames, self.unused_frame_count = frames, 0
        self._survey, self._frames_by_id = survey, {frame.id: frame for frame in frames}
        self._frames_by_video = defaultdict[str, list[AuditFrame]](list)
        for frame in frames:
            self._frames_by_video[frame.video].append(frame)

    def set_counts(
        self, frame_id: str, counts: Mapping[str, int] | None, fill_zeros: bool = True
    ) -> None:
        """Save a frame's verified ``counts``, or clear them with ``None``.

        A class that ``counts`` lacks is 0 with ``fill_zeros``, and otherwise unchecked.
        """
        with self._edit_tables():
            frame = self._frames_by_id[frame_id]
            zeros = dict.fromkeys(frame.predicted, 0) if fill_zeros else {}
            frame.verified = {} if counts is None else zeros | {**counts}

    def set_point(self, frame_id: str, point_index: int, label: str | None) -> None:
        """Save the class ``label`` of the point whose ``index`` is ``point_index``, or clear it."""
        with self._edit_tables():
            points = {point.index: point for point in self._frames_by_id[frame_id].points}
            points[point_index].verified = label

    def synchronize(self) -> None:
        """Read the verified values from the files, and bring the files' other cells up to date."""
        with self._edit_tables():
            pass

    def get_verified_counts(self, video: str) -> dict[int, dict[str, int]]:
        """Return the verified counts in the deployment ``video``, by frame number and class."""
        return {
            frame.number: frame.verified for frame in self._frames_by_video[video] if frame.verified
        }

    def compute_estimates(self, max_frame_count: int | None = None) -> list[Estimate]:
        """Return the estimates from the first ``max_frame_count`` frames, or from all."""
        return compute_estimates(self._survey, self.frames[:max_frame_count])

    @contextmanager
    def _edit_tables(self) -> Iterator[None]:
        directory = self._survey.directory
        with lock_directory(directory, _LOCK_FILE, _LOCK_TIMEOUT_SECONDS):
            count_table, point_table = _read_tables(directory)
            frame_ids = {
                (" ".join(frame.video.split()), str(frame.number)): frame.id
                for frame in self.frames
            }
            counts = count_table.get_verified_cells(frame_ids)
            labels = point_table.get_verified_cells(frame_ids)
            for frame in self.frames:
                cells = counts.get(frame.id, {})
                frame.verified = {name: _parse_count(*cell) for name, cell in cells.items()}
                cells = labels.get(frame.id, {})
                for point in frame.points:
                    cell = cells.get(str(point.index))
                    point.verified = cell and normalize_class_name(cell.text)
            _require_written_zeros(self.frames, count_table.path)
            self.unused_frame_count = len((counts | labels).keys() - self._frames_by_id.keys())
            yield
            count_table.update_rows(_build_count_rows(self.frames), self._frames_by_id.keys())
            point_table.update_rows(_build_point_rows(self.frames), ())


def update_audit(survey: Survey, frame_count: int | None = None) -> Audit:
    """Open the audit of ``survey``, which has no frames if none was drawn, and update its files.

    Args:
        survey: The survey.
        frame_count: Draw or enlarge the sample to this size. Its size never decreases.

    Raises:
        UserError: ``frame_count`` is out of range, or a file has an invalid verified value.
    """
    require_audit_size(frame_count)
    earlier_frames: set[tuple[str, int]] = set()
    earlier_count = 0
    for table in _read_tables(survey.directory):
        earlier_frames |= table.get_frame_keys()
        earlier_count = max(earlier_count, table.count_sampled_frames())
    frame_count = max(frame_count or 0, earlier_count)
    audit = Audit(survey, draw_frames(survey, frame_count, earlier_frames) if frame_count else [])
    if audit.frames:
        audit.synchronize()
    return audit


def require_audit_size(frame_count: int | None) -> None:
    """Raise ``UserError`` unless ``frame_count`` is ``None`` or a valid size for an audit."""
    if frame_count is not None and not 1 <= frame_count <= MAX_FRAME_COUNT:
        raise UserError(f"--audit must be from 1 to {MAX_FRAME_COUNT:,} frames, got {frame_count}.")


def _read_tables(directory: Path) -> tuple[AuditTable, AuditTable]:
    return (
        AuditTable(directory / COUNTS_FILE, _COUNT_COLUMNS, "class"),
        AuditTable(directory / POINTS_FILE, _POINT_COLUMNS, "point"),
    )


def _build_frame_cells(frame: AuditFrame) -> dict[str, object]:
    cells = frame.video, frame.number, frame.time, frame.image, frame.id
    return dict(zip(("video", "frame", "time_s", "image", "id"), cells, strict=True))


def _build_count_rows(frames: Sequence[AuditFrame]) -> Iterator[dict[str, object]]:
    for frame in frames:
        for name in frame.predicted | frame.verified:
            counts = {
                "predicted": frame.predicted.get(name, 0),
                "verified": frame.verified.get(name),
            }
            yield _build_frame_cells(frame) | {"class": name, **counts}


def _build_point_rows(frames: Sequence[AuditFrame]) -> Iterator[dict[str, object]]:
    for frame in frames:
        for point in frame.points:
            yield _build_frame_cells(frame) | vars(point) | {"point": point.index}


def _parse_count(text: str, location: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,6})([.,]0{0,2})?", text)):
        raise UserError(
            f"{location}: verified is {text!r}. Expected a whole number from 0, or an empty cell."
        )
    return int(match[1])


def _require_written_zeros(frames: Sequence[AuditFrame], path: Path) -> None:
    """Refuse empty cells that seem to mean 0: without those frames, the mean would be too high."""
    checked_frames = [frame for frame in frames if frame.verified]
    if any(0 in frame.verified.values() for frame in checked_frames):
        return
    empty_counts = Counter(
        name for frame in checked_frames for name in frame.predicted.keys() - frame.verified.keys()
    )
    for name, empty_count in sorted(empty_counts.items()):
        if 2 <= empty_count < len(checked_frames):
            raise UserError(
                f"{path}: verified is never 0, and is empty for {name} in {empty_count} frames "
                "with other counts. An empty cell means unchecked: write 0 where there are none."
            )
