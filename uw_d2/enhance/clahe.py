"""Contrast-limited adaptive histogram equalization (CLAHE)."""

from typing import Annotated

import cv2
import numpy as np

from uw_d2.enhance.parallel import map_in_threads, map_row_bands
from uw_d2.enhance.parameter_ranges import ParameterRange
from uw_d2.enhance.temporal_smoothing import steady
from uw_d2.structures.types import ImageArray

ClipLimit = Annotated[float, ParameterRange(0.01, 256)]
TileCount = Annotated[int, ParameterRange(1, 64)]


def clahe(rgb: ImageArray, clip_limit: ClipLimit = 2.0, tiles: TileCount = 8) -> ImageArray:
    """Apply CLAHE to R, G and B separately. The result is within one level of OpenCV's.

    The paper that defines WAC and LAC gives no parameters, so the defaults are the customary ones.

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        clip_limit: The maximum count of a histogram bin, relative to the mean count.
        tiles: The number of tiles along each axis.
    """
    from uw_d2.enhance.kernels.clahe import apply_tile_curves, compute_tile_curves

    height, width = rgb.shape[:2]
    padded = rgb
    if height % tiles or width % tiles:
        bottom_padding, right_padding = tiles - height % tiles, tiles - width % tiles
        padded = np.asarray(
            cv2.copyMakeBorder(rgb, 0, bottom_padding, 0, right_padding, cv2.BORDER_REFLECT_101)
        )
    tile_size = padded.shape[0] // tiles, padded.shape[1] // tiles
    max_bin_count = max(int(clip_limit * tile_size[0] * tile_size[1] / 256), 1)
    tile_rows = padded.reshape(tiles, tile_size[0], -1)
    curves = np.empty((tiles, tiles, 768), np.float32)
    map_in_threads(
        lambda row: compute_tile_curves(tile_rows[row], curves[row], max_bin_count),
        range(tiles),
        rgb.size,
    )

    result = np.empty_like(rgb)
    arrays = [rgb.reshape(height, -1), result.reshape(height, -1), np.arange(height)]
    map_row_bands(
        apply_tile_curves, arrays, steady(curves).astype(np.float32), tile_size, flatten=False
    )
    return result
