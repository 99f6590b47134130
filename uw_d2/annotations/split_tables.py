"""Parsing the files that state a split for each image: tables, JSON, JSON Lines and YAML."""

import csv
import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from uw_d2.annotations.file_index import LIST_SUFFIXES
from uw_d2.annotations.split_names import parse_sibling_names, parse_split_name
from uw_d2.errors import UserError
from uw_d2.media.image_io import IMAGE_SUFFIXES

_PEEK_LENGTH = 16_384
_MAX_SPLIT_VALUES = 10
_SPLIT_CELL = re.compile(
    r'(^|[,;\t |:])"?(is[ _]?)?(train|val|test)[a-z_]*[ "]*($|[,;\t|}])', re.I | re.M
)
_FLAG_HEADING = re.compile(r"is[ _]?(\w+)", re.IGNORECASE)
_COUNTER_HEADING = re.compile("epoch|step|iter(ation)?", re.IGNORECASE)
"""The numbers in a training log could be mistaken for image names."""
_TRUE_CELLS = frozenset({"true", "1", "yes"})
_FALSE_CELLS = frozenset({"false", "0", "no"})


@dataclass(frozen=True)
class SplitList:
    """The rows of ``file``. One of ``columns`` has the image names; ``splits`` is per row."""

    file: Path
    columns: list[list[str]]
    splits: list[str | None]


def read_table(file: Path) -> SplitList | None:
    """Read the table ``file`` if it has a column of splits, or a column for each split."""
    if not _SPLIT_CELL.search(peek_text(file)):
        return None
    columns = read_columns(file)
    if table := _select_split_column(file, columns):
        return table
    lists = {heading: list(filter(None, cells)) for heading, *cells in columns}
    has_split_headings = len(lists) > 1 and all(_parse_splits(lists).values())
    # Columns of numbers are statistics.
    has_names = any(re.search("[^\\W\\d]", cell) for cells in lists.values() for cell in cells)
    return parse_split_document(file, lists) if has_split_headings and has_names else None


def parse_split_document(file: Path, document: Any) -> SplitList | None:
    """Parse lists of names by split, a split for each name, or records with a split field."""
    if _is_list_of(document, dict):
        table = _select_split_column(file, _convert_to_columns(document))
        # One split name is more likely an option of a run.
        return table if table and len(set(table.splits) - {None}) > 1 else None
    if not isinstance(document, dict):
        return None
    if isinstance(document.get("splits"), dict):
        document = document["splits"]
    if _is_list_of(list(document.values()), str):
        return parse_split_document(file, [{"name": x, "split": y} for x, y in document.items()])
    lists = {key: names for key, value in document.items() if (names := parse_name_list(value))}
    splits = _parse_splits(lists)
    rows = [(name, splits[key]) for key, names in lists.items() if splits[key] for name in names]
    return SplitList(file, [[x for x, _ in rows]], [split for _, split in rows]) if rows else None


def parse_name_list(value: Any) -> list[str]:
    """Return the names in a JSON list of names, ids or records with a file name, or else none."""
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    if _is_list_of(value, str) or _is_list_of(value, int):
        return list(map(str, value))
    if _is_list_of(value, dict):
        for key, cell in value[0].items():
            if isinstance(cell, str) and cell.lower().endswith(tuple(IMAGE_SUFFIXES)):
                return [str(record.get(key, "")) for record in value]
    return []


def read_columns(file: Path) -> list[list[str]]:
    """Return the columns of the delimited text or JSON Lines ``file``, including any header."""
    lines = file.read_text("utf-8-sig").splitlines()
    if file.suffix.lower() == ".jsonl":
        try:
            records = list(map(json.loads, filter(str.strip, lines)))
        except (ValueError, RecursionError):
            return []  # A training log may be cut off.
        return _convert_to_columns(records) if _is_list_of(records, dict) else []
    delimiter = max("\t;,|", key=lambda candidate: sum(candidate in line for line in lines[:100]))
    if file.suffix.lower() in LIST_SUFFIXES and delimiter not in "".join(lines[:100]):
        rows = [line.rsplit(maxsplit=1) for line in lines]
    else:
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error as error:
            raise UserError(f"not a CSV table ({error}).") from None
    rows = [row for row in rows if "".join(row).strip()]
    columns = [[cell.strip() for cell in cells] for cells in zip_longest(*rows, fillvalue="")]
    # The row index that pandas and R write could be mistaken for numeric image names.
    has_index = len(columns) > 1 and not columns[0][0] and "".join(columns[0]).isdigit()
    return [x for x in columns[has_index:] if not _COUNTER_HEADING.fullmatch(x[0])]


def peek_text(file: Path) -> str:
    """Return the start of ``file``, whatever its encoding."""
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return stream.read(_PEEK_LENGTH).replace("\0", "")


def _is_list_of(value: Any, item_type: type) -> bool:
    return isinstance(value, list) and bool(value) and all(type(x) is item_type for x in value)


def _convert_to_columns(records: list[dict[str, Any]]) -> list[list[str]]:
    return [
        [key, *(str(record.get(key, "")) for record in records)]
        for key, value in records[0].items()
        if isinstance(value, str | int) and not _COUNTER_HEADING.fullmatch(key)
    ]


def _select_split_column(file: Path, columns: list[list[str]]) -> SplitList | None:
    # Several flags, such as `is_val` and `is_test`, are one declaration.
    flag_columns = list(filter(_parse_flag_column, columns))
    if flag_columns and not any(map(_parse_name_column, columns)):
        rows = zip(*map(_parse_flag_column, flag_columns), strict=True)
        splits = [next((x for x in ("val", "test", "train") if x in row), None) for row in rows]
        return SplitList(file, [x for x in columns if x not in flag_columns], splits)
    for column in columns:
        if splits := _parse_name_column(column):
            others = [other for other in columns if other is not column]
            # With one row for each split, numbers are statistics and not names.
            if len(set(column)) == len(column):
                others = [x for x in others if not "".join(x[1:]).isdecimal()]
            return SplitList(file, others, splits) if others else None
    return None


def _parse_name_column(column: list[str]) -> list[str | None]:
    if len(set(column[1:]) - {""}) > _MAX_SPLIT_VALUES:
        return []
    splits = list(map(_parse_splits(set(column)).get, column))
    return splits if any(splits[1:]) and 3 * sum(map(bool, splits)) >= len(column) else []


def _parse_flag_column(column: list[str]) -> list[str | None]:
    """Parse a column such as ``is_test``, or fastai's ``is_valid``."""
    heading, cells = _FLAG_HEADING.fullmatch(column[0]), [cell.lower() for cell in column[1:]]
    split = parse_split_name(heading[1]).unqualified_split if heading else None
    flags = [cell in _TRUE_CELLS for cell in cells]
    if not (split and set(cells) <= _TRUE_CELLS | _FALSE_CELLS and len(set(flags)) == 2):
        return []
    if split == "val" and 2 * sum(flags) > len(flags):
        return []  # Here it means "usable".
    other_split = "test" if split == "train" else "train"
    return [None, *(split if flag else other_split for flag in flags)]


def _parse_splits(names: Iterable[str]) -> dict[str, str | None]:
    return {name: parsed.unqualified_split for name, parsed in parse_sibling_names(names).items()}
