"""Pixel loops, compiled by Numba on first use and cached on disk.

Enhancers import these lazily, since importing Numba takes a quarter of a second. Indices are cast
to unsigned throughout, because the check for negative indices would prevent vectorization.
"""

import numpy as np
from numba import njit
from numpy.typing import NDArray

type FloatArray = NDArray[np.float32]

# Fused multiply-adds only: the summation order stays fixed, so tiling causes no seams.
compile_kernel = njit(cache=True, nogil=True, fastmath={"contract"}, error_model="numpy")
inline_kernel = njit(inline="always", error_model="numpy")
f32 = np.float32


@inline_kernel
def convert_to_uint8(value: np.float32) -> np.uint8:
    """Clip ``value`` to [0, 255] and truncate it."""
    return np.uint8(np.int32(min(max(value, f32(0)), f32(255))))
