from functools import partial

import numpy as np
import pytest

from reference.enhancers import run_aod_net
from tests.helpers import SHARED, build_image, needs_real_data
from uw_d2.enhance import enhance
from uw_d2.enhance.aod import aod, load_weights

pytest.importorskip("torch")
from aod_training.training import find_images, measure_brightness_ratios, measure_dehazing_gain


@pytest.mark.parametrize("size", [(1, 1), (5, 700), (97, 321), (200, 33)])
def test_kernel_matches_reference_network_across_tiles(size):
    rgb = build_image(size=size) // 2 + 100
    assert np.abs(aod(rgb) - run_aod_net(rgb)).max() <= 0.51
    assert sum(array.size for array in load_weights()) == 1761


@pytest.mark.parametrize("color", [(40, 140, 110), (30, 90, 160), (120, 120, 120)])
def test_constant_image_has_no_border_artifact(color):
    result = aod(np.full((40, 50, 3), color, np.uint8))
    assert not np.ptp(result, axis=(0, 1)).any()


@needs_real_data
def test_shipped_weights_gain_four_decibels_on_held_out_hazy_images():
    assert (
        measure_dehazing_gain(aod, find_images(SHARED / "suim/val/images"), samples_per_image=1)
        >= 4
    )


@needs_real_data
@pytest.mark.parametrize("method", ["aod", "lac"])
def test_dehazing_preserves_brightness_of_underwater_images(method):
    image_paths = find_images(SHARED / "urpc/val")[::3]
    assert np.mean(measure_brightness_ratios(partial(enhance, method=method), image_paths)) > 0.85


@pytest.mark.parametrize("level", [40, 100, 160])
def test_dehaze_increases_contrast_and_preserves_brightness(level):
    hazy = build_image() // 6 + np.uint8(level)
    result = enhance(hazy, "dehaze")
    assert result.mean() == pytest.approx(hazy.mean(), rel=0.1)
    assert result.std() > hazy.std()
