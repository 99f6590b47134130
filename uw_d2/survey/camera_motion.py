"""Estimation of the background's motion between frames, the inverse of the camera's motion."""

from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.types import ImageArray, Size
from uw_d2.survey.frame_store import Motion
from uw_d2.survey.settings import Settings

_TEXTURE_SIZE = 256
_GRID_STEP = 16
_MIN_POINTS = 10


@dataclass(frozen=True)
class Texture:
    """A downscaled frame, high-pass filtered because its illumination moves with the camera."""

    high_pass: NDArray[Any]
    valid_mask: NDArray[np.bool_]
    frame_size: Size

    @classmethod
    def from_image(cls, image: ImageArray, frame_size: Size, settings: Settings) -> Self:
        """Filter ``image``, a frame of ``frame_size`` at any scale, on the valid pixels."""
        height, width = (
            max(round(length * _TEXTURE_SIZE / max(frame_size)), _GRID_STEP)
            for length in frame_size
        )
        gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
        resized = cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA).astype(np.float32)
        valid_mask = settings.compute_valid_mask(frame_size, (height, width))
        high_pass = (resized - cv2.blur(resized, (15, 15))) * valid_mask
        # Normalize the local contrast, so that bright burned-in text does not outweigh sand.
        return cls(high_pass / (cv2.blur(abs(high_pass), (15, 15)) + 1), valid_mask, frame_size)


def estimate_motion(previous: Texture, current: Texture) -> Motion | None:
    """Return the affine transform from ``previous`` to ``current`` in frame pixels, or ``None``.

    Phase correlation finds a translation of any length. Optical flow then adds zoom and rotation.
    """
    if previous.frame_size != current.frame_size:
        return None
    height, width = previous.high_pass.shape
    shift, _ = cv2.phaseCorrelate(previous.high_pass.copy(), current.high_pass.copy())
    grid = np.mgrid[8:width:_GRID_STEP, 8:height:_GRID_STEP].reshape(2, -1).T
    points = grid[previous.valid_mask[grid[:, 1], grid[:, 0]]].astype(np.float32)
    images = [
        (128 + 40 * texture.high_pass).clip(0, 255).astype(np.uint8)
        for texture in (previous, current)
    ]
    matrix, inlier_count = _fit_affine(images, points, np.array(shift))
    if inlier_count < len(points) / 4:
        # Phase correlation is circular: a shift of over half the frame wraps around.
        candidates = [np.zeros(2), *(shift - np.diag(np.sign(shift) * (width, height)))]
        fits = [_fit_affine(images, points, candidate) for candidate in candidates]
        matrix, inlier_count = max([(matrix, inlier_count), *fits], key=lambda fit: fit[1])
    if matrix is None or inlier_count < _MIN_POINTS:
        return None
    scale = np.array([previous.frame_size[1] / width, previous.frame_size[0] / height, 1])
    motion: Motion = (scale[:2, None] * matrix / scale).round(5).tolist()
    return motion


def _fit_affine(images: list[Any], points: NDArray[Any], shift: NDArray[Any]) -> tuple[Any, int]:
    """Track ``points`` from an initial ``shift``. Return the affine matrix and its inlier count."""
    initial = (points + shift).astype(np.float32)
    is_inside = ((initial >= 0) & (initial < images[0].shape[::-1])).all(1)
    if is_inside.sum() < _MIN_POINTS:
        return None, 0
    starts, flags = points[is_inside], cv2.OPTFLOW_USE_INITIAL_FLOW
    ends, status, _ = cv2.calcOpticalFlowPyrLK(
        images[0], images[1], starts, initial[is_inside], winSize=(15, 15), maxLevel=1, flags=flags
    )
    is_tracked = status.ravel() > 0
    if is_tracked.sum() < _MIN_POINTS:
        return None, 0
    matrix, inliers = cv2.estimateAffine2D(
        starts[is_tracked], ends[is_tracked], ransacReprojThreshold=1.5
    )
    is_plausible = matrix is not None and np.abs(matrix[:, :2] - np.eye(2)).max() < 0.4
    return (matrix, int(inliers.sum())) if is_plausible else (None, 0)
