"""Overlapping tiles that cover an image."""

import math
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from uw_d2.structures.types import PixelBox, Size

_OVERLAP_FRACTION = 0.25
_MAX_INPUT_SIZE = 1280


class Tile(NamedTuple):
    """A region of an image, in image pixels, that takes one forward pass."""

    left: int
    top: int
    right: int
    bottom: int
    input_size: Size
    """``(height, width)`` of the network input that the region is resized to."""
    core: PixelBox
    """The region that is closer to this tile's center than to any other tile's."""

    @property
    def box(self) -> PixelBox:
        """XYXY, in image pixels."""
        return self.left, self.top, self.right, self.bottom

    @property
    def size(self) -> Size:
        """``(height, width)`` in image pixels."""
        return self.bottom - self.top, self.right - self.left

    @property
    def scale(self) -> float:
        """Input pixels per image pixel."""
        return max(self.input_size) / max(self.size)


def build_tiles(size: Size, scale: float, max_input_size: int) -> list[Tile]:
    """Cover an image with tiles of equal size, in row-major order.

    Args:
        size: ``(height, width)`` of the image.
        scale: Input pixels per image pixel.
        max_input_size: Maximum height and width of a tile, in input pixels.
    """
    max_length = min(max_input_size, _MAX_INPUT_SIZE) / scale
    rows, columns = (_compute_spans(length, max_length) for length in size)
    height, width = (max(round(spans[0][1] * scale), 1) for spans in (rows, columns))
    return [
        Tile(x[0], y[0], x[1], y[1], (height, width), (x[2], y[2], x[3], y[3]))
        for y, x in product(rows, columns)
    ]


def split_rows(box: PixelBox, max_pixels: int) -> Iterator[PixelBox]:
    """Split the XYXY ``box`` into bands of at most ``max_pixels``, or of one row."""
    left, top, right, bottom = box
    row_count = max(max_pixels // (right - left), 1)
    for start in range(top, bottom, row_count):
        yield left, start, right, min(start + row_count, bottom)


def _compute_spans(length: int, max_tile_length: float) -> list[tuple[int, int, int, int]]:
    """Return ``(start, end, core_start, core_end)`` of each tile along an axis of ``length``."""
    overlap = _OVERLAP_FRACTION * max_tile_length
    tile_count = max(math.ceil((length - overlap) / (max_tile_length - overlap)), 1)
    tile_length = round((length + (tile_count - 1) * overlap) / tile_count)
    starts = [round(n * (length - tile_length) / max(tile_count - 1, 1)) for n in range(tile_count)]
    midpoints = ((first + tile_length + second) // 2 for first, second in pairwise(starts))
    cores = pairwise([0, *midpoints, length])
    return [(start, start + tile_length, *core) for start, core in zip(starts, cores, strict=True)]
