"""Positioning captions near their boxes, so that no two of them overlap."""

from collections.abc import Iterator, Sequence

import numpy as np

from uw_d2.structures.types import Box, PixelBox, Size

_MAX_ROW_OFFSET = 8
"""In caption heights. A caption that is farther from its box is hard to attribute to it."""


def lay_out_captions(
    boxes: Sequence[Box], caption_sizes: Sequence[Size], image_size: Size
) -> list[PixelBox | None]:
    """Return the XYXY box of each caption, or ``None`` if no position near its box is free.

    Args:
        boxes: The XYXY box that each caption describes. Earlier ones have priority.
        caption_sizes: The height and width of each caption, in pixels.
        image_size: The height and width of the image.
    """
    is_occupied = np.zeros(image_size, bool)

    def reserve_position(box: Box, size: Size) -> PixelBox | None:
        height, width = size
        for x, y in _iterate_positions(box, size):
            left = max(min(round(x), image_size[1] - width), 0)
            top = max(min(round(y), image_size[0] - height), 0)
            region = is_occupied[top : top + height, left : left + width]
            if not region.any():
                region[:] = True
                return left, top, left + region.shape[1], top + region.shape[0]
        return None

    return [reserve_position(*pair) for pair in zip(boxes, caption_sizes, strict=True)]


def _iterate_positions(box: Box, size: Size) -> Iterator[tuple[float, float]]:
    """Yield top left corners for a caption of ``size``, in order of distance from ``box``."""
    (left, top, right, bottom), (height, width) = box, size
    # In a cluster, a caption beside its box may lie on a neighbor. A short one fits in the center.
    is_point = (left, top) == (right, bottom)
    if is_point or (2 * width <= right - left and 2 * height <= bottom - top):
        yield (left + right - width) / 2, (top + bottom - height) / 2
    for offset in range(0, _MAX_ROW_OFFSET * height, height):
        rows = top - height - offset, bottom + offset
        yield from ((x, y) for y in rows for x in (left, right - width))
        yield from ((x, y) for y in (top - offset, top + offset) for x in (right, left - width))
