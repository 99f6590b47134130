"""AOD-Net inference on one tile.

General-purpose runtimes vectorize over channels, of which this network has three. Here each plane
is flattened, so that a SIMD vector holds adjacent pixels and a vertical shift is an offset.
"""

import numpy as np
from numba import uint64

from uw_d2.enhance.kernels import FloatArray, compile_kernel
from uw_d2.structures.types import ImageArray

MARGIN = 7
"""The radius of the receptive field: the sum of the radii of the 3, 5, 7 and 3 pixel kernels."""
_CHUNK_SIZE = 1024


@compile_kernel
def _apply_conv_relu(
    source: FloatArray,
    target: FloatArray,
    kernel: FloatArray,
    bias: FloatArray,
    taps: tuple[int, ...],
    width: int,
    margin: int,
) -> None:
    """Convolve ``source`` into the three planes of ``target``, skipping a border of ``margin``.

    The kernel size is ``len(taps)``: Numba knows a tuple's length at compile time, so the
    innermost loop is unrolled and its weights stay in registers.
    """
    kernel_size = len(taps)
    channel_count = len(source)
    weights_per_output = channel_count * kernel_size * kernel_size
    sums = np.empty((3, _CHUNK_SIZE), np.float32)
    first_sums, second_sums, third_sums = sums[0], sums[1], sums[2]
    weights = np.empty((3, kernel_size), np.float32)
    border_offset = margin * (width + 1)
    for start in range(border_offset, source.shape[1] - border_offset, _CHUNK_SIZE):
        pixel_count = min(_CHUNK_SIZE, source.shape[1] - border_offset - start)
        for output in range(3):
            sums[output] = bias[output]
        for channel in range(channel_count):
            for dy in range(kernel_size):
                for output in range(3):
                    for dx in range(kernel_size):
                        weight_index = (
                            output * weights_per_output
                            + (channel * kernel_size + dy) * kernel_size
                            + dx
                        )
                        weights[output, dx] = kernel[weight_index]
                row = source[channel, start + (dy - kernel_size // 2) * width - kernel_size // 2 :]
                for x in range(pixel_count):
                    a, b, c = first_sums[x], second_sums[x], third_sums[x]
                    for dx in range(kernel_size):
                        value = row[uint64(x + dx)]
                        a += weights[0, dx] * value
                        b += weights[1, dx] * value
                        c += weights[2, dx] * value
                    first_sums[x], second_sums[x], third_sums[x] = a, b, c
        for output in range(3):
            result = target[output, start:]
            for x in range(pixel_count):
                result[x] = max(sums[output, x], np.float32(0))


@compile_kernel
def dehaze_tile(
    padded: ImageArray,
    dehazed: ImageArray,
    top: int,
    left: int,
    tile_height: int,
    tile_width: int,
    weights: tuple[FloatArray, ...],
) -> None:
    """Compute one tile of the dehazed image.

    Args:
        padded: ``(H + 2 * MARGIN, W + 2 * MARGIN, 3)`` input image.
        dehazed: ``(H, W, 3)`` output image.
        top: The tile's first row in ``dehazed``.
        left: The tile's first column in ``dehazed``.
        tile_height: In pixels; the tile is clipped to the image.
        tile_width: In pixels; the tile is clipped to the image.
        weights: The flattened kernel and bias of each layer, interleaved.
    """
    tile_height = min(tile_height, dehazed.shape[0] - top)
    tile_width = min(tile_width, dehazed.shape[1] - left)
    height, width = tile_height + 2 * MARGIN, tile_width + 2 * MARGIN
    planes = np.empty((18, height * width), np.float32)
    image, features, k = planes[:3], planes[3:15], planes[15:]
    for y in range(height):
        scanline = padded[top + y, left:].ravel()
        for channel in range(3):
            plane = image[channel, y * width :]
            for x in range(width):
                plane[x] = scanline[uint64(3 * x + channel)] * np.float32(1 / 255)

    _apply_conv_relu(image, features[0:3], weights[0], weights[1], (0,), width, 0)
    _apply_conv_relu(features[0:3], features[3:6], weights[2], weights[3], (0, 0, 0), width, 1)
    _apply_conv_relu(
        features[0:6], features[6:9], weights[4], weights[5], (0, 0, 0, 0, 0), width, 3
    )
    _apply_conv_relu(
        features[3:9], features[9:12], weights[6], weights[7], (0, 0, 0, 0, 0, 0, 0), width, 6
    )
    _apply_conv_relu(features, k, weights[8], weights[9], (0, 0, 0), width, MARGIN)

    zero, one = np.float32(0), np.float32(1)
    for y in range(tile_height):
        scanline = dehazed[top + y, left:].ravel()
        start = (y + MARGIN) * width + MARGIN
        for channel in range(3):
            gain, hazy = k[channel, start:], image[channel, start:]
            for x in range(tile_width):
                value = min(max(gain[x] * (hazy[x] - one) + one, zero), one)
                scanline[uint64(3 * x + channel)] = np.uint8(
                    value * np.float32(255) + np.float32(0.5)
                )
