"""Detectron2's test-time resize, with identical output and without importing Detectron2."""

import numpy as np
from PIL import Image

from uw_d2.structures.types import ImageArray, Size


def compute_input_size(size: Size, min_size: int, max_size: int) -> Size:
    """Return the height and width that ``ResizeShortestEdge`` would produce.

    Args:
        size: The image's height and width.
        min_size: The target length of the shorter edge in pixels, or 0 to keep ``size``.
        max_size: The maximum length of the longer edge in pixels.
    """
    if not min_size:
        return size
    scale = min_size / min(size)
    lengths = [min_size if length == min(size) else scale * length for length in size]
    if max(lengths) > max_size:
        lengths = [length * (max_size / max(lengths)) for length in lengths]
    height, width = (max(int(length + 0.5), 1) for length in lengths)
    return height, width


def resize_image(rgb: ImageArray, size: Size) -> ImageArray:
    """Resize ``rgb`` bilinearly to ``size`` (height, width). At that size, it is not copied."""
    if rgb.shape[:2] == size:
        return rgb
    return np.array(Image.fromarray(rgb).resize(size[::-1], Image.Resampling.BILINEAR))


def resize_class_map(indices: ImageArray, size: Size) -> ImageArray:
    """Resize ``(H, W)`` class ``indices`` to ``size`` by nearest neighbor, so no class is added."""
    return np.asarray(Image.fromarray(indices).resize(size[::-1], Image.Resampling.NEAREST))
