"""Type aliases and constants that several packages share."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type ImageArray = NDArray[np.uint8]
"""An ``(H, W, 3)`` RGB image, or an ``(H, W)`` single-channel image or class map."""


type Size = tuple[int, int]
"""Height and width."""


type Box = tuple[float, float, float, float]
"""XYXY (left, top, right, bottom) in pixels."""


type PixelBox = tuple[int, int, int, int]
"""XYXY in integer pixels."""


IGNORE_INDEX = 255
"""The class index of pixels that are excluded from training and evaluation."""


type Record = dict[str, Any]
"""A Detectron2 dataset dict, annotation or model input."""
