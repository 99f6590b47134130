import json

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor

from tests.helpers import SMALL_FW, run_python
from uw_d2 import Trainer, UserError, add_uw_config, get_config, load_model, read_image
from uw_d2.checkpoint.loading import restore_model

DETECTRON2_SCRIPT = """
import json, sys
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import get_cfg
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import COCOEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from uw_d2 import add_uw_config

cfg = get_cfg()
add_uw_config(cfg)
cfg.merge_from_file(sys.argv[1] + "/config.yaml")
model = build_model(cfg)
DetectionCheckpointer(model).load(sys.argv[1] + "/model_final.pth")
evaluator = COCOEvaluator("seabed_val")
results = inference_on_dataset(model, build_detection_test_loader(cfg, "seabed_val"), evaluator)
print(json.dumps(results))
"""


def test_detectron2_loader_and_evaluator_give_same_metrics(any_run, seabed):
    run_directory, results = any_run
    process = run_python(
        "-c", DETECTRON2_SCRIPT, run_directory, env={"DETECTRON2_DATASETS": str(seabed.parent)}
    )
    assert "Traceback" not in process.stderr
    actual = json.loads(process.stdout.splitlines()[-1])
    for task in ("bbox", "segm"):
        expected = {key: value for key, value in results[task].items() if key != "AR"}
        assert actual[task] == pytest.approx(expected, nan_ok=True)


def test_default_predictor_gives_same_detections(any_run, seabed):
    run = any_run[0]
    cfg = get_cfg()
    add_uw_config(cfg)
    cfg.merge_from_file(str(run / "config.yaml"))
    cfg.MODEL.WEIGHTS = str(run / "model_final.pth")
    cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.3
    rgb = read_image(seabed / "val/val_000.jpg")
    expected = DefaultPredictor(cfg)(rgb[..., ::-1])["instances"].to("cpu")
    actual = load_model(run, threshold=0.3)(rgb)
    assert len(actual) == len(expected) > 0
    assert [x.label for x in actual] == [actual.classes[index] for index in expected.pred_classes]
    torch.testing.assert_close(torch.tensor([x.box for x in actual]), expected.pred_boxes.tensor)
    assert np.array_equal([x.mask.to_array(actual.size) for x in actual], expected.pred_masks)


def test_detection_limit_does_not_truncate_count(any_run, seabed):
    mosaic = np.tile(read_image(seabed / "val/val_000.jpg"), (7, 7, 1))
    overrides = ["INPUT.MIN_SIZE_TEST", 7 * 192, "INPUT.MAX_SIZE_TEST", 4000]
    assert len(load_model(any_run[0], overrides=overrides)(mosaic)) > 100


@pytest.mark.parametrize("size", [(1, 1), (1, 3000), (500, 7)])
def test_blank_image_of_extreme_size_has_no_detections(any_run, size):
    prediction = load_model(any_run[0], threshold=0.9)(np.zeros((*size, 3), np.uint8))
    assert (prediction.size, sum(prediction.counts().values())) == (size, 0)


def test_invalid_model_file_raises_user_error(trained, tmp_path):
    (tmp_path / "truncated.pth").write_bytes((trained[0] / "model_final.pth").read_bytes()[:9999])
    torch.save({"model": {}}, tmp_path / "detectron2.pth")
    cases = [
        ("truncated.pth", "damaged"),
        ("detectron2.pth", "not written"),
        ("missing", "No model"),
    ]
    for name, expected_message in cases:
        with pytest.raises(UserError, match=expected_message):
            load_model(tmp_path / name)


def test_default_predictor_rejects_weights_for_other_classes(trained):
    cfg = get_config("fw", [*SMALL_FW, "MODEL.WEIGHTS", trained[0] / "model_final.pth"])
    with pytest.raises(UserError, match="cls_score"):
        DefaultPredictor(cfg)(np.zeros((64, 64, 3), np.uint8))


def read_mixed_images(directory):
    """Return several images of equal size, one of another size, and one that is tiled."""
    images = list(map(read_image, sorted(directory.glob("*.[jp][pn]g"))[:3]))
    return [images[0][:100, :70], *images, np.tile(images[0], (3, 3, 1)), images[1] * 0]


def test_batch_detections_match_single_calls(any_run, seabed):
    model = load_model(any_run[0], overrides=["MODEL.PRECISION", "fp32"])
    images = read_mixed_images(seabed / "val")
    predictions = model.predict_batch(iter(images))
    assert sum(map(len, predictions)) > 10 and model.predict_batch([]) == []
    for actual, expected in zip(predictions, map(model, images), strict=True):
        assert (actual.size, actual.tile_count) == (expected.size, expected.tile_count)
        for first, second in zip(actual, expected, strict=True):
            assert (first.label, first.box) == (second.label, pytest.approx(second.box, abs=0.01))
            assert first.mask.area == pytest.approx(second.mask.area, abs=2)


def test_batch_class_maps_match_single_calls(semantic):
    model = load_model(semantic[0], overrides=["MODEL.PRECISION", "fp32"])
    images = read_mixed_images(semantic[2] / "val/images")
    for actual, expected in zip(model.predict_batch(images), map(model, images), strict=True):
        assert np.mean(actual.indices == expected.indices) > 0.999


def test_validation_never_holds_full_size_masks(any_run, seabed, tmp_path):
    cfg = get_config(any_run[0] / "config.yaml", ["OUTPUT_DIR", tmp_path])
    model, outputs = restore_model(any_run[0])[0], []
    model.register_forward_hook(lambda *call: outputs.extend(x["instances"] for x in call[2]))
    assert Trainer.test(cfg, model)["segm"]["AP"] == pytest.approx(any_run[1]["segm"]["AP"])
    assert not model.training and not any(x.has("pred_masks") for x in outputs)
    assert max(x.pred_mask_probabilities.shape[1] for x in outputs) <= 32
