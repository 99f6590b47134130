"""AOD-Net (Li et al., 2017), the dehazing step of WAC and LAC.

Five small convolutions estimate a map K, and the dehazed image is ``K * I - K + 1``. Unlike the
usual port, this one uses replicate padding, since zero padding leaves a bright border.
"""

from functools import cache
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.enhance.color_correction import match_exposure
from uw_d2.enhance.histograms import compute_channel_means
from uw_d2.enhance.parallel import map_in_threads
from uw_d2.enhance.temporal_smoothing import steady
from uw_d2.structures.types import ImageArray

type Weights = tuple[NDArray[np.float32], ...]
"""The kernel and bias of each layer, interleaved, with PyTorch's shapes."""

WEIGHTS_FILE = Path(__file__).with_name("aod.npz")
# The fifteen float planes of a tile should stay near the size of a core's L2 cache.
_TILE_HEIGHT, _TILE_WIDTH = 96, 320
_RELATIVE_COST = 20
"""The time that AOD-Net takes per array element, relative to a simple elementwise pass."""


@cache
def load_weights(path: Path = WEIGHTS_FILE) -> Weights:
    """Load AOD-Net's weights from the ``.npz`` file at ``path``."""
    with np.load(path) as arrays:
        return tuple(
            arrays[f"conv{layer}.{name}"] for layer in range(1, 6) for name in ("weight", "bias")
        )


def dehaze(rgb: ImageArray) -> ImageArray:
    """Apply AOD-Net to ``rgb``, then restore its channel means: the middle step of WAC and LAC.

    After color cast removal, turbid water is indistinguishable from bright haze within a receptive
    field of 15 pixels, so AOD-Net alone would darken it by a third.
    """
    dehazed = aod(rgb)
    return match_exposure(
        dehazed, steady(compute_channel_means(dehazed)), steady(compute_channel_means(rgb))
    )


def aod(rgb: ImageArray) -> ImageArray:
    """Apply AOD-Net with the shipped weights to ``rgb``, without exposure matching."""
    return apply_weights(rgb, load_weights())


def apply_weights(rgb: ImageArray, weights: Weights) -> ImageArray:
    """Apply AOD-Net with ``weights`` to the uint8 ``(H, W, 3)`` image ``rgb``, tile by tile."""
    from uw_d2.enhance.kernels.aod import MARGIN, dehaze_tile

    flat_weights = tuple(array.ravel() for array in weights)
    padded = cv2.copyMakeBorder(rgb, MARGIN, MARGIN, MARGIN, MARGIN, cv2.BORDER_REPLICATE)
    output = np.empty(rgb.shape, np.uint8)

    def process_tile(origin: tuple[int, int]) -> None:
        dehaze_tile(padded, output, *origin, _TILE_HEIGHT, _TILE_WIDTH, flat_weights)

    tile_origins = product(
        range(0, rgb.shape[0], _TILE_HEIGHT), range(0, rgb.shape[1], _TILE_WIDTH)
    )
    map_in_threads(process_tile, tile_origins, _RELATIVE_COST * rgb.size)
    return output
