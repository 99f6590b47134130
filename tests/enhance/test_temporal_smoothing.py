import numpy as np
import pytest

from tests.helpers import build_image
from uw_d2.enhance import VideoEnhancer, enhance

BACKGROUND = (build_image(size=(96, 128)) * (0.2, 0.4, 0.4) + (10, 80, 70)).astype(np.uint8)
PIPELINES = ["clear", "uie", "wac", "lac", "msrcr", "icm", "rghs", "ucm", "clahe"]


def measure_flicker(method, smoothing):
    """Return the mean frame difference in a static region while a bright object toggles."""
    with_object = BACKGROUND.copy()
    with_object[:40, :40] = 250, 220, 180
    enhancer = VideoEnhancer(method, smoothing)
    # In CLAHE, the object affects only the adjacent tiles.
    static_region = np.s_[41:48, :40] if method == "clahe" else np.s_[72:, 80:]
    frames = [
        enhancer([BACKGROUND, with_object][index % 2], index / 25)[static_region]
        for index in range(40)
    ]
    return np.abs(np.diff(np.array(frames[-10:], float), axis=0).mean((1, 2))).mean()


@pytest.mark.parametrize("method", PIPELINES)
def test_smoothing_reduces_flicker_from_transient_object(method):
    assert measure_flicker(method, 1) < 0.25 * measure_flicker(method, 0)


@pytest.mark.parametrize("method", PIPELINES)
def test_static_frames_and_frame_after_cut_match_single_image_result(method):
    enhancer, cut_frame = VideoEnhancer(method), build_image(5, (96, 128)) // 2
    for index, frame in enumerate([BACKGROUND, BACKGROUND, cut_frame]):
        assert np.abs(enhancer(frame, index / 25) - enhance(frame, method).astype(int)).mean() < 0.1


def test_decay_is_independent_of_frame_rate():
    def measure_red_after_one_second(frame_rate):
        enhancer = VideoEnhancer("white_balance")
        for index in range(5 * frame_rate + 1):
            result = enhancer(
                np.uint8([[[100 + 20 * (index > 4 * frame_rate), 100, 100]]]), index / frame_rate
            )
        return result[0, 0, 0]

    assert (
        measure_red_after_one_second(5)
        == measure_red_after_one_second(60)
        == pytest.approx(100 + 20 / np.e, abs=1)
    )
