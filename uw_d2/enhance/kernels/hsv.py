"""Pointwise operations on HSV saturation and value. Images are flattened: R, G, B, R, ..."""

import numpy as np
from numba import uint64

from uw_d2.enhance.kernels import FloatArray, compile_kernel, convert_to_uint8, f32, inline_kernel
from uw_d2.structures.types import ImageArray

_FIXED_POINT_SCALE = 2**20


@inline_kernel
def _read_pixel(rgb: ImageArray, index: int) -> tuple[np.float32, np.float32, np.float32]:
    return (
        f32(rgb[uint64(3 * index)]),
        f32(rgb[uint64(3 * index + 1)]),
        f32(rgb[uint64(3 * index + 2)]),
    )


@compile_kernel
def compute_saturation_value_range(rgb: ImageArray) -> tuple[float, float, float, float]:
    """Return the minimum and maximum of S in [0, 1], then of V in [0, 255], over ``rgb``."""
    # Fixed point, because a running minimum of floats is not vectorized.
    min_saturation = np.int32(_FIXED_POINT_SCALE)
    max_saturation = np.int32(0)
    min_value = np.int32(255)
    max_value = np.int32(0)
    for index in range(len(rgb) // 3):
        red, green, blue = _read_pixel(rgb, index)
        value = max(red, green, blue)
        saturation = np.int32(
            (value - min(red, green, blue)) * f32(_FIXED_POINT_SCALE) / max(value, f32(1))
        )
        min_saturation = min(min_saturation, saturation)
        max_saturation = max(max_saturation, saturation)
        min_value, max_value = min(min_value, np.int32(value)), max(max_value, np.int32(value))
    return (
        min_saturation / _FIXED_POINT_SCALE,
        max_saturation / _FIXED_POINT_SCALE,
        float(min_value),
        float(max_value),
    )


@compile_kernel
def stretch_saturation_value(
    rgb: ImageArray, result: ImageArray, offsets: FloatArray, gains: FloatArray
) -> None:
    """Write ``rgb`` to ``result`` with S and V mapped to ``(x - offsets) * gains``; H is kept."""
    saturation_offset = offsets[0]
    value_offset = offsets[1]
    saturation_gain = gains[0]
    value_gain = gains[1]
    for index in range(len(rgb) // 3):
        red, green, blue = _read_pixel(rgb, index)
        value = max(red, green, blue)
        chroma = value - min(red, green, blue)
        new_saturation = min(
            max((chroma / max(value, f32(1)) - saturation_offset) * saturation_gain, f32(0)), f32(1)
        )
        new_value = min(max((value - value_offset) * value_gain, f32(0)), f32(255))
        slope = new_value * new_saturation / max(chroma, f32(1))
        # Without the bias, truncation would cost a level where rounding error is negative.
        max_channel = new_value + f32(1e-3)
        result[uint64(3 * index)] = convert_to_uint8(max_channel - slope * (value - red))
        result[uint64(3 * index + 1)] = convert_to_uint8(max_channel - slope * (value - green))
        result[uint64(3 * index + 2)] = convert_to_uint8(max_channel - slope * (value - blue))


@compile_kernel
def extract_value(rgb: ImageArray, values: FloatArray, squares: FloatArray) -> None:
    """Write the V of ``rgb``, in [0, 1], to ``values``, and its square to ``squares``."""
    for index in range(len(values)):
        red, green, blue = _read_pixel(rgb, index)
        value = max(red, green, blue) * f32(1 / 255)
        values[index], squares[index] = value, value * value


@compile_kernel
def divide_by_illumination(values: FloatArray, slopes: FloatArray, offsets: FloatArray) -> None:
    """Divide ``values`` in place by ``slopes * values + offsets``, adding 1 / 255 to both."""
    for index in range(len(values)):
        value, epsilon = values[index], f32(1 / 255)
        values[index] = (value + epsilon) / (slopes[index] * value + offsets[index] + epsilon)


@compile_kernel
def replace_value(
    rgb: ImageArray, values: FloatArray, result: ImageArray, offset: np.float32, gain: np.float32
) -> None:
    """Write ``rgb`` to ``result`` with V set to ``(values - offset) * gain``, clipped to [0, 1]."""
    for index in range(len(values)):
        red, green, blue = _read_pixel(rgb, index)
        target_value = min(max((values[index] - offset) * gain, f32(0)), f32(1))
        factor = target_value * f32(255) / max(red, green, blue, f32(1))
        result[uint64(3 * index)] = convert_to_uint8(red * factor + f32(0.5))
        result[uint64(3 * index + 1)] = convert_to_uint8(green * factor + f32(0.5))
        result[uint64(3 * index + 2)] = convert_to_uint8(blue * factor + f32(0.5))
