import numpy as np
import pytest

from uw_d2.survey.frame_store import FrameDetection
from uw_d2.survey.tracking import Tracker, _get_kalman_velocity


def test_state_estimator_kf_state_holds_writable_velocity():
    """`_get_kalman_velocity` depends on this private attribute of `trackers`."""
    tracker = Tracker(sample_rate=5)
    for left in range(0, 100, 5):
        detection = FrameDetection("fish", 0.9, (left, 0, left + 40, 40), 1600, [])
        assert tracker.assign_ids([detection], None) == [1]
    (track,) = tracker._tracker.tracks
    velocity = _get_kalman_velocity(track)
    assert np.shares_memory(velocity, track.state_estimator.kf.state)
    assert velocity.ravel() == pytest.approx([5, 0, 5, 0], abs=0.5)

    for _ in range(2):
        tracker.assign_ids([], None)
    assert not _get_kalman_velocity(track).any()
