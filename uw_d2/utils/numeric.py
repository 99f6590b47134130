"""Small formulas that several packages share."""

from typing import Any

_GOLDEN_RATIO = 0.618034
"""Surveys store priorities computed from this value, so its precision must not change."""


def get_low_discrepancy_fraction(index: Any) -> Any:
    """Map ``index``, a number or an array, to [0, 1), spreading consecutive indices evenly."""
    return index * _GOLDEN_RATIO % 1


def round_significant(value: float) -> float:
    """Round ``value`` to six significant digits, as in a survey's tables."""
    return float(f"{value:.6g}")


def compute_t_margin(standard_error: float, degrees_of_freedom: int) -> float:
    """Return the half-width of the 95% t-interval for ``standard_error``."""
    from scipy.special import stdtrit  # Importing SciPy would slow every command's start.

    return float(stdtrit(degrees_of_freedom, 0.975) * standard_error)
