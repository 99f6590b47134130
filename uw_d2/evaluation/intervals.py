"""95% confidence intervals for ratios of counts, with images as the sampling unit.

Errors within an image are correlated, so a binomial interval over instances is too narrow, and a
bootstrap over images has zero width if no image has an error. This generalizes Clopper-Pearson:
each limit adds one hypothetical image with the worst outcome for that limit, and is a quantile of
the beta distribution with the ratio's mean and between-image variance. With one instance per image,
it equals the Clopper-Pearson interval.
"""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

_TAIL_PROBABILITY = 0.025


def compute_proportion_interval(successes: ArrayLike, totals: ArrayLike) -> tuple[float, float]:
    """Return the limits of ``sum(successes) / sum(totals)``, or NaNs if ``totals`` are all 0.

    Args:
        successes: ``(N,)`` count in each of N images.
        totals: ``(N,)`` number of trials in each image.
    """
    counts, trials = np.asarray(successes, float), np.asarray(totals, float)
    if not trials.any():
        return math.nan, math.nan
    return _compute_limits(counts, trials, trials @ trials / trials.sum())


def compute_ratio_interval(numerators: ArrayLike, denominators: ArrayLike) -> tuple[float, float]:
    """Return the limits of a ratio of sums that may exceed 1, or NaNs if its denominator is 0.

    Args:
        numerators: ``(N,)`` count in each of N images.
        denominators: ``(N,)`` reference count in each image.
    """
    if not np.any(denominators):
        return math.nan, math.nan
    counts = np.asarray(numerators, float)
    totals = counts + np.asarray(denominators, float)
    # The ratio is the odds of counts / totals. A worst-case image has only one of the two counts.
    low, high = _compute_limits(counts, totals, totals @ totals / totals.sum() / 2)
    return low / (1 - low), high / (1 - high) if high < 1 else math.inf


def _compute_limits(
    successes: NDArray[np.float64], totals: NDArray[np.float64], extra_total: float
) -> tuple[float, float]:
    """``extra_total`` is the number of trials in the hypothetical image."""

    def compute_lower_limit(counts: NDArray[np.float64]) -> float:
        counts, trials = np.append(counts, 0), np.append(totals, max(extra_total, 1))
        mean = counts.sum() / trials.sum()
        if not mean:
            return 0.0
        variance = np.square(counts - mean * trials).sum() / trials.sum() ** 2
        size = mean * (1 - mean) / variance
        return float(betaincinv(mean * size, (1 - mean) * size, _TAIL_PROBABILITY))

    return compute_lower_limit(successes), 1 - compute_lower_limit(totals - successes)
