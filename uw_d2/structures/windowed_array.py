"""Arrays that are read one window at a time."""

from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.types import PixelBox


class WindowedArray(Protocol):
    """A NumPy array, or an object that reads ``array[top:bottom, left:right]`` on demand."""

    @property
    def shape(self) -> tuple[int, ...]:
        """``(H, W, 3)`` for an image, and ``(H, W)`` for a mask."""

    def __getitem__(self, slices: tuple[slice, slice], /) -> NDArray[Any]:
        """Return the window at the row and column ``slices``, which are within ``shape``."""


def read_window(array: WindowedArray, box: PixelBox) -> NDArray[Any]:
    """Return the part of ``array`` inside the XYXY ``box``."""
    return np.asarray(array[box[1] : box[3], box[0] : box[2]])
