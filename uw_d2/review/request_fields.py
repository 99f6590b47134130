"""Validated access to the fields of a request, and the errors that have their own HTTP status."""

import math
import unicodedata
from collections.abc import Mapping
from typing import Any

from uw_d2.errors import UserError
from uw_d2.structures.dataset import BACKGROUND_LABEL, IGNORE_LABEL, normalize_class_name

type Json = dict[str, Any]

_MAX_LABEL_LENGTH = 100
_MAX_COUNT = 999_999


class ConflictError(UserError):
    """The request is based on a state that another browser tab has changed since."""


class RequestFields:
    """The query parameters or the JSON object ``fields``. An invalid one raises ``UserError``."""

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields

    def get_value[T](self, name: str, expected_type: type[T]) -> T:
        """Return the field ``name``, which must be an ``expected_type``."""
        if not isinstance(value := self._fields.get(name), expected_type):
            raise UserError(f"{name}: expected {expected_type.__name__}, got {value!r:.80}.")
        return value

    def has_value(self, name: str) -> bool:
        """Return whether the field ``name`` is present and not null."""
        return self._fields.get(name) is not None

    def get_choice(self, name: str, choices: tuple[str, ...]) -> str:
        """Return the field ``name``, which must be one of ``choices``."""
        if (value := self.get_value(name, str)) not in choices:
            raise UserError(f"{name}: expected one of {', '.join(choices)}, got {value!r:.80}.")
        return value

    def get_number(self, name: str) -> float:
        """Return the field ``name`` as a finite number."""
        return _parse_number(name, self._fields.get(name))

    def get_integer(self, name: str, allowed: range | Mapping[int, Any]) -> int:
        """Return the field ``name``, which must be in ``allowed``."""
        if not (number := self.get_number(name)).is_integer() or int(number) not in allowed:
            raise UserError(f"{name}: {number:g} is out of range.")
        return int(number)

    def get_box(self, name: str) -> list[float]:
        """Return the field ``name`` as an XYXY box, which may be a point."""
        box = [_parse_number(name, value) for value in self.get_value(name, list)]
        if len(box) != 4 or box[0] > box[2] or box[1] > box[3]:
            raise UserError(f"{name}: expected left, top, right and bottom, got {box!r:.80}.")
        return box

    def get_label(self, name: str) -> str:
        """Return the field ``name`` as a normalized class name."""
        text = self.get_value(name, str)
        label = normalize_class_name(text) if len(text) <= _MAX_LABEL_LENGTH else ""
        has_surrogate = any(unicodedata.category(character) == "Cs" for character in label)
        if label in ("", BACKGROUND_LABEL, IGNORE_LABEL) or has_surrogate:
            raise UserError(
                f"{name}: expected a class name of 1 to {_MAX_LABEL_LENGTH} characters, other than "
                f"{BACKGROUND_LABEL} and {IGNORE_LABEL}, got {text!a:.80}."
            )
        return label

    def get_rows(self, name: str, *columns: str) -> list["RequestFields"]:
        """Return the field ``name``, a list of lists, with ``columns`` as each row's names."""
        rows = self.get_value(name, list)
        if not all(isinstance(row, list) and len(row) == len(columns) for row in rows):
            raise UserError(f"{name}: expected rows of {', '.join(columns)}.")
        return [RequestFields(dict(zip(columns, row, strict=True))) for row in rows]

    def get_counts(self, name: str) -> dict[str, int]:
        """Return the field ``name``, a list of ``[class, count]``, by class."""
        return {
            row.get_label("class"): row.get_integer("count", range(_MAX_COUNT + 1))
            for row in self.get_rows(name, "class", "count")
        }


def _parse_number(name: str, value: Any) -> float:
    try:
        if math.isfinite(number := float(value)):
            return number
    except (TypeError, ValueError, OverflowError):
        pass
    raise UserError(f"{name}: expected a finite number, got {value!r:.80}.")
