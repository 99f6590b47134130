"""Histogram stretching: a linear stretch, and the ICM, UCM and RGHS baselines of both papers.

Where the public code that published comparisons use differs from the articles, the baselines follow
the code. They also truncate to integers wherever it does.
"""

import math
from typing import Annotated

import numpy as np

from uw_d2.enhance.histograms import (
    LEVELS,
    apply_lookup_table,
    compute_channel_means,
    compute_channel_range,
    find_ranked_bins,
    find_ranked_levels,
    stretch_values,
)
from uw_d2.enhance.parallel import map_row_bands
from uw_d2.enhance.parameter_ranges import ParameterRange
from uw_d2.enhance.temporal_smoothing import steady
from uw_d2.structures.types import ImageArray

TailFraction = Annotated[float, ParameterRange(0, 0.4)]
MaxGain = Annotated[float, ParameterRange(1, 255)]
LIGHTNESS_SAMPLES = np.linspace(0, 100, 12_801)
"""The values of Lab lightness at which tone curves are sampled."""


def stretch(rgb: ImageArray, tail: TailFraction = 0.001, most_gain: MaxGain = 4.0) -> ImageArray:
    """Stretch each channel linearly to the range [0, 255].

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        tail: The fraction of the pixels that is clipped at each end of a channel's histogram.
        most_gain: The maximum gain. Without it, the noise in an image of open water would fill
            the range.
    """
    tail_count = int(tail * rgb.size / 3)
    low, high = steady(find_ranked_levels(rgb, [tail_count, -1 - tail_count]))
    span = np.maximum(high - low, 255 / most_gain)
    # A narrow range is widened proportionally at both ends, so a constant image is unchanged.
    low = low * (255 - span) / np.maximum(255 - (high - low), 1e-9)
    return apply_lookup_table(rgb, (LEVELS - low) * 255 / span)


def icm(rgb: ImageArray) -> ImageArray:
    """Apply the integrated color model (Iqbal et al., 2007) to ``rgb``."""
    return _stretch_saturation_and_value(_stretch_min_max(rgb))


def ucm(rgb: ImageArray, tail: TailFraction = 0.002) -> ImageArray:
    """Apply unsupervised color correction (Iqbal et al., 2010).

    Red and green are scaled to the blue mean, whichever channel is dominant.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        tail: The fraction of the pixels that is clipped at each end of a channel's histogram.
    """
    means = steady(compute_channel_means(rgb))
    gains = np.divide(means[2], means, np.ones(3), where=means > 0)
    tail_count = _count_tail_pixels(rgb, tail)
    low, high = steady(
        np.floor((find_ranked_levels(rgb, [tail_count, -tail_count]) * gains).clip(0, 255))
    )
    target_low, target_high = np.array([low[0], 0, 0]), np.array([255, 255, high[2]])
    table = stretch_values((LEVELS * gains).clip(0, 255), low, high, target_low, target_high)
    return _stretch_saturation_and_value(apply_lookup_table(rgb, table))


def rghs(
    rgb: ImageArray,
    tail: TailFraction = 0.01,
    chroma: Annotated[float, ParameterRange(0.3, 3)] = 1.3,
) -> ImageArray:
    """Apply relative global histogram stretching (Huang et al., 2018).

    The public code swaps red and blue in its conversions to and from Lab; this does too, to match.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        tail: The fraction of the pixels that is clipped at each end of the lightness histogram.
        chroma: The gain of Lab's a and b near neutral; it falls to 1 at a magnitude of 128.
    """
    from uw_d2.enhance.kernels.lab import compute_lightness_histogram, remap_lab

    rgb, red_index, tail_count = _stretch_min_max(rgb), 2, _count_tail_pixels(rgb, tail)
    histogram = np.sum(map_row_bands(compute_lightness_histogram, [rgb], red_index), axis=0)
    low, high = steady(find_ranked_bins(histogram, [tail_count, -tail_count]))
    curve = stretch_values(LIGHTNESS_SAMPLES, low, high, 0, 100)
    result = np.empty_like(rgb)
    map_row_bands(
        remap_lab, [rgb, result], curve.astype(np.float32), np.float32(math.log(chroma)), red_index
    )
    return result


def _stretch_min_max(rgb: ImageArray) -> ImageArray:
    low, high = steady(compute_channel_range(rgb).astype(int))
    return apply_lookup_table(rgb, stretch_values(LEVELS, low, high))


def _count_tail_pixels(rgb: ImageArray, tail: float) -> int:
    return max(int(tail * (rgb.size // 3) + 1e-9), 1)


def _stretch_saturation_and_value(rgb: ImageArray) -> ImageArray:
    from uw_d2.enhance.kernels.hsv import compute_saturation_value_range, stretch_saturation_value

    ranges = np.array(map_row_bands(compute_saturation_value_range, [rgb]))
    low, high = steady([ranges[:, ::2].min(0), ranges[:, 1::2].max(0)])
    offsets = np.where(high > low, low, 0).astype(np.float32)
    gains = np.divide([1, 255], high - low, np.ones(2), where=high > low).astype(np.float32)
    result = np.empty_like(rgb)
    map_row_bands(stretch_saturation_value, [rgb, result], offsets, gains)
    return result
