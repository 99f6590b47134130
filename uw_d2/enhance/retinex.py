"""Retinex: each pixel is divided by its surround, an estimate of the illumination.

Surrounds are smooth, so they are computed on a downscaled image.
"""

import math
from typing import Annotated, Any, cast

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.enhance.histogram_stretch import TailFraction
from uw_d2.enhance.histograms import (
    LEVELS,
    apply_lookup_table,
    compute_channel_range,
    compute_histogram,
    find_ranked_bins,
    find_ranked_levels,
)
from uw_d2.enhance.parallel import map_row_bands
from uw_d2.enhance.parameter_ranges import ParameterRange
from uw_d2.enhance.temporal_smoothing import steady
from uw_d2.structures.types import ImageArray

type Plane = NDArray[Any]

_SIGMAS = (15, 80, 250)
_MIN_LOG_SPAN = 1e-3
"""A narrower range of logarithms is rounding error, which stretching would make visible."""
_LOG_RANGE, _LOG_BIN_COUNT = 6.0, 2**14
_PERCENTILE_SAMPLE_SIZE = 100_000
"""The number of pixels that suffices to estimate a percentile."""


def msrcr(
    rgb: ImageArray,
    scale: Annotated[float, ParameterRange(0.05, 20)] = 1.0,
    tail: TailFraction = 0.01,
) -> ImageArray:
    """Apply multi-scale Retinex with color restoration (Jobson et al., 1997).

    Like the public code, this clips the histogram's tails without stretching it again, so the
    result is gray and low in contrast.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        scale: Multiplies the surrounds' standard deviations of 15, 80 and 250 pixels.
        tail: The fraction of the pixels that is clipped at each end of a channel's histogram.
    """
    log_image = rgb.astype(np.float32)
    log_image += 1
    restored = _compute_log_surround(log_image, [scale * sigma for sigma in _SIGMAS])
    log_channel_sums = cv2.log(cv2.transform(log_image, np.full((1, 3), 1 / 125)))
    cv2.log(log_image, log_image)
    cv2.subtract(log_image, restored, restored)
    cv2.subtract(log_image, cv2.cvtColor(log_channel_sums, cv2.COLOR_GRAY2RGB), log_image)
    cv2.multiply(restored, log_image, restored)

    low, high = steady(compute_channel_range(restored))
    gains = 255 / np.maximum(high - low, _MIN_LOG_SPAN)
    # Subtract one half, so that the rounding conversion truncates.
    cv2.transform(restored, np.column_stack((np.diag(gains), -low * gains - 0.4999)), restored)
    result = cast(ImageArray, cv2.add(restored, 0.0, dtype=cv2.CV_8U))
    is_constant = high - low < _MIN_LOG_SPAN
    result[..., is_constant] = rgb[..., is_constant]
    ranks = [max(math.ceil(quantile * (rgb.size // 3)) - 1, 0) for quantile in (tail, 1 - tail)]
    return apply_lookup_table(result, LEVELS.clip(*steady(find_ranked_levels(result, ranks))))


def guided_retinex(
    rgb: ImageArray, epsilon: Annotated[float, ParameterRange(1e-4, 10)] = 0.1
) -> ImageArray:
    """Apply single-scale Retinex to the HSV value channel, as UIE does.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        epsilon: The regularization of the guided filter that estimates the illumination.
    """
    from uw_d2.enhance.kernels.hsv import divide_by_illumination, extract_value, replace_value

    value, squares = np.empty((2, *rgb.shape[:2]), np.float32)
    map_row_bands(extract_value, [rgb, value, squares])
    slopes, offsets = _compute_guided_filter_coefficients(
        value, squares, round(min(value.shape) / 8), epsilon
    )
    # Both planes are reused in place, since allocating one costs as much as a pass over it.
    cv2.resize(slopes, value.shape[::-1], squares)
    map_row_bands(divide_by_illumination, [value, squares, _resize_bilinear(offsets, value.shape)])
    log_reflectance = cv2.log(value, value)
    sample = np.ascontiguousarray(
        log_reflectance[:: max(log_reflectance.size // _PERCENTILE_SAMPLE_SIZE, 1)]
    )
    histogram = compute_histogram(sample, 0, -_LOG_RANGE, _LOG_RANGE, _LOG_BIN_COUNT)
    bins = find_ranked_bins(
        histogram, [round(quantile * (sample.size - 1)) for quantile in (0.01, 0.99)]
    )
    low, high = steady(((bins + 0.5) / _LOG_BIN_COUNT * 2 - 1) * _LOG_RANGE)
    if high - low < _MIN_LOG_SPAN:
        return rgb.copy()
    result = np.empty_like(rgb)
    map_row_bands(
        replace_value, [rgb, log_reflectance, result], np.float32(low), np.float32(1 / (high - low))
    )
    return result


def _compute_log_surround(image: Plane, sigmas: list[float]) -> Plane:
    """Return the mean logarithm of the Gaussian blurs of ``image``, for ascending ``sigmas``."""
    size, downscaled, log_surrounds = np.array(image.shape[:2]), image, []
    for sigma in sigmas:
        downscaled = _downscale_image(downscaled, size, int(sigma / 3.75))
        scale_factors = size / downscaled.shape[:2]
        # Subtract the variance of the blur that downscaling and upsampling add.
        sigma_y, sigma_x = np.sqrt(sigma**2 - (scale_factors**2 - 1) / 4) / scale_factors
        border = cv2.BORDER_REFLECT_101 if scale_factors.max() == 1 else cv2.BORDER_REFLECT
        log_surrounds.append(
            cv2.log(
                cv2.GaussianBlur(downscaled, (0, 0), sigma_x, sigmaY=sigma_y, borderType=border)
            )
        )
    # The wide surrounds are close to the image's mean color, and would flicker as it does.
    wide_surrounds = (
        _resize_bilinear(steady(log_surround).astype(np.float32), log_surrounds[0].shape[:2])
        for log_surround in log_surrounds[1:]
    )
    total = log_surrounds[0] + sum(wide_surrounds)
    return _resize_bilinear(np.asarray(total / len(log_surrounds)), image.shape[:2])


def _compute_guided_filter_coefficients(
    value: Plane, squares: Plane, radius: int, epsilon: float
) -> tuple[Plane, Plane]:
    """Return the fast guided filter's downscaled slopes and offsets, with ``value`` as guide."""
    size = np.array(value.shape)
    downscaled, squares = (
        _downscale_image(plane, size, min(radius // 15, 8)) for plane in (value, squares)
    )
    box_height, box_width = (
        (2 * np.round(radius * np.array(downscaled.shape) / size) + 1).astype(int).tolist()
    )

    def apply_box_filter(plane: Plane) -> Plane:
        return cv2.blur(plane, (box_width, box_height))

    means = apply_box_filter(downscaled)
    variances = np.maximum(apply_box_filter(squares) - means * means, 0)
    slopes = variances / (variances + np.float32(epsilon))
    return apply_box_filter(slopes), apply_box_filter((1 - slopes) * means)


def _downscale_image(image: Plane, size: NDArray[Any], factor: int) -> Plane:
    """Resize to ``size / factor``, but not below 32, where reflected borders are too coarse."""
    height, width = np.maximum(size // max(factor, 1), np.minimum(size, 32)).tolist()
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)


def _resize_bilinear(image: Plane, size: tuple[int, ...]) -> Plane:
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_LINEAR)
