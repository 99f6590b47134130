"""Reading the frame at a decision's position, which the current sample rate may skip."""

import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.types import ImageArray
from uw_d2.survey.deployment import Deployment

_TIME_ROUNDING_SECONDS = 0.0005
_MAX_FRAME_SECONDS = 1


def read_frame_at(deployment: Deployment, position: float) -> tuple[ImageArray, NDArray[np.bool_]]:
    """Return the RGB frame at ``position``, and the ``(H, W)`` mask of its surveyed region.

    Args:
        deployment: The video or image set.
        position: Seconds in a video, or the frame number in an image set.

    Raises:
        UserError: The footage has moved or changed.
    """
    settings = deployment.settings
    if deployment.sample_rate:
        start = max(position - _TIME_ROUNDING_SECONDS, 0)
        frames = deployment.iterate_frames(start, position + _MAX_FRAME_SECONDS)
        image = next(frames).load_image()
    else:
        image = deployment.read_frame(int(position))
        settings = deployment.get_frame_settings(int(position))
    size = image.shape[0], image.shape[1]
    return image, settings.compute_valid_mask(size, size)
