"""Histograms and lookup tables, which replace sorting and floating-point passes over an image."""

from typing import Any, cast

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from uw_d2.structures.types import ImageArray

LEVELS = np.arange(256.0)[:, None]
"""The 8-bit levels as a ``(256, 1)`` column, which broadcasts to a lookup table."""


def compute_channel_means(rgb: ImageArray) -> NDArray[np.float64]:
    """Return the ``(3,)`` channel means of ``rgb``, in 8-bit levels."""
    return np.array(cv2.sumElems(rgb)[:3]) / (rgb.size // 3)


def compute_channel_range(image: NDArray[Any]) -> NDArray[Any]:
    """Return the ``(2, C)`` minimum and maximum of each channel of an ``(H, W, C)`` ``image``."""
    # The row axis is reduced first, because NumPy vectorizes that reduction.
    return np.array([image.min(0).min(0), image.max(0).max(0)])


def compute_histogram(
    image: NDArray[Any], channel: int = 0, low: float = 0, high: float = 256, bin_count: int = 256
) -> NDArray[np.int64]:
    """Count the values of one ``channel`` of ``image`` in ``bin_count`` bins over [low, high)."""
    return cv2.calcHist([image], [channel], None, [bin_count], [low, high]).ravel().astype(np.int64)


def find_ranked_bins(histogram: NDArray[Any], ranks: ArrayLike) -> NDArray[np.intp]:
    """Return the ``histogram`` bin of each of ``ranks``: 0 is the minimum, and -1 the maximum."""
    cumulative_counts, indices = histogram.cumsum(), np.asarray(ranks)
    indices = np.where(indices < 0, cumulative_counts[-1] + indices, indices).clip(
        0, cumulative_counts[-1] - 1
    )
    return np.searchsorted(cumulative_counts, indices, side="right")


def find_ranked_levels(rgb: ImageArray, ranks: ArrayLike) -> NDArray[np.intp]:
    """Return the ``(len(ranks), 3)`` levels at ``ranks`` in each sorted channel of ``rgb``."""
    return np.transpose(
        [find_ranked_bins(compute_histogram(rgb, channel), ranks) for channel in range(3)]
    )


def stretch_values(
    values: Any, low: Any, high: Any, target_low: Any = 0, target_high: Any = 255
) -> NDArray[Any]:
    """Map ``values`` linearly from [low, high] to [target_low, target_high], rounding down.

    The arguments broadcast. Where ``high <= low``, ``values`` are returned unchanged.
    """
    span = np.where(high > low, high - low, 1)
    offsets = np.floor(
        (np.clip(values, low, high) - low) * (target_high - target_low) / span + 1e-9
    )
    return np.where(high > low, target_low + offsets, values)


def apply_lookup_table(image: ImageArray, table: NDArray[Any]) -> ImageArray:
    """Map each channel of ``image`` through a column of the ``(256, 3)`` ``table``, as uint8."""
    rounded = table.clip(0, 255).round().astype(np.uint8, order="C")
    return cast(ImageArray, cv2.LUT(image, rounded[None]))
