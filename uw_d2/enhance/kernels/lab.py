"""CIE Lab conversion in floating point, without ``pow``. Images are flattened: R, G, B, R, ...

Pixels are processed in chunks, so that table lookups, which are not vectorized, are in separate
loops from the arithmetic, which is. ``red_index`` is 0 to read RGB, and 2 to read BGR.
"""

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from uw_d2.enhance.kernels import FloatArray, compile_kernel, f32, inline_kernel
from uw_d2.structures.types import ImageArray

type Triple = tuple[np.float32, np.float32, np.float32]

_CHUNK_SIZE = 1024
_SRGB_LEVELS = np.arange(256) / 255
_SRGB_TO_LINEAR = np.where(
    _SRGB_LEVELS <= 0.04045, _SRGB_LEVELS / 12.92, ((_SRGB_LEVELS + 0.055) / 1.055) ** 2.4
).astype(f32)
_LINEAR_STEP_COUNT = 2**14
_LINEAR_LEVELS = np.arange(_LINEAR_STEP_COUNT + 1) / _LINEAR_STEP_COUNT
_GAMMA_ENCODED = np.where(
    _LINEAR_LEVELS > 0.0031308, 1.055 * _LINEAR_LEVELS ** (1 / 2.4) - 0.055, 12.92 * _LINEAR_LEVELS
)
_LINEAR_TO_SRGB = (255 * _GAMMA_ENCODED).round().astype(np.uint8)
_PRIMARIES = [
    (0.412453, 0.357580, 0.180423),
    (0.212671, 0.715160, 0.072169),
    (0.019334, 0.119193, 0.950227),
]
_RGB_TO_XYZ = (np.array(_PRIMARIES) / [[0.95047], [1], [1.08883]]).astype(f32)
_XYZ_TO_RGB = np.linalg.inv(_RGB_TO_XYZ)


@inline_kernel
def _apply_matrix(matrix: FloatArray, a: np.float32, b: np.float32, c: np.float32) -> Triple:
    return (
        matrix[0, 0] * a + matrix[0, 1] * b + matrix[0, 2] * c,
        matrix[1, 0] * a + matrix[1, 1] * b + matrix[1, 2] * c,
        matrix[2, 0] * a + matrix[2, 1] * b + matrix[2, 2] * c,
    )


@inline_kernel
def _apply_lab_nonlinearity(t: np.float32) -> np.float32:
    # An initial estimate from two square roots, refined by one iteration of Halley's method.
    square_root = np.sqrt(t)
    cube_root = f32(0.74) * np.sqrt(square_root) + f32(0.305) * square_root - f32(0.048)
    cube = cube_root * cube_root * cube_root
    cube_root *= (cube + t + t) / (cube + cube + t)
    return cube_root if t > f32(0.008856) else f32(7.787) * t + f32(16 / 116)


@inline_kernel
def _invert_lab_nonlinearity(f: np.float32) -> np.float32:
    return f * f * f if f > f32(0.2068966) else (f - f32(16 / 116)) * f32(1 / 7.787)


@compile_kernel
def _convert_to_lab(
    rgb: ImageArray, red_index: int, lightness: FloatArray, a: FloatArray, b: FloatArray
) -> None:
    pixel_count = len(rgb) // 3
    # The output planes hold linear R, G and B until the second loop.
    for index in range(pixel_count):
        lightness[index] = _SRGB_TO_LINEAR[rgb[uint64(3 * index + red_index)]]
        a[index] = _SRGB_TO_LINEAR[rgb[uint64(3 * index + 1)]]
        b[index] = _SRGB_TO_LINEAR[rgb[uint64(3 * index + 2 - red_index)]]
    for index in range(pixel_count):
        x, y, z = _apply_matrix(_RGB_TO_XYZ, lightness[index], a[index], b[index])
        fy = _apply_lab_nonlinearity(y)
        lightness[index] = f32(116) * fy - f32(16)
        a[index] = f32(500) * (_apply_lab_nonlinearity(x) - fy)
        b[index] = f32(200) * (fy - _apply_lab_nonlinearity(z))


@compile_kernel
def compute_lightness_and_chroma(
    rgb: ImageArray, lightness: FloatArray, chroma: FloatArray
) -> None:
    """Write the Lab L and ``hypot(a, b)`` of ``rgb`` to ``lightness`` and ``chroma``."""
    b = np.empty(_CHUNK_SIZE, f32)
    for start in range(0, len(lightness), _CHUNK_SIZE):
        a = chroma[start : start + _CHUNK_SIZE]
        _convert_to_lab(rgb[3 * start : 3 * (start + _CHUNK_SIZE)], 0, lightness[start:], a, b)
        for index in range(len(a)):
            a[index] = np.sqrt(a[index] * a[index] + b[index] * b[index])


@compile_kernel
def compute_lightness_histogram(rgb: ImageArray, red_index: int) -> NDArray[np.int64]:
    """Return the ``(101,)`` number of pixels of ``rgb`` at each integer L, from 0 to 100."""
    histogram, planes = np.zeros(101, np.int64), np.empty((3, _CHUNK_SIZE), f32)
    for start in range(0, len(rgb), 3 * _CHUNK_SIZE):
        chunk, lightness = rgb[start : start + 3 * _CHUNK_SIZE], planes[0]
        _convert_to_lab(chunk, red_index, lightness, planes[1], planes[2])
        for index in range(len(chunk) // 3):
            histogram[uint64(np.int32(lightness[index] + f32(1e-4)))] += 1
    return histogram


@inline_kernel
def _boost_chroma(value: np.float32, log_base: np.float32) -> np.float32:
    """Approximate ``value * base ** (1 - |value| / 128)`` by a series, for bases up to 3."""
    x = log_base * (f32(1) - abs(value) * f32(1 / 128))
    high_order_terms = f32(1 / 6) + x * (f32(1 / 24) + x * (f32(1 / 120) + x * f32(1 / 720)))
    return value * (f32(1) + x * (f32(1) + x * (f32(1 / 2) + x * high_order_terms)))


@inline_kernel
def _quantize_linear(intensity: np.float32) -> np.int32:
    return np.int32(min(max(intensity, f32(0)), f32(1)) * f32(_LINEAR_STEP_COUNT) + f32(0.5))


@compile_kernel
def remap_lab(
    rgb: ImageArray, result: ImageArray, curve: FloatArray, log_base: np.float32, red_index: int
) -> None:
    """Apply a tone curve to L, and boost a and b.

    Args:
        rgb: The flattened input image.
        result: The flattened output image.
        curve: The output L at uniformly spaced input values from 0 to 100.
        log_base: The logarithm of the gain of a and b near neutral; 0 leaves them unchanged.
        red_index: The channel that is treated as red: 0 or 2.
    """
    planes, table_indices = np.empty((3, _CHUNK_SIZE), f32), np.empty((3, _CHUNK_SIZE), np.int32)
    lightness, a, b = planes[0], planes[1], planes[2]
    red_indices, green_indices, blue_indices = table_indices[0], table_indices[1], table_indices[2]
    scale = f32((len(curve) - 1) / 100)
    for start in range(0, len(rgb), 3 * _CHUNK_SIZE):
        chunk, output = rgb[start : start + 3 * _CHUNK_SIZE], result[start:]
        pixel_count = len(chunk) // 3
        _convert_to_lab(chunk, red_index, lightness, a, b)
        for index in range(pixel_count):
            lightness[index] = curve[uint64(np.int32(lightness[index] * scale + f32(0.5)))]
        for index in range(pixel_count):
            fy = (lightness[index] + f32(16)) * f32(1 / 116)
            fx = fy + _boost_chroma(a[index], log_base) * f32(1 / 500)
            fz = max(fy - _boost_chroma(b[index], log_base) * f32(1 / 200), f32(0))
            red, green, blue = _apply_matrix(
                _XYZ_TO_RGB,
                _invert_lab_nonlinearity(fx),
                _invert_lab_nonlinearity(fy),
                _invert_lab_nonlinearity(fz),
            )
            red_indices[index] = _quantize_linear(red)
            green_indices[index] = _quantize_linear(green)
            blue_indices[index] = _quantize_linear(blue)
        for index in range(pixel_count):
            output[uint64(3 * index + red_index)] = _LINEAR_TO_SRGB[uint64(red_indices[index])]
            output[uint64(3 * index + 1)] = _LINEAR_TO_SRGB[uint64(green_indices[index])]
            output[uint64(3 * index + 2 - red_index)] = _LINEAR_TO_SRGB[uint64(blue_indices[index])]
