"""The two passes of CLAHE, over all three channels at once.

OpenCV's CLAHE does not expose the tone curves of its tiles, which video must smooth over time.
"""

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from uw_d2.enhance.kernels import FloatArray, compile_kernel, convert_to_uint8, f32
from uw_d2.structures.types import ImageArray


@compile_kernel
def compute_tile_curves(rows: ImageArray, curves: FloatArray, max_bin_count: int) -> None:
    """Compute the tone curves of one row of tiles.

    Args:
        rows: ``(tile height, 3 * W)`` interleaved RGB values.
        curves: ``(tile count, 768)`` output, with 256 entries for each channel.
        max_bin_count: The count at which histogram bins are clipped.
    """
    tile_count = len(curves)
    width = rows.shape[1] // tile_count
    histograms = np.zeros((tile_count, 768), np.int32)
    for row in rows:
        for tile in range(tile_count):
            histogram, tile_pixels = histograms[tile], row[tile * width : (tile + 1) * width]
            for x in range(width // 3):
                histogram[uint64(tile_pixels[uint64(3 * x)])] += 1
                histogram[uint64(256 + tile_pixels[uint64(3 * x + 1)])] += 1
                histogram[uint64(512 + tile_pixels[uint64(3 * x + 2)])] += 1
    scale = f32(255) / f32(len(rows) * width // 3)
    for tile in range(tile_count):
        for start in range(0, 768, 256):
            _equalize_histogram(
                histograms[tile, start : start + 256], curves[tile, start:], max_bin_count, scale
            )


@compile_kernel
def _equalize_histogram(
    histogram: NDArray[np.int32], curve: FloatArray, max_bin_count: int, scale: np.float32
) -> None:
    """Spread the clipped excess uniformly, and its remainder at equal strides, as OpenCV does."""
    excess = 0
    for level in range(256):
        excess += max(histogram[level] - max_bin_count, 0)
        histogram[level] = min(histogram[level], max_bin_count)
    for index in range(excess % 256):
        histogram[index * (256 // (excess % 256))] += 1
    total = 0
    for level in range(256):
        total += histogram[level] + excess // 256
        curve[level] = np.rint(f32(total) * scale)


@compile_kernel
def apply_tile_curves(
    rows: ImageArray,
    result: ImageArray,
    row_indices: NDArray[np.int64],
    curves: FloatArray,
    tile_size: tuple[int, int],
) -> None:
    """Map each pixel through the bilinearly interpolated curves of its four nearest tiles.

    Args:
        rows: ``(N, 3 * W)`` interleaved RGB values.
        result: ``(N, 3 * W)`` output.
        row_indices: ``(N,)`` index of each row in the full image.
        curves: ``(tile count, tile count, 768)`` tone curves.
        tile_size: The height and width of a tile, in pixels.
    """
    tile_count, width = len(curves), rows.shape[1] // 3
    row_curves = np.empty((tile_count, 768), f32)
    left_values, right_values = np.empty(3 * width, f32), np.empty(3 * width, f32)
    right_weights = np.empty(3 * width, f32)
    for x in range(width):
        right_weights[3 * x : 3 * x + 3] = (x / tile_size[1] + 0.5) % 1
    for y in range(len(rows)):
        # Interpolating the curves vertically once per row leaves two lookups per value.
        position = row_indices[y] / tile_size[0] + 0.5
        upper_curves = curves[max(int(position) - 1, 0)]
        lower_curves = curves[min(int(position), tile_count - 1)]
        lower_weight = f32(position % 1)
        for column in range(tile_count):
            upper, lower, blended = upper_curves[column], lower_curves[column], row_curves[column]
            for level in range(768):
                blended[level] = upper[level] + lower_weight * (lower[level] - upper[level])
        row, result_row = rows[y], result[y]
        for column in range(tile_count + 1):
            left, right = row_curves[max(column - 1, 0)], row_curves[min(column, tile_count - 1)]
            start_x = max(((2 * column - 1) * tile_size[1] + 1) // 2, 0)
            for x in range(start_x, min(((2 * column + 1) * tile_size[1] + 1) // 2, width)):
                for channel in range(3):
                    offset = uint64(3 * x + channel)
                    level = uint64(256 * channel + row[offset])
                    left_values[offset], right_values[offset] = left[level], right[level]
        for index in range(3 * width):
            result_row[index] = convert_to_uint8(
                left_values[index]
                + right_weights[index] * (right_values[index] - left_values[index])
                + f32(0.5)
            )
