import csv

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.lib.stride_tricks import sliding_window_view

from tests.helpers import SHARED, build_image, needs_real_data
from uw_d2.enhance import metrics, quality
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image

EXPECTED_METRICS = {
    "blue": (6.8916, 30.338, 8.2823, 0.3193, 0.4402, 2.8174),
    "bluegreen": (6.3269, 20.208, 2.1730, 0.3281, 0.4185, 2.5117),
    "green": (6.2019, 19.319, 2.3178, 0.3896, 0.3999, 2.3341),
}


@needs_real_data
@pytest.mark.parametrize("water_type", EXPECTED_METRICS)
def test_metrics_match_golden_values(water_type):
    values = quality(read_image(SHARED / f"enhance/golden/input/{water_type}.png"))
    del values["local_contrast"]
    assert tuple(values.values()) == pytest.approx(EXPECTED_METRICS[water_type], rel=1e-3)


@needs_real_data
def test_uciqe_b_matches_published_u45_values():
    (csv_path,) = (SHARED / "enhance/u45").glob("*.csv")
    rows = list(csv.DictReader(csv_path.read_text().splitlines()))
    actual = [metrics.uciqe(read_image(csv_path.parent / row["file"]), "B") for row in rows]
    assert actual == pytest.approx([float(row["uciqe"]) for row in rows], abs=0.02)


def test_metrics_of_ramp_match_closed_form():
    ramp = np.tile(np.arange(0, 256, 4, dtype=np.uint8)[:, None], (10, 1, 3))
    values = quality(ramp, ramp + 2)
    assert (values["entropy"], values["local_contrast"]) == pytest.approx((6, 4))
    assert values["rms_contrast"] == pytest.approx(4 * np.sqrt((64**2 - 1) / 12))
    assert values["average_gradient"] == pytest.approx(4 / np.sqrt(2))
    assert values["psnr"] == pytest.approx(20 * np.log10(255 / 2))


def test_uciqe_a_matches_formula_on_opencv_lab():
    lightness, a, b = cv2.split(
        cv2.cvtColor(build_image() / np.float32(255), cv2.COLOR_RGB2Lab) / 100
    )
    chroma, (low, high) = np.hypot(a, b), np.percentile(lightness, [1, 99])
    expected = 0.4680 * chroma.std() + 0.2745 * (high - low) + 0.2576 * (chroma / lightness).mean()
    assert metrics.uciqe(build_image()) == pytest.approx(expected, rel=0.005)


def test_ssim_matches_definition():
    first, second = build_image(), build_image() // 2 + build_image(1) // 3
    gaussian = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    weights = np.outer(gaussian, gaussian) / gaussian.sum() ** 2
    x, y = (sliding_window_view(image / 1, (11, 11), (0, 1)) for image in (first, second))

    def compute_mean(windows):
        return (windows * weights).sum((-1, -2), keepdims=True)

    dx, dy, c1, c2 = x - compute_mean(x), y - compute_mean(y), (0.01 * 255) ** 2, (0.03 * 255) ** 2
    luminance = (2 * compute_mean(x) * compute_mean(y) + c1) / (
        compute_mean(x) ** 2 + compute_mean(y) ** 2 + c1
    )
    structure = (2 * compute_mean(dx * dy) + c2) / (compute_mean(dx**2) + compute_mean(dy**2) + c2)
    assert metrics.ssim(first, second) == pytest.approx((luminance * structure).mean(), abs=1e-5)
    with pytest.raises(UserError, match="64x48 pixels, but its reference is 64x47"):
        metrics.ssim(first, second[1:])


@pytest.mark.filterwarnings("error")
@given(arrays(np.uint8, st.tuples(st.integers(1, 25), st.integers(1, 25), st.just(3))))
def test_every_metric_is_finite(rgb):
    values = quality(rgb[::-1], rgb[::-1])
    assert np.isfinite(list(values.values())).all()
    assert (values["psnr"], values["ssim"]) == pytest.approx((100, 1), abs=1e-4)
