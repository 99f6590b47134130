"""The statistics of an audit: a stratified random sample, and a regression estimate of a mean.

The estimate is prediction-powered inference with a tuned slope (PPI++, arXiv 2311.01453). Its
interval departs from that paper's normal one, which is too narrow for rare and clumped classes.
``tools/benchmark.py audits`` measures the coverage.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from uw_d2.utils.numeric import compute_t_margin

MIN_SAMPLE_SIZE = 5
POINTS_PER_FRAME = 10
COVER_UNIT = 100 / POINTS_PER_FRAME
"""The cover that one point adds to a frame, in percent."""
_FRAME_NUMBER_BITS = 26
_PRIOR_WEIGHT = 0.5
"""The weight, in squared units, of the prior slope of 1."""
_UNSTRATIFIED_WEIGHT = 0.25
"""A sample whose size is not a power of two leaves up to this fraction of the trend unbalanced."""
_UNSEEN_CLUMP_SIZE, _UNSEEN_CLUMP_DECAY = 7, 0.7
_Z_SQUARED = 1.96**2
_SKEW_WEIGHT_OF_USELESS_MODEL = 3.5
_MAX_SKEW_WIDENING = 0.75


@dataclass(frozen=True)
class MeanEstimate:
    """An estimated mean with its 95% interval, and the slope that the predictions were given."""

    value: float
    low: float
    high: float
    slope: float


def compute_draw_priorities(seed: int, frame_numbers: ArrayLike) -> NDArray[np.float64]:
    """Return a priority in [0, 1) for each frame. A sample is the frames of lowest priority.

    Each priority is uniform and depends only on ``seed`` and that frame's number, so a sample can
    be enlarged or stopped at any size. The priorities are an Owen-scrambled van der Corput
    sequence: every aligned block of ``2**k`` frames has one in each interval of length ``2**-k``.
    """
    numbers = np.asarray(frame_numbers, np.uint64)
    digits: NDArray[Any] = np.zeros_like(numbers)
    for level in range(_FRAME_NUMBER_BITS):
        # Whether a digit is flipped depends on the enclosing block and on the digits before it.
        keys = ((numbers >> level + 1) << level | digits) * _FRAME_NUMBER_BITS + level
        digits = digits << 1 | (numbers >> level & 1) ^ _mix_bits(keys + np.uint64(seed)) >> 63
    return digits / 2**_FRAME_NUMBER_BITS


def estimate_mean(
    verified: ArrayLike,
    predicted: ArrayLike,
    predicted_mean: float,
    sampled_fraction: float = 0,
    unit: float = 1,
    upper_bound: float = np.inf,
) -> MeanEstimate:
    """Estimate the mean of a non-negative quantity over all frames.

    Args:
        verified: ``(n,)`` true values of the sampled frames, in timeline order. ``n`` is at least
            ``MIN_SAMPLE_SIZE``.
        predicted: ``(n,)`` predictions for those frames.
        predicted_mean: The mean prediction over all frames.
        sampled_fraction: ``n`` over the number of frames, if ``verified`` has no sampling error.
        unit: The value that one instance adds to a frame.
        upper_bound: The largest possible value.
    """
    verified, predicted = np.asarray(verified, float), np.asarray(predicted, float)
    size, unsampled_fraction = len(verified), 1 - sampled_fraction
    x, y = predicted - predicted.mean(), verified - verified.mean()
    prior_weight = _PRIOR_WEIGHT * unit**2
    x_spread, x_offset = x @ x + prior_weight, predicted_mean - predicted.mean()
    slope = max((x @ y + prior_weight) / x_spread, 0)
    value = verified.mean() + slope * x_offset

    # Each residual is corrected for its leverage, and weighted by its frame's influence on value.
    residuals = y - slope * x
    leverages = 1 / size + x**2 / x_spread
    errors = residuals / np.sqrt(1 - leverages) * (1 + size * x_offset * x / x_spread)
    # Successive differences omit the slow variation that stratification has removed.
    stratified_variance, total_variance = np.mean(np.diff(errors) ** 2) / 2, np.mean(errors**2)
    variance = stratified_variance + _UNSTRATIFIED_WEIGHT * (total_variance - stratified_variance)
    standard_error = np.hypot(
        np.sqrt(variance * unsampled_fraction / size), x_offset * prior_weight / x_spread
    )

    # As in Wilson's interval, z**2 / n of the frames may hold something that the sample missed.
    varying_count = size - np.unique(verified, return_counts=True)[1].max()
    clump_size = _UNSEEN_CLUMP_SIZE * unit / (1 + varying_count) ** _UNSEEN_CLUMP_DECAY
    margin = np.hypot(
        compute_t_margin(standard_error, size - 2),
        clump_size * _Z_SQUARED / size * np.sqrt(unsampled_fraction),
    )

    # A sample underrates a long tail, all the more if the predictions do not reveal that tail.
    skewness = np.mean(errors**3) / total_variance**1.5 if total_variance > 1e-12 else 0
    unexplained_fraction = min(residuals @ residuals / (y @ y), 1) if y.any() else 1
    skew_weight = 1 + _SKEW_WEIGHT_OF_USELESS_MODEL * unexplained_fraction**2
    signs = np.array([-1, 1])
    widenings = np.clip(signs * skewness * skew_weight / np.sqrt(size), 0, _MAX_SKEW_WIDENING)
    value = np.clip(value, 0, upper_bound)
    low, high = np.clip(value + signs * margin * (1 + widenings), 0, upper_bound)
    return MeanEstimate(float(value), float(low), float(high), float(slope))


def _mix_bits(keys: NDArray[Any]) -> NDArray[Any]:
    """The SplitMix64 hash of uint64 ``keys``. Stored audits depend on it, so it must not change."""
    keys = keys * np.uint64(0x9E3779B97F4A7C15)
    keys = (keys ^ keys >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    keys = (keys ^ keys >> 27) * np.uint64(0x94D049BB133111EB)
    return keys ^ keys >> 31
