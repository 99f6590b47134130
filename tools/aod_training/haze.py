"""Synthetic haze from the scattering model ``I = J t + A (1 - t)``, with AOD-Net's ranges."""

import cv2
import numpy as np

from uw_d2.structures.types import ImageArray

_SCATTERING_COEFFICIENTS = np.arange(0.4, 1.7, 0.2)


def add_haze(clear: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Add haze to the RGB image ``clear``, with a smooth depth map in [0, 1] drawn from ``rng``."""
    height, width = clear.shape[:2]
    coarse_depth = rng.random(rng.integers(2, 6, 2), np.float32)
    depth = cv2.resize(coarse_depth, (width, height), interpolation=cv2.INTER_CUBIC)
    depth = (depth - depth.min()) / max(np.ptp(depth), 1e-6)
    transmission = np.exp(-float(rng.choice(_SCATTERING_COEFFICIENTS)) * depth)[..., None]
    airlight = 255 * rng.uniform(0.6, 1.0, 3).astype(np.float32)
    hazy: ImageArray = (
        (clear * transmission + airlight * (1 - transmission)).round().astype(np.uint8)
    )
    return hazy


def build_clear_image(image: ImageArray, rng: np.random.Generator) -> ImageArray:
    """Remove the color cast and haze of ``image``; draw its exposure and contrast from ``rng``."""
    balanced = (image - image.mean((0, 1))).astype(np.float32)
    low, high = np.percentile(balanced[::3, ::3].mean(2), (1, 99.5)).tolist()
    normalized = ((balanced - low) / max(high - low, 1)).clip(0, 1)
    gamma = np.log(rng.uniform(0.36, 0.54)) / np.log(np.clip(normalized.mean(), 0.05, 0.95))
    exposed = 255 * normalized ** float(gamma)
    mean = exposed.mean((0, 1))
    clear: ImageArray = (mean + (exposed - mean) * rng.uniform(0.55, 1)).astype(np.uint8)
    return clear
