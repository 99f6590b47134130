"""Association of detections across frames: BoT-SORT with external camera motion estimates."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray
from supervision import Detections
from trackers import CMC, BIoU, BoTSORTTracker
from trackers.utils.state_representations import XYXYStateEstimator

from uw_d2.survey.frame_store import FrameDetection, Motion

_LOST_TRACK_TIMEOUT_SECONDS = 4
"""How long a track without detections can still be matched."""
_REFERENCE_FRAME_RATE = 30
"""The ``frame_rate`` at which ``trackers`` takes ``lost_track_buffer`` as a number of frames."""


class Tracker:
    """Tracks frames at ``sample_rate`` per second. Class-agnostic, since labels can flicker."""

    def __init__(self, sample_rate: float) -> None:
        self._unused_ids = count(1)
        self._tracker = BoTSORTTracker(
            lost_track_buffer=max(round(_LOST_TRACK_TIMEOUT_SECONDS * sample_rate), 3),
            frame_rate=_REFERENCE_FRAME_RATE,
            minimum_consecutive_frames=1,
            minimum_iou_threshold_first_assoc=0.15,
            instant_first_frame_activation=False,
            enable_cmc=False,
            state_estimator_class=XYXYStateEstimator,
            iou=BIoU(buffer_ratio=0.25),
        )

    def assign_ids(self, detections: Sequence[FrameDetection], motion: Motion | None) -> list[int]:
        """Advance by one frame, and return the track ID of each detection.

        Args:
            detections: The frame's detections.
            motion: The background's motion from the previous frame, if it is known.
        """
        if motion:
            CMC.apply_batch(np.array(motion), self._tracker.tracks)
        # A box clipped by the frame's edge has a spurious velocity, which makes a lost track drift.
        for track in self._tracker.tracks:
            if track.time_since_update:
                _get_kalman_velocity(track)[:] = 0
        boxes = np.array([detection.box for detection in detections]).reshape(-1, 4)
        tracked = self._tracker.update(Detections(boxes, class_id=np.arange(len(boxes))))
        # The library assigns an ID at a track's second detection, which would omit the first.
        new_tracks = [track for track in self._tracker.tracks if track.tracker_id < 0]
        for track in new_tracks:
            track.tracker_id = next(self._unused_ids)
        new_ids, track_ids = (track.tracker_id for track in new_tracks), [0] * len(boxes)
        for index, track_id in zip(tracked.class_id, tracked.tracker_id, strict=True):
            track_ids[index] = int(track_id) if track_id >= 0 else next(new_ids)
        return track_ids


def _get_kalman_velocity(track: Any) -> NDArray[Any]:
    """Return a writable view of the XYXY velocity of ``track``, in pixels per frame.

    ``trackers`` has no public API for it. This is the only use of ``state_estimator.kf.state``.
    """
    velocity: NDArray[Any] = track.state_estimator.kf.state[4:]
    return velocity
