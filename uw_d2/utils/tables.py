"""Markdown tables, and CSV that spreadsheets, R and pandas read correctly."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from uw_d2.utils.file_io import atomic_path

type Rows = Iterable[Sequence[object]]

_NUMBER = re.compile(r"[+-]\d*\.?\d+(e[+-]?\d+)?")


def format_csv(rows: Rows) -> str:
    """Return ``rows`` as CSV text, with cells that resemble formulas escaped."""
    buffer = io.StringIO()
    csv.writer(buffer, lineterminator="\n").writerows(
        [_escape_formula(cell) for cell in row] for row in rows
    )
    return buffer.getvalue()


def format_markdown(rows: Iterable[Sequence[str]]) -> str:
    """Return ``rows``, header first, as a Markdown table with columns aligned for terminals."""
    header, *body = ([cell.replace("|", "\\|") for cell in row] for row in rows)
    widths = [max(3, *map(len, column)) for column in zip(header, *body, strict=True)]
    lines = header, ["-" * width for width in widths], *body
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


@contextmanager
def open_table(path: Path, encoding: str = "utf-8-sig") -> Iterator[Callable[[Rows], object]]:
    """Yield a function that appends rows to the CSV file ``path``, which is written atomically.

    The default ``encoding`` writes the byte order mark (BOM) that Excel needs to detect UTF-8.
    """
    with (
        atomic_path(path) as temporary_path,
        temporary_path.open("w", encoding=encoding, errors="replace", newline="") as file,
    ):
        yield lambda rows: file.write(format_csv(rows))


def write_table(path: Path, rows: Rows) -> None:
    """Atomically write ``rows`` to ``path`` as CSV, in UTF-8 with a BOM."""
    with open_table(path) as write_rows:
        write_rows(rows)


def unescape_formula(cell: str) -> str:
    """Return ``cell`` without the apostrophe that ``format_csv`` may have put before it."""
    return cell[1:] if cell and _escape_formula(cell[1:]) == cell else cell


def _escape_formula(cell: object) -> object:
    """A spreadsheet would evaluate a name such as ``=1+1.jpg`` as a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(str(cell)) else cell
