"""Recognizing the same image after re-encoding or resizing.

A fingerprint is a 24x24 grayscale thumbnail, in Base64. Fingerprints match only if every pixel
does. Perceptual hashes and correlations summarize the whole image, so they also match the frames of
a fixed camera, which differ by one animal.
"""

import base64
from collections.abc import Collection, Sequence

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.media.image_io import open_image, read_image
from uw_d2.structures.dataset import Sample

_SIZE = 24
_MIN_DECODE_SIZE = 1024
"""A JPEG that is decoded at a reduced size is stretched by up to a pixel of that size."""
_TOLERANCE, _GRADIENT_TOLERANCE = 2.2, 0.05
"""In gray levels for quantization, and as a fraction of the local range for subpixel shifts."""
_BATCH_SIZE = 256


def compute_fingerprints(samples: Sequence[Sample]) -> frozenset[str]:
    """Return the fingerprints of the images of ``samples``."""
    return frozenset(
        base64.b64encode(thumbnail.round().astype(np.uint8).tobytes()).decode()
        for thumbnail in _compute_thumbnails(samples)
    )


def match_fingerprints(samples: Sequence[Sample], fingerprints: Collection[str]) -> list[bool]:
    """Return whether the image of each of ``samples`` has one of ``fingerprints``."""
    if not fingerprints:
        return [False] * len(samples)
    content = b"".join(map(base64.b64decode, fingerprints))
    references = np.frombuffer(content, np.uint8).reshape(-1, _SIZE**2).astype(np.float32) - 128
    squared_norms = np.square(references).sum(1)
    thumbnails, matches = _compute_thumbnails(samples), []
    for start in range(0, len(thumbnails), _BATCH_SIZE):
        batch = np.array(thumbnails[start : start + _BATCH_SIZE]) - 128
        all_products = batch.reshape(len(batch), -1) @ references.T
        for sample, thumbnail, products in zip(samples[start:], batch, all_products, strict=False):
            local_range = cv2.morphologyEx(thumbnail, cv2.MORPH_GRADIENT, np.ones((3, 3)))
            tolerances = _read_tolerance(sample) + _GRADIENT_TOLERANCE * local_range.ravel()
            # The tolerances bound the Euclidean distance, which rejects most references cheaply.
            squared_distances = squared_norms - 2 * products + np.square(thumbnail).sum()
            candidates = references[squared_distances <= tolerances @ tolerances]
            matches.append(bool((abs(candidates - thumbnail.ravel()) <= tolerances).all(1).any()))
    return matches


def _read_tolerance(sample: Sample) -> float:
    """Heavy JPEG compression shifts flat areas, by up to half a step of the DC coefficient."""
    with open_image(sample.image) as image:
        tables = getattr(image, "quantization", None)
    # The DC coefficient is 8 times a block's mean, and fingerprints are rounded.
    return max(_TOLERANCE, tables[min(tables)][0] / 16 + 1) if tables else _TOLERANCE


def _compute_thumbnails(samples: Sequence[Sample]) -> list[NDArray[np.float32]]:
    diagnostics = Diagnostics()
    thumbnails = diagnostics.map_samples(samples, _compute_thumbnail, "Fingerprinting images")
    diagnostics.raise_errors()
    return [thumbnail for thumbnail in thumbnails if thumbnail is not None]


def _compute_thumbnail(sample: Sample) -> NDArray[np.float32]:
    gray = cv2.cvtColor(read_image(sample.image, _MIN_DECODE_SIZE), cv2.COLOR_RGB2GRAY)
    # Pillow's triangle filter aliases less than OpenCV's box filter.
    thumbnail = Image.fromarray(gray).convert("F").resize((_SIZE, _SIZE), Image.Resampling.BILINEAR)
    return np.asarray(thumbnail, np.float32)
