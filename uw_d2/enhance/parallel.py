"""Multithreaded processing of one image. ``cv2.setNumThreads`` limits the thread count."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise
from typing import Any

import cv2
from numpy.typing import NDArray

from uw_d2.utils.cpu import get_cpu_count

_MIN_ELEMENTS_PER_THREAD = 300_000
"""For fewer array elements, waking a thread takes longer than it saves."""


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], element_count: int
) -> list[R]:
    """Return ``function(item)`` for each of ``items``, in order.

    ``element_count``, the number of array elements in all items, limits the number of threads.
    """
    thread_count = _get_thread_count(element_count)
    if thread_count < 2:
        return list(map(function, items))
    return list(_get_thread_pool(thread_count, os.getpid()).map(function, items))


def _get_thread_count(element_count: int) -> int:
    return min(cv2.getNumThreads(), get_cpu_count(), element_count // _MIN_ELEMENTS_PER_THREAD)


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Cache one pool per process, since threads do not survive a data loader worker's fork."""
    return ThreadPoolExecutor(thread_count)


def map_row_bands[R](
    kernel: Callable[..., R], arrays: Sequence[NDArray[Any]], *arguments: Any, flatten: bool = True
) -> list[R]:
    """Split arrays into bands of rows, and return the result of ``kernel`` for each band.

    Args:
        kernel: Called with the same band of each of ``arrays``, followed by ``arguments``.
        arrays: C-contiguous arrays with the same number of rows.
        *arguments: Passed unchanged to every call.
        flatten: Whether ``kernel`` receives the bands as one-dimensional views.
    """
    height, element_count = len(arrays[0]), arrays[0].size
    band_count = max(1, min(_get_thread_count(element_count), height))

    def process_band(row_range: tuple[int, int]) -> R:
        bands = (array[slice(*row_range)] for array in arrays)
        return kernel(*(band.reshape(-1) if flatten else band for band in bands), *arguments)

    return map_in_threads(
        process_band,
        pairwise(height * index // band_count for index in range(band_count + 1)),
        element_count,
    )
