"""The fusion step of UIE: a weighted sum of three corrections of a white-balanced image.

The paper that defines UIE specifies the steps, their color spaces and their weights. The other
constants were chosen for this implementation.
"""

from typing import Annotated, cast

import cv2
import numpy as np

from uw_d2.enhance.clahe import ClipLimit, TileCount, clahe
from uw_d2.enhance.histogram_stretch import LIGHTNESS_SAMPLES
from uw_d2.enhance.parallel import map_row_bands
from uw_d2.enhance.parameter_ranges import ParameterRange
from uw_d2.enhance.retinex import guided_retinex
from uw_d2.structures.types import ImageArray

Gamma = Annotated[float, ParameterRange(0.1, 10)]
Fraction = Annotated[float, ParameterRange(0, 1)]


def lab_gamma(rgb: ImageArray, gamma: Gamma = 0.8) -> ImageArray:
    """Apply a power curve to the Lab lightness of ``rgb``; a ``gamma`` below 1 brightens."""
    from uw_d2.enhance.kernels.lab import remap_lab

    curve = (100 * (LIGHTNESS_SAMPLES / 100) ** gamma).astype(np.float32)
    result = np.empty_like(rgb)
    map_row_bands(remap_lab, [rgb, result], curve, np.float32(0), 0)
    return result


def fusion(
    rgb: ImageArray,
    gamma: Gamma = 0.8,
    clip_limit: ClipLimit = 2.0,
    tiles: TileCount = 8,
    sigma_colour: Annotated[float, ParameterRange(1, 255)] = 25.0,
    epsilon: Annotated[float, ParameterRange(1e-4, 10)] = 0.1,
    gamma_share: Fraction = 0.4,
    clahe_share: Fraction = 0.3,
    retinex_share: Fraction = 0.3,
) -> ImageArray:
    """Blend gamma correction (brightness), CLAHE (contrast) and Retinex (uneven illumination).

    Args:
        rgb: uint8 ``(H, W, 3)`` RGB image.
        gamma: The exponent of ``lab_gamma``.
        clip_limit: The clip limit of ``clahe``.
        tiles: The number of ``clahe`` tiles along each axis.
        sigma_colour: The range sigma of the bilateral filter after ``clahe``, in 8-bit levels.
        epsilon: The regularization of ``guided_retinex``.
        gamma_share: The weight of ``lab_gamma``.
        clahe_share: The weight of the filtered ``clahe``.
        retinex_share: The weight of ``guided_retinex``.
    """
    equalized = cv2.bilateralFilter(clahe(rgb, clip_limit, tiles), 5, sigma_colour, 5)
    partial_sum = cv2.addWeighted(lab_gamma(rgb, gamma), gamma_share, equalized, clahe_share, 0)
    return cast(
        ImageArray, cv2.addWeighted(partial_sum, 1, guided_retinex(rgb, epsilon), retinex_share, 0)
    )
