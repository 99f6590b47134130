import json

import numpy as np
import pytest

from tests.helpers import SHARED, needs_real_data, run_python, save_image
from uw_d2 import load_model, read_image
from uw_d2.checkpoint.model_paths import SHIPPED_MODELS, find_model
from uw_d2.media.resize import resize_image
from uw_d2.workflows.evaluate import evaluate_model


@pytest.fixture(scope="module")
def images():
    return [read_image(path) for path in sorted((SHARED / "urpc/val").glob("*.jpg"))[::4]]


def test_shipped_models_are_small_and_not_shadowed_by_dataset_directory(tmp_path, monkeypatch):
    assert all(SHIPPED_MODELS[name].stat().st_size < 8e6 for name in ("urpc", "suim"))
    assert sum(path.stat().st_size for path in SHIPPED_MODELS.values()) < 25e6
    monkeypatch.chdir(tmp_path)
    (tmp_path / "urpc").mkdir()
    assert load_model("urpc").classes == ("echinus", "holothurian", "starfish")
    (tmp_path / "urpc/model_final.pth").touch()
    assert find_model("urpc").name == "model_final.pth"


@needs_real_data
def test_urpc_ap_matches_model_card():
    assert evaluate_model("urpc", SHARED / "urpc")["segm"]["AP"] == pytest.approx(36.1, abs=0.3)


@needs_real_data
def test_suim_miou_matches_model_card():
    metrics = evaluate_model("suim", SHARED / "suim", "test")["sem_seg"]
    assert metrics["mIoU"] == pytest.approx(67.8, abs=0.2)


@needs_real_data
@pytest.mark.parametrize("high_resolution", [(1080, 1920), (2160, 3840)])
def test_higher_resolution_gives_similar_counts(images, high_resolution):
    model = load_model("urpc")
    expected, actual = (
        sum(len(model(resize_image(image, size))) for image in images[::2])
        for size in ((360, 640), high_resolution)
    )
    assert actual == pytest.approx(expected, rel=0.15)


@needs_real_data
def test_50_megapixel_mosaic_is_counted_within_2_gb(images, tmp_path):
    model, indices = load_model("urpc"), np.arange(17 * 13).reshape(17, 13) % len(images)
    expected = np.array([len(model(image)) for image in images])[indices].sum()
    mosaic = save_image(
        tmp_path / "a.jpg",
        np.vstack([np.hstack([images[n] for n in row]) for row in indices]),
        quality=95,
    )
    code = "import atexit; from uw_d2.cli.app import main;"
    code += "atexit.register(lambda: print(open('/proc/self/status').read())); main()"
    process = run_python(
        "-c", code, "predict", "urpc", mosaic, "--scale", 1, "-o", tmp_path / "out"
    )
    annotations = json.loads((tmp_path / "out/predictions.json").read_text())["annotations"]
    assert len(annotations) == pytest.approx(expected, rel=0.15)
    assert len(annotations) > 1000
    assert int(process.stdout.partition("VmHWM:")[2].split()[0]) < 2e6
