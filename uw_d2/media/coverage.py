"""The time that the frames of a video cover, and the spans in which frames are missing."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

type Cause = Literal["gap", "damaged", "truncated", "missing chapter", "unreadable"]

_MESSAGE_TEMPLATES: dict[Cause, str] = {
    "gap": "has no frames {times}",
    "damaged": "is damaged {times}, so these frames are skipped",
    "truncated": "is cut off, and has no frames {times}",
    "missing chapter": "is a missing chapter, so there are no frames {times} (estimated)",
    "unreadable": "is an unreadable chapter, so there are no frames {times} (estimated)",
}
_CAUSES = tuple(_MESSAGE_TEMPLATES)
_MERGE_TOLERANCE_SECONDS = 0.002


@dataclass(frozen=True)
class MissingSpan:
    """A time span without usable frames.

    Args:
        start: Seconds on the timeline of the source.
        end: Seconds on that timeline, or ``None`` if the file does not declare it.
        cause: Why the frames are missing.
        file_name: The name of the affected file.
    """

    start: float
    end: float | None
    cause: Cause
    file_name: str

    def format_message(self) -> str:
        """Return one sentence with the file name, the cause and the times."""
        times = f"after {self.start:.2f} s"
        if self.end is not None:
            times = f"from {self.start:.2f} s to {self.end:.2f} s"
        return f"{self.file_name}: {_MESSAGE_TEMPLATES[self.cause].format(times=times)}."


@dataclass(frozen=True)
class Coverage:
    """The part of a timeline that was read. ``dataclasses.asdict`` makes it JSON-serializable.

    Args:
        start: The start of the range that was read, in seconds.
        end: Its end: that of the last intact frame, or the requested end if that is earlier.
        missing_spans: Disjoint spans in time order. The last may lie after ``end``.
    """

    start: float
    end: float
    missing_spans: tuple[MissingSpan, ...] = ()

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> Self:
        """Invert ``dataclasses.asdict``."""
        spans = tuple(MissingSpan(**span) for span in fields["missing_spans"])
        return cls(fields["start"], fields["end"], spans)

    @property
    def seconds(self) -> float:
        """The time from ``start`` to ``end`` that is in no missing span."""
        missing_seconds = sum(
            max(min(span.end, self.end) - span.start, 0)
            for span in self.missing_spans
            if span.end is not None
        )
        return self.end - self.start - missing_seconds

    def format_failures(self) -> list[str]:
        """Return one error message for each missing span."""
        return [span.format_message() for span in self.missing_spans]


def build_coverage(
    start: float, end: float, last_frame_end: float, spans: Iterable[MissingSpan]
) -> Coverage:
    """Return the coverage of the requested range from ``start`` to ``end``, in seconds.

    Args:
        last_frame_end: The end of the last frame that was read, intact or not.
        spans: They may overlap, and are clipped to the range.
    """
    merged: list[MissingSpan] = []
    for span in sorted(spans, key=lambda span: span.start):
        span_start, span_end = max(span.start, start), min(_get_end(span), end)
        if span_end <= span_start:
            continue
        if merged and span_start <= _get_end(merged[-1]) + _MERGE_TOLERANCE_SECONDS:
            previous = merged[-1]
            # A damaged last frame is the effect of a truncation, and a gap that of damage.
            if {previous.cause, span.cause} <= {"gap", "damaged", "truncated"}:
                merged.pop()
                span_start, span_end = previous.start, max(span_end, _get_end(previous))
                span = max(previous, span, key=lambda span: _CAUSES.index(span.cause))
            else:
                span_start = min(_get_end(previous), span_end)
        is_open = span.end is None or span_end == math.inf
        merged.append(replace(span, start=span_start, end=None if is_open else span_end))
    covered_end = min(last_frame_end, end)
    if merged and _get_end(merged[-1]) >= covered_end - _MERGE_TOLERANCE_SECONDS:
        covered_end = min(merged[-1].start, covered_end)
    return Coverage(start, max(covered_end, start), tuple(merged))


def _get_end(span: MissingSpan) -> float:
    return math.inf if span.end is None else span.end
