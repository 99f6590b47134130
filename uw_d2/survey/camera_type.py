"""Whether a camera is fixed, judged by comparing views that are far apart in time.

Summing the motion between sampled frames would depend on the sample rate: its errors accumulate,
and at a low rate it follows burned-in text instead of the seabed.
"""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.types import ImageArray, Size
from uw_d2.survey.settings import Settings

MIN_VIEW_COUNT = 24
"""The number of views over a recording that ``is_camera_fixed`` compares."""
_VIEW_LENGTH, _FILTER_LENGTH = 64, 7
_MAX_SHIFT = 6
"""In view pixels: a tenth of the frame. A camera on a stand moves less than this."""
_MAX_DRIFT = 2
"""In view pixels. Sway has no net direction, so a larger median shift is a slow pan."""
_MARGIN = 12
"""In view pixels. Burned-in text and parts of the vehicle are usually inside this margin."""
_MAX_LAG_SECONDS = 60
_MIN_PAIR_CORRELATION = 0.3
_MIN_STATIC_CORRELATION, _MIN_STATIC_PAIR_COUNT = 0.14, 8
_MIN_FULL_FRAME_CORRELATION = 0.6


def encode_view(image: ImageArray, frame_size: Size, settings: Settings) -> bytes:
    """Reduce ``image``, a frame of ``frame_size`` at any scale, to its coarse texture."""
    size, kernel = (_VIEW_LENGTH, _VIEW_LENGTH), (_FILTER_LENGTH, _FILTER_LENGTH)
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).astype(np.float32)
    resized = cv2.resize(gray, size, interpolation=cv2.INTER_AREA)
    high_pass = (resized - cv2.blur(resized, kernel)) * settings.compute_valid_mask(
        frame_size, size
    )
    texture = high_pass / (cv2.blur(abs(high_pass), kernel) + 1)
    return bytes((16 * texture).round().clip(-127, 127).astype(np.int8).tobytes())


def is_camera_fixed(views: Mapping[float, bytes]) -> bool:
    """Return whether most views match the view a third of the recording, or a minute, later.

    Args:
        views: Outputs of ``encode_view`` by their time in seconds, in ascending order.
    """
    times, contents = np.array(list(views)), list(views.values())
    if len(times) < 2:
        return False
    lag = min((times[-1] - times[0]) / 3, _MAX_LAG_SECONDS)
    starts = np.linspace(times[0], times[-1] - lag, MIN_VIEW_COUNT)
    first_indices = np.unique(np.searchsorted(times, starts, "right") - 1)
    second_indices = np.searchsorted(times, times[first_indices] + lag).clip(max=len(times) - 1)
    center_maps, full_frame_correlations = [], []
    for indices in zip(first_indices, second_indices, strict=True):
        first, second = (
            np.frombuffer(contents[index], np.int8).reshape(_VIEW_LENGTH, -1).astype(np.float32)
            for index in indices
        )
        center = first[_MARGIN:-_MARGIN, _MARGIN:-_MARGIN]
        inset = _MARGIN - _MAX_SHIFT
        center_maps.append(_correlate(second[inset:-inset, inset:-inset], center))
        full_frame_correlations.append(_correlate(second, first).item())
    maps = np.array(center_maps)
    peaks = np.unravel_index(maps.reshape(len(maps), -1).argmax(1), maps.shape[1:])
    drift = np.abs(np.median(peaks, axis=1) - _MAX_SHIFT).max()
    if np.median(maps.max((1, 2))) >= _MIN_PAIR_CORRELATION:
        return bool(drift <= _MAX_DRIFT)
    # Swaying algae match weakly, but at the same shift in every pair, unlike chance matches.
    small_shifts = slice(_MAX_SHIFT - _MAX_DRIFT, _MAX_SHIFT + _MAX_DRIFT + 1)
    static_correlation = np.median(maps[:, small_shifts, small_shifts], axis=0).max()
    if len(maps) >= _MIN_STATIC_PAIR_COUNT and static_correlation >= _MIN_STATIC_CORRELATION:
        return True
    # The center may be open water.
    return bool(np.median(full_frame_correlations) >= _MIN_FULL_FRAME_CORRELATION)


def _correlate(image: NDArray[Any], template: NDArray[Any]) -> NDArray[Any]:
    """Return the normalized correlation at each shift, or zeros if an input has no texture."""
    correlations = cv2.matchTemplate(image, template, cv2.TM_CCOEFF_NORMED)
    return correlations * (min(image.std(), template.std()) > 1)
