"""Color cast removal and exposure matching.

Equation numbers refer to section 3 of the paper that defines WAC and LAC. ``red_compensation`` is
the first step of UIE.
"""

from typing import Annotated, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.enhance.histogram_stretch import MaxGain, TailFraction, stretch
from uw_d2.enhance.histograms import (
    LEVELS,
    apply_lookup_table,
    compute_channel_means,
    compute_histogram,
    find_ranked_bins,
)
from uw_d2.enhance.parameter_ranges import ParameterRange
from uw_d2.enhance.temporal_smoothing import steady
from uw_d2.structures.types import ImageArray

Weight = Annotated[float, ParameterRange(0, 10)]


def gray_world(rgb: ImageArray) -> ImageArray:
    """Scale each nonzero channel of ``rgb`` to the mean of all three channels (Eq. 2-3)."""
    means = steady(compute_channel_means(rgb))
    return apply_lookup_table(
        rgb, LEVELS * np.divide(means.mean(), means, np.ones(3), where=means > 0)
    )


def white_balance(rgb: ImageArray) -> ImageArray:
    """Shift the red and green means of ``rgb`` to its blue mean (improved white balance, Eq. 5)."""
    means = compute_channel_means(rgb)
    return apply_lookup_table(rgb, LEVELS + steady(means[2] - means, deadband=0.5))


def lab_median(rgb: ImageArray) -> ImageArray:
    """Shift the Lab a and b channels of ``rgb`` so that their medians are neutral (Eq. 11)."""
    lab = cast(ImageArray, cv2.cvtColor(rgb, cv2.COLOR_RGB2Lab))
    median_ranks = [(rgb.size // 3 - 1) // 2, rgb.size // 6]
    median_a, median_b = steady(
        [
            find_ranked_bins(compute_histogram(lab, channel), median_ranks).mean()
            for channel in (1, 2)
        ],
        deadband=0.5,
    )
    shifted = apply_lookup_table(lab, LEVELS + np.array([0, 128 - median_a, 128 - median_b]))
    return cast(ImageArray, cv2.cvtColor(shifted, cv2.COLOR_Lab2RGB))


def red_compensation(rgb: ImageArray, alpha: Weight = 1.0) -> ImageArray:
    """Compensate red, which water attenuates first, from green (Ancuti et al., 2018).

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        alpha: The strength of the compensation.
    """
    red_mean, green_mean, _ = steady(compute_channel_means(rgb))
    return compensate_channels(rgb, alpha * (green_mean - red_mean), 0)


def compensate_channels(rgb: ImageArray, red_amount: float, blue_amount: float) -> ImageArray:
    """Compute ``C + amount * (1 - C) * G`` for C = red and blue, with C and G in [0, 1].

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        red_amount: The amount for the red channel, in 8-bit levels.
        blue_amount: The amount for the blue channel, in 8-bit levels.
    """
    planes = list(cv2.split(rgb))
    for channel, amount in ((0, red_amount), (2, blue_amount)):
        if amount:
            compensation = cv2.multiply(cv2.bitwise_not(planes[channel]), planes[1], scale=1 / 255)
            planes[channel] = cv2.addWeighted(planes[channel], 1, compensation, amount / 255, 0)
    return cast(ImageArray, cv2.merge(planes))


def match_exposure(
    rgb: ImageArray, current_means: NDArray[Any], target_means: NDArray[Any]
) -> ImageArray:
    """Move the channel means close to a target, with tone curves that clip no value.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        current_means: ``(3,)`` channel means of ``rgb``, in 8-bit levels.
        target_means: ``(3,)`` channel means to approach, in 8-bit levels.
    """
    current_means, target_means = current_means.clip(1, 254), target_means.clip(1, 254)
    gain = target_means / (255 - target_means) * (255 - current_means) / current_means
    return apply_lookup_table(rgb, gain * LEVELS / (1 + (gain - 1) * LEVELS / 255))


_MAX_RED_INCREASE = 5
"""The number of levels by which ``clear`` may raise the red mean relative to the green mean."""


def clear(
    rgb: ImageArray,
    red: Weight = 1.25,
    blue: Weight = 0.5,
    tail: TailFraction = 0.001,
    most_gain: MaxGain = 4.0,
) -> ImageArray:
    """Compensate red and blue from green, stretch each channel, and limit the red mean.

    Water attenuates red, and green water also blue. Stretching them without compensation would
    amplify noise.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        red: The strength of the red compensation.
        blue: The strength of the blue compensation.
        tail: The fraction of the pixels that is clipped at each end of a channel's histogram.
        most_gain: The maximum gain of the histogram stretch.
    """
    input_means = steady(compute_channel_means(rgb))
    deficits = np.maximum(input_means[1] - input_means, 0)
    rgb = stretch(compensate_channels(rgb, red * deficits[0], blue * deficits[2]), tail, most_gain)
    stretched_means = steady(compute_channel_means(rgb))
    max_red_mean = stretched_means[1] + max(input_means[0] - input_means[1], 0) + _MAX_RED_INCREASE
    return match_exposure(
        rgb, stretched_means, np.minimum(stretched_means, [max_red_mean, 255, 255])
    )
