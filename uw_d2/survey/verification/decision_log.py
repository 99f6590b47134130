"""The append-only JSON Lines file that holds every decision of a survey."""

import json
import os
from codecs import BOM_UTF8
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.survey.verification.decisions import Decision, parse_decision

VERIFIED_DIRECTORY = "verified"
LOG_FILE = "decisions.jsonl"
_FORMAT_VERSION = 1
_LINE_START = b'{"format":'


class DecisionLog:
    """Reads the log of ``survey_directory``, which need not exist. Only one process may append.

    Raises:
        UserError: A line is invalid. An unterminated last line is the result of an interrupted
            write, which was never acknowledged, and is ignored instead.
    """

    def __init__(self, survey_directory: Path) -> None:
        self.path = survey_directory / VERIFIED_DIRECTORY / LOG_FILE
        self._decisions: dict[str, Decision] = {}
        self._incomplete_line_offset: int | None = None
        if self.path.exists():
            self._read_lines()

    @property
    def decisions(self) -> list[Decision]:
        """The decisions that were not undone, from oldest to newest."""
        return list(self._decisions.values())

    def append(self, decision: Decision) -> None:
        """Write ``decision``, and return once it is on the disk."""
        fields = {"format": _FORMAT_VERSION} | vars(decision)
        line = json.dumps(fields, default=vars, separators=(",", ":"), allow_nan=False) + "\n"
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a+b") as file:
            if self._incomplete_line_offset is not None:
                file.truncate(self._incomplete_line_offset)
            # If this write fails, the next one removes its remains.
            self._incomplete_line_offset = size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 1, 0))
            separator = b"" if file.read(1) in (b"", b"\n") else b"\n"
            file.write(separator + line.encode())
            file.flush()
            os.fsync(file.fileno())
        self._incomplete_line_offset = None
        self._apply_decision(decision)

    def _read_lines(self) -> None:
        file_content = self.path.read_bytes()
        for line_number, line in enumerate(file_content.splitlines(keepends=True), 1):
            content = line.removeprefix(BOM_UTF8).strip(b" \t\r\n\0")
            try:
                if content:
                    self._apply_decision(_parse_line(content))
            except (KeyError, TypeError, ValueError, RecursionError) as error:
                if isinstance(error, json.JSONDecodeError) and _is_interrupted_write(line):
                    self._incomplete_line_offset = len(file_content) - len(line)
                    return
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise UserError(
                    f"{self.path}, line {line_number}: not a valid decision ({cause}). Restore "
                    "the file from a backup, or delete that line."
                ) from None

    def _apply_decision(self, decision: Decision) -> None:
        if decision.undoes:
            self._decisions.pop(decision.undoes, None)
        else:
            self._decisions[decision.id] = decision


def _parse_line(content: bytes) -> Decision:
    fields = json.loads(content.decode())
    if fields["format"] != _FORMAT_VERSION:
        raise ValueError(f"this uw_d2 reads format {_FORMAT_VERSION}, got {fields['format']!r}")
    return parse_decision(fields)


def _is_interrupted_write(line: bytes) -> bool:
    """Return whether ``line`` is unterminated, and is the start of no more than one record."""
    is_record = _LINE_START.startswith(line.rstrip(b"\0")[: len(_LINE_START)])
    return is_record and line.count(_LINE_START) <= 1 and not line.endswith((b"\r", b"\n"))
