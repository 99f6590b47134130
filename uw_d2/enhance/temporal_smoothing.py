"""Temporal smoothing of color statistics, which prevents flicker in enhanced video."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from uw_d2.structures.types import ImageArray

type _MeanAndOutput = tuple[NDArray[Any], NDArray[Any]]

_SCENE_CUT_THRESHOLD = 30
"""The median change between consecutive frames, in 8-bit levels, that indicates a scene cut."""
_ACTIVE_SMOOTHER: ContextVar["TemporalSmoother | None"] = ContextVar(
    "active_smoother", default=None
)


def steady(statistic: ArrayLike, deadband: float = 0) -> NDArray[Any]:
    """Smooth an image statistic over time, for use in an enhancer.

    Statistics are identified by call order, so an enhancer must make the same sequence of calls
    for every frame.

    Args:
        statistic: A scalar or array computed from the current image, such as its channel means.
        deadband: The output stays constant while the moving average is within this distance of
            it. This keeps a value that will be rounded from oscillating between two integers.

    Returns:
        An array of the shape of ``statistic``: its exponential moving average within a
        ``VideoEnhancer``, and otherwise ``statistic`` itself.
    """
    smoother = _ACTIVE_SMOOTHER.get()
    if smoother is None:
        return np.asarray(statistic)
    return smoother.smooth_statistic(np.asarray(statistic, float), deadband)


class TemporalSmoother:
    """Exponential moving averages of one video's statistics; ``time_constant`` is in seconds."""

    def __init__(self, time_constant: float) -> None:
        self._time_constant = time_constant
        self._states: list[_MeanAndOutput] = []
        self._previous_states: Iterator[_MeanAndOutput] = iter(())
        self._previous_frame: tuple[float, NDArray[Any]] | None = None
        self._update_weight, self._frame_count = 1.0, 0

    @contextmanager
    def enter_frame(self, rgb: ImageArray, time: float) -> Iterator[None]:
        """Make ``steady`` use this smoother for the frame ``rgb`` at ``time``, in seconds."""
        subsampled = cv2.resize(rgb, (64, 64), interpolation=cv2.INTER_NEAREST)
        thumbnail = cv2.resize(subsampled, (8, 8), interpolation=cv2.INTER_AREA).astype(int)
        self._frame_count += 1
        if (
            self._previous_frame
            and self._time_constant
            and np.median(abs(thumbnail - self._previous_frame[1]).max(2)) < _SCENE_CUT_THRESHOLD
        ):
            # Start with a cumulative mean, or the first frame would outweigh the following ones.
            decay_weight = 1 - math.exp(-abs(time - self._previous_frame[0]) / self._time_constant)
            self._update_weight = max(decay_weight, 1 / self._frame_count)
        else:
            self._states, self._frame_count = [], 1
        self._previous_frame = (time, thumbnail)
        self._previous_states = iter(self._states)
        self._states = []
        token = _ACTIVE_SMOOTHER.set(self)
        try:
            yield
        finally:
            _ACTIVE_SMOOTHER.reset(token)

    def smooth_statistic(self, statistic: NDArray[Any], deadband: float) -> NDArray[Any]:
        """Update the next moving average with ``statistic``; see ``steady`` for ``deadband``."""
        mean, output = next(self._previous_states, (statistic, statistic))
        if mean.shape != statistic.shape:  # The frame size has changed.
            mean = output = statistic
        mean = mean + self._update_weight * (statistic - mean)
        self._states.append((mean, np.clip(output, mean - deadband, mean + deadband)))
        return self._states[-1][1].copy()
