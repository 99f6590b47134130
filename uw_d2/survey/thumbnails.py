"""The square crop that shows one detection in the report and in the review page."""

from collections.abc import Sequence

import numpy as np

from uw_d2.media.image_io import encode_image
from uw_d2.media.visualizer import downscale_to_fit
from uw_d2.structures.types import ImageArray

_THUMBNAIL_SIZE = 112
_THUMBNAIL_RADIUS = 0.65
"""Half the size of the crop, relative to the longer edge of the box."""


def encode_thumbnail(image: ImageArray, box: Sequence[float]) -> bytes:
    """Return a JPEG of the surroundings of the XYXY ``box`` in the RGB ``image``."""
    corners = np.reshape(box, (2, 2))
    radius = max(_THUMBNAIL_RADIUS * np.ptp(corners, axis=0).max(), 2)
    (left, top), (right, bottom) = (
        np.add.outer([-radius, radius], corners.mean(0)).clip(0).astype(int)
    )
    crop = image[top:bottom, left:right]
    return encode_image(downscale_to_fit(crop, _THUMBNAIL_SIZE), ".jpg", 80)
