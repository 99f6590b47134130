from functools import partial

from aod_training.training import find_images, measure_dehazing_gain, train_aod
from uw_d2.enhance.aod import apply_weights, load_weights


def test_short_training_produces_weights_that_dehaze_in_numba_kernel(seabed, tmp_path):
    train_aod([seabed / "train"], tmp_path / "aod.npz", steps=150)
    dehaze = partial(apply_weights, weights=load_weights(tmp_path / "aod.npz"))
    assert measure_dehazing_gain(dehaze, find_images(seabed / "val")) > 1
