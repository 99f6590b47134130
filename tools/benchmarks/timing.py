"""Timing of functions, interleaved so that changes in machine load affect all equally."""

import time
from collections.abc import Callable, Sequence
from itertools import cycle
from statistics import median

type Table = list[dict[str, str]]
"""Rows of formatted cells, by column heading."""

_WARMUP_ROUNDS, _MIN_TIMED_ROUNDS = 2, 5


def time_interleaved(functions: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Call ``functions`` round-robin, and return the median duration of each in seconds.

    Args:
        functions: The functions to compare.
        seconds: The minimum time to measure for, per function on average, after the warm-up.
    """
    durations: list[list[float]] = [[] for _ in functions]
    for _ in range(_WARMUP_ROUNDS):
        for function in functions:
            function()
    min_total = seconds * len(functions)
    while len(durations[0]) < _MIN_TIMED_ROUNDS or sum(map(sum, durations)) < min_total:
        for function, function_durations in zip(functions, durations, strict=True):
            function_durations.append(time_call(function))
    return list(map(median, durations))


def time_function[T](function: Callable[[T], object], items: Sequence[T], seconds: float) -> float:
    """Return the median duration of ``function``, cycling over ``items`` for ``seconds``."""
    inputs = cycle(items)
    return time_interleaved([lambda: function(next(inputs))], seconds)[0]


def time_call(function: Callable[[], object]) -> float:
    """Return the duration in seconds of one call of ``function``."""
    start = time.perf_counter()
    function()
    return time.perf_counter() - start
