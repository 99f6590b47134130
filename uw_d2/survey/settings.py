"""The parameters of a survey."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from uw_d2.errors import UserError
from uw_d2.structures.masks import Mask, build_rectangle_polygon
from uw_d2.structures.types import Size

_MAX_REVIEW_FRAMES = 1000
_CAMERA_TYPES = ("fixed", "moving")


@dataclass(frozen=True)
class Settings:
    """The parameters of a survey, which mirror the options of ``uw-d2 survey``.

    Changing any of them except ``pixel_size``, ``overlay`` and ``camera`` runs the models again.

    Attributes:
        rate: Frames to sample per second of video, at most the video's frame rate. Tracking needs
            consecutive samples to overlap by about half.
        start: Start of the surveyed interval, in seconds from each video's first frame.
        end: End of that interval in seconds, exclusive. By default, the end of each video.
        ignore: Regions to exclude, each as ``(left, top, right, bottom)``: normalized to the frame
            if no coordinate is above 1, and otherwise in pixels. A detection is excluded if its
            box center is in a region. Lists are converted to tuples.
        threshold: Minimum detection score for all classes. ``None`` uses the model's thresholds.
        scale: Resize factor for tiled inference, as in ``load_model``; 0 disables tiling. ``None``
            chooses it for each image set from the files' headers, and disables tiling for video.
        review: Maximum number of uncertain frames per source to write as LabelMe files for
            correction, from 0 to 1000.
        pixel_size: Millimeters per frame pixel. With ``None``, sizes are reported only in pixels.
        overlay: Whether to write ``overlay.mp4``, the sampled frames with their predictions.
        camera: ``"fixed"`` or ``"moving"``, for every video. ``None`` judges it from the footage.
        boundary: The region outside which nothing counts, as ``(left, top, right, bottom)`` or as
            a polygon ``(x1, y1, x2, y2, x3, y3, ...)``, in the units of ``ignore``. A detection
            counts if its box center is inside. By default, the full frame.

    Raises:
        UserError: If a value is out of range.
    """

    rate: float = 5.0
    start: float = 0.0
    end: float = math.inf
    ignore: Sequence[Sequence[float]] = ()
    threshold: float | None = None
    scale: float | None = None
    review: int = 5
    pixel_size: float | None = None
    overlay: bool = False
    camera: str | None = None
    boundary: Sequence[float] = ()

    def __post_init__(self) -> None:
        if not self.rate > 0:
            raise UserError(f"--rate must be above 0, got {self.rate}.")
        if not 0 <= self.start < self.end:
            raise UserError(
                "--start must be 0 or more, and before --end, "
                f"got --start {self.start} and --end {self.end}."
            )
        if self.pixel_size is not None and not 0 < self.pixel_size < math.inf:
            raise UserError(f"--pixel-size must be above 0 and finite, got {self.pixel_size}.")
        if not 0 <= self.review <= _MAX_REVIEW_FRAMES:
            raise UserError(f"--review must be from 0 to {_MAX_REVIEW_FRAMES}, got {self.review}.")
        if self.camera not in (None, *_CAMERA_TYPES):
            raise UserError(f"--camera must be fixed or moving, got {self.camera!r}.")
        if len(self.boundary):
            object.__setattr__(self, "boundary", normalize_boundary(self.boundary))
        object.__setattr__(self, "boundary", tuple(self.boundary))
        object.__setattr__(self, "ignore", tuple(map(_normalize_region, self.ignore)))

    def compute_valid_mask(self, frame_size: Size, mask_size: Size) -> NDArray[np.bool_]:
        """Return a mask that is true inside ``boundary`` and outside the regions in ``ignore``.

        Args:
            frame_size: Height and width of the frame to which pixel coordinates refer.
            mask_size: Height and width of the mask, which spans the full frame.

        Raises:
            UserError: If a region is outside the frame, or no pixel is valid.
        """
        valid_mask = np.ones(mask_size, bool)
        if self.boundary:
            units = 1 if max(self.boundary) <= 1 else np.array(frame_size[::-1])
            vertices = np.reshape(self.boundary, (-1, 2)) / units * mask_size[::-1]
            valid_mask = _rasterize_polygon(vertices, mask_size)
            if not valid_mask.any():
                raise UserError(
                    f"the --boundary {self.boundary} encloses no pixel of the "
                    f"{frame_size[1]}x{frame_size[0]} frame."
                )
        for region in self.ignore:
            normalized = np.reshape(region, (2, 2)) / (1 if max(region) <= 1 else frame_size[::-1])
            if normalized[0].max() >= 1:
                raise UserError(
                    f"the --ignore region {region} lies outside the "
                    f"{frame_size[1]}x{frame_size[0]} frame."
                )
            corners = (normalized.clip(0, 1) * mask_size[::-1]).round().astype(int)
            (left, top), (right, bottom) = corners
            valid_mask[top:bottom, left:right] = False
        if not valid_mask.any():
            raise UserError(f"--ignore covers the whole frame, with the regions {self.ignore}.")
        return valid_mask


@dataclass(frozen=True)
class ModelFile:
    """A hashable, picklable reference to a model, which each worker loads for itself."""

    source: Path
    """A shipped model's name, or a path that every machine can open."""
    file_hash: str
    classes: tuple[str, ...]
    is_semantic: bool
    thresholds: tuple[float, ...] = ()
    """The minimum score of each class of an instance model."""


def parse_seconds(text: str) -> float:
    """Convert ``text``, which is seconds or ``[H:]MM:SS``, to seconds."""
    if not re.fullmatch(r"(\d+:){0,2}\d*\.?\d+", text):
        raise UserError(f"{text!r} is not a time. Expected seconds, MM:SS or H:MM:SS.")
    return float(sum(float(part) * 60**n for n, part in enumerate(text.split(":")[::-1])))


def normalize_boundary(boundary: Sequence[float]) -> tuple[float, ...]:
    """Validate ``boundary``, a rectangle or a polygon, and return its vertices as XY pairs."""
    try:
        vertices = np.array(boundary, float).reshape(-1, 2)
        if len(vertices) == 2:
            corners = build_rectangle_polygon(*_normalize_region(vertices.ravel().tolist()))
            vertices = np.array(corners).reshape(4, 2)
        is_valid = ((vertices >= 0) & (vertices < 2**20)).all() and _is_simple_polygon(vertices)
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UserError(
            "--boundary takes LEFT,TOP,RIGHT,BOTTOM, or X,Y for each of three or more corners in "
            f"order around the region, got {boundary!r}"
        )
    return tuple(vertices.ravel().tolist())


def _is_simple_polygon(vertices: NDArray[np.float64]) -> bool:
    """Return whether the ``(N, 2)`` ``vertices`` enclose an area, and no two edges cross."""
    starts = vertices @ (1, 1j)
    edges = np.roll(starts, -1) - starts
    sides = (edges.conj()[:, None] * (starts - starts[:, None])).imag.round(9)
    is_straddling = sides * np.roll(sides, -1, axis=1) < 0
    return bool(sides.any() and not (is_straddling & is_straddling.T).any())


def _rasterize_polygon(vertices: NDArray[np.float64], size: Size) -> NDArray[np.bool_]:
    """Return the mask of ``size`` of the pixels whose center is inside ``(N, 2)`` ``vertices``."""
    return Mask.from_segmentation([vertices.ravel().tolist()], size).to_array(size)


def _normalize_region(region: Sequence[float]) -> tuple[float, ...]:
    """Validate ``region``, and convert it to a tuple of floats."""
    try:
        left, top, right, bottom = region
        is_valid = 0 <= left < right < math.inf and 0 <= top < bottom < math.inf
    except (TypeError, ValueError):
        is_valid = False
    if not is_valid:
        raise UserError(
            "--ignore takes LEFT,TOP,RIGHT,BOTTOM for each region, such as 0,0,1,0.1 for the top "
            f"tenth, got {region!r}."
        )
    return tuple(map(float, region))
