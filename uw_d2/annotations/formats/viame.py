"""The rows of VIAME CSV, the annotation format of DIVE: writing and parsing."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from uw_d2.annotations.instance_builders import parse_coordinates
from uw_d2.errors import UserError
from uw_d2.structures.masks import Polygons
from uw_d2.structures.types import Box
from uw_d2.utils.tables import open_table

MAX_VIAME_BYTES = 500_000_000
_PEEK_LENGTH = 16_384
_HEADER_START = re.compile(r'^"?# *1: *Detection or Track-id"?(?P<delimiter>[,;\t])', re.MULTILINE)
_ROW_START = re.compile(
    r'\A("?#.*\n|\s)*\d+(?P<delimiter>[,;\t])[^,;\t\n]*\2 *\d+(\2 *[-+.\de]+){6}\2 *[^\W\d]'
)
_FRAME_RATE = re.compile(r'(^|[#,; ])fps *[:=] *"?(?P<rate>\d+([.,]\d+)?)', re.IGNORECASE)
_TIMESTAMP = re.compile(r"\d+([:.,]\d+)+( [AP]M)?")
_ESCAPED_FORMULA = re.compile(r"^'(?=\s*[=+@-])")
_HEADER = (
    "# 1: Detection or Track-id",
    "2: Video or Image Identifier",
    "3: Unique Frame Identifier",
    *("4-7: Img-bbox(TL_x", "TL_y", "BR_x", "BR_y)"),
    "8: Detection or Length Confidence",
    "9: Target Length (0 or -1 if invalid)",
    *("10-11+: Repeated Species", "Confidence Pairs or Attributes"),
)


@dataclass(frozen=True, slots=True)
class ViameRow:
    """One detection. Coordinates are in pixels."""

    line_number: int
    file_name: str
    """The name of the image or video in column 2; empty if that has a timestamp or nothing."""
    frame_index: int
    label: str
    score: float
    box: list[float]
    parts: list[Polygons]
    """For each part of the mask, its exterior and then its holes."""


@dataclass
class ViameTable:
    """The content of a VIAME CSV file."""

    rows: list[ViameRow] = field(default_factory=list)
    frame_rate: float | None = None
    """The frames per second that frame indices refer to, if the file states it."""
    has_timestamps: bool = False
    is_dive_export: bool = False
    unused_tokens: set[str] = field(default_factory=set)
    """The kinds of cells that no row represents, such as ``(kp)``."""


@contextmanager
def open_viame(path: Path, frame_rate: float | None) -> Iterator[Any]:
    """Open the CSV file ``path``, write its header, and yield a function that appends rows.

    Args:
        frame_rate: The frames per second that frame indices refer to; ``None`` for images.
    """
    with open_table(path, "utf-8") as write_rows:
        metadata = [("# metadata", f"fps: {frame_rate:.8g}")] if frame_rate else []
        write_rows([_HEADER, *metadata])
        yield write_rows


def build_viame_row(
    track_id: int,
    image_identifier: str,
    frame_index: int,
    label: str,
    score: float,
    box: Box,
    polygons: Polygons,
) -> list[object]:
    """Build the row of one detection.

    Args:
        image_identifier: An image's file name, or a video frame's ``format_timestamp``.
        box: XYXY in pixels.
        polygons: The contours of the mask, in pixels.
    """
    polygon_fields = (
        " ".join(["(poly)", *(str(round(value)) for value in polygon)]) for polygon in polygons
    )
    identifiers, score = (track_id, image_identifier, frame_index), round(score, 4)
    return [*identifiers, *map(round, box), score, -1, label, score, *polygon_fields]


def format_timestamp(seconds: float) -> str:
    """Format ``seconds`` as ``HH:MM:SS.ffffff``."""
    minutes, remainder = divmod(round(seconds, 6), 60)
    return f"{int(minutes // 60):02d}:{int(minutes % 60):02d}:{remainder:09.6f}"


def read_viame_table(path: Path) -> ViameTable | None:
    """Parse the CSV file ``path``, or return ``None`` if it is another kind of table."""
    with path.open(encoding="utf-8-sig", errors="replace") as stream:
        start = stream.read(_PEEK_LENGTH).replace("\0", "").lstrip("\ufffd")
    if not (match := _HEADER_START.search(start) or _ROW_START.match(start)):
        return None
    if (byte_count := path.stat().st_size) > MAX_VIAME_BYTES:
        raise UserError(f"has {byte_count:,} bytes, expected at most {MAX_VIAME_BYTES:,}.")
    table = ViameTable()
    with path.open(encoding="utf-8-sig", newline="") as stream:
        reader = csv.reader(stream, delimiter=match["delimiter"], skipinitialspace=True)
        try:
            for row in reader:
                _parse_line([cell.strip() for cell in row], reader.line_num, table)
        except UnicodeDecodeError:
            raise
        except (csv.Error, ValueError) as error:
            raise UserError(f"line {reader.line_num}: {error}") from None
    return table


def _parse_line(cells: list[str], line_number: int, table: ViameTable) -> None:
    """Add the metadata or the detection in ``cells`` to ``table``."""
    if not any(cells):
        return
    if cells[0].startswith("#"):
        table.is_dive_export |= any(re.match(r"exported_by: \W?dive", cell) for cell in cells)
        if match := next(filter(None, map(_FRAME_RATE.search, cells)), None):
            table.frame_rate = _parse_number(match["rate"], "`fps`")
        return
    if len(cells) < 9:
        raise UserError(f"expected at least 9 columns, or a comment after #, got {len(cells)}.")
    frame_index = _parse_number(cells[2], "column 3")
    if frame_index < 0 or not frame_index.is_integer():
        raise UserError(f"expected a frame index from 0 in column 3, got {cells[2]!r}.")
    box = [_parse_number(cells[index], f"column {index + 1}") for index in range(3, 7)]
    tail = list(filter(None, cells[9:]))
    pair_cells = [cell for cell in tail if not cell.startswith("(")]
    if len(pair_cells) % 2:
        raise UserError(f"expected a confidence after each class, got {pair_cells[-1][:60]!r}.")
    scores = {
        label: _parse_number(score, f"the cell after {label!r}")
        for label, score in zip(pair_cells[::2], pair_cells[1::2], strict=True)
    }
    scores = scores or {"unknown": _parse_number(cells[7] or "1", "column 8")}  # As in DIVE.
    label = max(scores, key=scores.__getitem__)
    is_timestamp = bool(_TIMESTAMP.fullmatch(cells[1]))
    table.has_timestamps |= is_timestamp
    file_name = "" if is_timestamp else _ESCAPED_FORMULA.sub("", cells[1])
    parts = _parse_parts([cell for cell in tail if cell.startswith("(")], table.unused_tokens)
    identifiers = line_number, file_name, int(frame_index), _ESCAPED_FORMULA.sub("", label)
    table.rows.append(ViameRow(*identifiers, scores[label], box, parts))


def _parse_parts(cells: Sequence[str], unused_tokens: set[str]) -> list[Polygons]:
    """Return ``ViameRow.parts``, and add the other kinds of ``cells`` to ``unused_tokens``."""
    parts: list[Polygons] = []
    for cell in cells:
        kind, _, values = cell[1:].partition(")")
        if kind == "poly":
            parts.append([parse_coordinates(values.split())])
        elif kind == "hole" and parts:
            parts[-1].append(parse_coordinates(values.split()))
        else:
            unused_tokens.add(f"({kind[:20]})")
    return [[ring for ring in rings if len(ring) >= 6] for rings in parts if len(rings[0]) >= 6]


def _parse_number(text: str, description: str) -> float:
    try:
        number = float(text.replace(",", "."))  # A spreadsheet may write decimal commas.
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise UserError(f"expected a number in {description}, got {text[:60]!r}.")
    return number
