"""The rows of YOLO label files, whose columns depend on the tool that wrote them.

A row is a class, then a box, polygon or oriented box, then optionally keypoints, a score and a
track id. One row is often ambiguous, so the layout is inferred from all rows of a directory.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from uw_d2.errors import UserError

_MAX_PARALLELOGRAM_ERROR = 0.003
"""In normalized coordinates. Exporters round corners to whole pixels or to a few digits."""
_MIN_PARALLELOGRAM_FRACTION = 0.8
"""Oriented boxes at the image's edge may have been clipped."""


@dataclass(frozen=True, slots=True)
class Row:
    """One line of a label file. ``values`` are the numbers after the class."""

    line_number: int
    class_index: int
    values: list[float]
    ends_with_integer: bool
    """Whether the last number is written without a decimal point, as a track id is."""


@dataclass(frozen=True)
class RowLayout:
    """The columns that follow the geometry in the rows of one directory."""

    keypoint_value_count: int = 0
    has_score_and_track_id: bool = False

    def split_row(self, row: Row) -> tuple[list[float], float | None]:
        """Return the normalized coordinates of ``row``, and its score if it has one."""
        values = row.values
        if self.keypoint_value_count:
            values = values[:4] + values[4 + self.keypoint_value_count :]
        has_track_id = self.has_score_and_track_id and _ends_with_score_and_id(row)
        if len(values) == 5 and values[0].is_integer() and 0 < values[4] < 1:
            values = values[1:]  # FairMOT and DarkLabel put the track id before the box.
        elif has_track_id or (self.keypoint_value_count and len(values) == 6):
            values = values[:-1]
        coordinates, score = (values[:-1], values[-1]) if len(values) % 2 else (values, None)
        if not (min(coordinates) >= -1 and max(coordinates) <= 2):
            raise UserError(
                f"line {row.line_number}: expected coordinates normalized to [0, 1], "
                f"got {min(coordinates):g} to {max(coordinates):g}."
            )
        if score is None or score.is_integer():  # A track id, or the score of a manual shape.
            return coordinates, None
        if not 0 < score < 1:
            raise UserError(
                f"line {row.line_number}: expected a score in [0, 1] or an integer track id after "
                f"the coordinates, got {score:g}. Write a rotated box as its four corners."
            )
        return coordinates, score


def read_rows(file: Path) -> Iterator[Row]:
    """Yield the rows of the label ``file``. Raises ``UserError`` for any other non-empty line."""
    for line_number, line in enumerate(file.read_text("utf-8-sig").splitlines(), 1):
        tokens = line.partition("#")[0].split()
        try:
            values = list(map(float, tokens))
        except ValueError:
            is_dota = len(tokens) == 10 and tokens[8][0].isalpha()
            raise UserError(
                f"line {line_number}: expected numbers separated by spaces, got {line[:60]!r}."
                + " DOTA's format is not read; export the labels as YOLOv8 OBB." * is_dota
            ) from None
        if not values:
            continue
        if len(values) < 5 or not values[0].is_integer():
            raise UserError(
                f"line {line_number}: expected a class index and then a box or a polygon, "
                f"got {line[:60]!r}."
            )
        yield Row(line_number, int(values[0]), values[1:], tokens[-1].lstrip("-").isdigit())


def infer_layout(rows: Sequence[Row], keypoint_value_count: int = 0) -> RowLayout:
    """Infer the layout of ``rows``.

    Args:
        keypoint_value_count: The product of the YAML file's ``kpt_shape``, if it has one.
    """
    if keypoint_value_count := keypoint_value_count or _count_keypoint_values(rows):
        return RowLayout(keypoint_value_count)
    even_rows = [row for row in rows if len(row.values) >= 6 and len(row.values) % 2 == 0]
    tracked_rows = list(filter(_ends_with_score_and_id, even_rows))
    # Only the ids 0 and 1 could be the y of a last vertex that is on the image's edge.
    is_tracked = any(row.values[-1] not in (0, 1) for row in tracked_rows) or (
        len(tracked_rows) == len(even_rows) > 0 and not any(map(_may_be_polygon, tracked_rows))
    )
    return RowLayout(has_score_and_track_id=is_tracked)


def are_oriented_boxes(polygons: Sequence[list[float]], is_expected: bool = False) -> bool:
    """Return whether ``polygons`` are rectangles, some rotated: parallelograms once normalized.

    Args:
        is_expected: Whether other evidence suggests oriented boxes, so that none need be rotated.
    """
    if not polygons or not all(len(polygon) == 8 for polygon in polygons):
        return False
    parallelograms = [
        (x0, y0, x1, y1)
        for x0, y0, x1, y1, x2, y2, x3, y3 in polygons
        if math.hypot(x0 + x2 - x1 - x3, y0 + y2 - y1 - y3) <= _MAX_PARALLELOGRAM_ERROR
    ]
    is_any_rotated = any(x0 != x1 and y0 != y1 for x0, y0, x1, y1 in parallelograms)
    are_rectangles = len(parallelograms) >= _MIN_PARALLELOGRAM_FRACTION * len(polygons)
    return are_rectangles and (is_any_rotated or is_expected)


def _count_keypoint_values(rows: Sequence[Row]) -> int:
    """Detect x, y and visibility triples after the box: the visibility 2 is not a coordinate."""
    length = len(rows[0].values) if rows else 0
    if length < 7 or length % 3 != 1 or any(len(row.values) != length for row in rows):
        return 0
    visibilities = {value for row in rows for value in row.values[6::3]}
    return length - 4 if 2 in visibilities and visibilities <= {0, 1, 2} else 0


def _ends_with_score_and_id(row: Row) -> bool:
    *coordinates, score, last = row.values
    is_id = row.ends_with_integer or (last.is_integer() and last not in (0, 1))
    return is_id and 0 <= score <= 1 and len(coordinates) >= 4 and len(coordinates) % 2 == 0


def _may_be_polygon(row: Row) -> bool:
    *coordinates, score, last = row.values
    if len(coordinates) > 4:
        return score.is_integer() or last in coordinates[1::2]
    x, y, width, height = coordinates
    return min(x, 1 - x) < width / 2 - 0.01 or min(y, 1 - y) < height / 2 - 0.01
