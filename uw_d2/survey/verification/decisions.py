"""The records of the decision log, whose field names are stored in users' files.

A decision refers to footage by content hash, time and geometry, so it applies to the detections
of any model at any sample rate. Coordinates are pixels of the frame as displayed.
"""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from uw_d2.structures.masks import Polygons

type Status = Literal["unchecked", "accepted", "rejected"]

STATUSES: tuple[Status, ...] = ("unchecked", "accepted", "rejected")


@dataclass(frozen=True)
class TrackAnchor:
    """A track as it was when a person saw it.

    Attributes:
        footage: The content hash of the video's first file, or of the image.
        path: ``[time, left, top, right, bottom]`` for each detection. An image's time is 0.
        label: The model's class.
        rate: The sample rate in frames per second. ``None`` for an image.
        run: A hash of all the deployment's detections and individual IDs.
        individual: The individual ID, which is valid only in ``run``.
    """

    footage: str
    path: Sequence[Sequence[float]]
    label: str
    rate: float | None
    run: str
    individual: int

    @property
    def key(self) -> str:
        """Equal for the anchors of one track of one run."""
        return f"{self.run}:{self.individual}"


@dataclass(frozen=True)
class TrackVerdict:
    """The status and class of one animal.

    Attributes:
        tracks: The animal's track, or several if they were merged.
        replaces: The keys of other runs' anchors that were matched to ``tracks``.
    """

    status: Status
    label: str
    tracks: Sequence[TrackAnchor]
    replaces: Sequence[str] = ()


@dataclass(frozen=True)
class Animal:
    """A detection, or an animal that a person added, in one frame.

    Attributes:
        box: XYXY. A point has no width and no height.
        score: The model's score. ``None`` if a person added the animal.
        outline: The polygons of the model's mask.
        track_label: The class that the model and the track decisions gave it, before any edit of
            this frame. ``None`` if they excluded it.
    """

    label: str
    box: Sequence[float]
    score: float | None = None
    outline: Polygons = field(default_factory=list)
    is_removed: bool = False
    track_label: str | None = None

    @property
    def is_point(self) -> bool:
        """Whether a person marked the animal with a click instead of a box."""
        return tuple(self.box[:2]) == tuple(self.box[2:])


@dataclass(frozen=True)
class FrameVerdict:
    """The complete content of one frame after an edit.

    Attributes:
        footage: As in ``TrackAnchor``.
        time: Seconds from the video's first frame, or 0 for an image.
        checked_labels: The classes whose count a person confirmed.
        is_complete: Whether a person confirmed that the frame has no other animal of any class.
        region: A hash of the ignored regions and the boundary, or empty if there were none. The
            two fields above hold only while the same part of the frame is surveyed.
    """

    footage: str
    time: float
    animals: Sequence[Animal]
    checked_labels: Sequence[str] = ()
    is_complete: bool = False
    region: str = ""


@dataclass(frozen=True)
class Decision:
    """One action of a person, and one line of the log. It has one of the last three fields."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    created: str = field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="seconds"))
    animals: Sequence[TrackVerdict] = field(default_factory=list)
    frame: FrameVerdict | None = None
    undoes: str | None = None
    """The ``id`` of the decision that this one reverts."""


def parse_decision(fields: Any) -> Decision:
    """Convert the parsed JSON ``fields``. Raises ``KeyError``, ``TypeError`` or ``ValueError``."""
    frame, undoes = fields["frame"], fields["undoes"]
    return Decision(
        _require_type(fields["id"], str),
        _require_type(fields["created"], str),
        list(map(_parse_track_verdict, fields["animals"])),
        None if frame is None else _parse_frame_verdict(frame),
        None if undoes is None else _require_type(undoes, str),
    )


def _parse_track_verdict(fields: Any) -> TrackVerdict:
    if fields["status"] not in STATUSES:
        raise ValueError(f"expected a status in {STATUSES}, got {fields['status']!r}")
    anchors = [
        TrackAnchor(
            _require_type(anchor["footage"], str),
            [_parse_numbers(point, 5) for point in anchor["path"]],
            _require_type(anchor["label"], str),
            None if anchor["rate"] is None else _parse_numbers([anchor["rate"]], 1)[0],
            _require_type(anchor["run"], str),
            _require_type(anchor["individual"], int),
        )
        for anchor in fields["tracks"]
    ]
    if not anchors or not all(anchor.path for anchor in anchors):
        raise ValueError("expected at least one track, each with a path")
    label, replaces = _require_type(fields["label"], str), _parse_strings(fields["replaces"])
    return TrackVerdict(fields["status"], label, anchors, replaces)


def _parse_frame_verdict(fields: Any) -> FrameVerdict:
    animals = [
        Animal(
            _require_type(animal["label"], str),
            _parse_numbers(animal["box"], 4),
            None if animal["score"] is None else float(animal["score"]),
            [_parse_numbers(polygon, len(polygon) // 2 * 2) for polygon in animal["outline"]],
            _require_type(animal["is_removed"], bool),
            animal["track_label"] and _require_type(animal["track_label"], str),
        )
        for animal in fields["animals"]
    ]
    return FrameVerdict(
        _require_type(fields["footage"], str),
        _parse_numbers([fields["time"]], 1)[0],
        animals,
        _parse_strings(fields["checked_labels"]),
        _require_type(fields["is_complete"], bool),
        _require_type(fields["region"], str),
    )


def _parse_numbers(values: list[float], length: int) -> list[float]:
    if len(values) != length or not math.isfinite(sum(values)):
        raise ValueError(f"expected {length} finite numbers, got {values!r:.80}")
    return values


def _parse_strings(values: Iterable[Any]) -> list[str]:
    return [_require_type(value, str) for value in _require_type(values, list)]


def _require_type[T](value: object, expected_type: type[T]) -> T:
    if not isinstance(value, expected_type):
        raise TypeError(f"expected {expected_type.__name__}, got {value!r:.80}")
    return value
