import json

import numpy as np
import onnx
import pytest
import torch

from tests.helpers import (
    SMALL_FW,
    build_square_shape,
    compute_mask_iou,
    run_python,
    write_labelme_sample,
)
from uw_d2 import Trainer, UserError, get_config, load_model, read_image
from uw_d2.checkpoint.loading import load_state_strictly
from uw_d2.checkpoint.metadata import ModelMetadata, Thresholds
from uw_d2.checkpoint.serialization import read_checkpoint, write_checkpoint
from uw_d2.config.loading import config_to_dict
from uw_d2.modeling.meta_arch.one_stage import RealtimeSegmenter
from uw_d2.workflows.evaluate import evaluate_model
from uw_d2.workflows.export import export_model


@pytest.fixture(scope="module")
def exported(any_run, tmp_path_factory):
    run, results = any_run
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    export_model(run, path)
    return path, run, results


def test_export_matches_checkpoint_detections(exported, seabed):
    path, run, _ = exported
    models = load_model(path), load_model(run, overrides=["MODEL.PRECISION", "fp32"])
    assert models[0].thresholds == models[1].thresholds
    rgb = read_image(seabed / "val/val_000.jpg")
    for image in (rgb, rgb[:150, :101], np.tile(rgb, (2, 3, 1))):
        actual, expected = (model(image) for model in models)
        assert actual.counts() == expected.counts()
        assert len(actual)
        for first, second in zip(actual, expected, strict=True):
            assert first.box == pytest.approx(second.box, abs=0.01)
            assert (
                compute_mask_iou(
                    first.mask.to_array(actual.size), second.mask.to_array(actual.size)
                )
                > 0.99
            )


def test_export_matches_checkpoint_ap_and_contains_no_local_path(exported, seabed):
    path, run, _ = exported
    expected = evaluate_model(run, seabed, overrides=["MODEL.PRECISION", "fp32"])
    assert evaluate_model(path, seabed)["segm"]["AP"] == pytest.approx(
        expected["segm"]["AP"], abs=0.1
    )
    onnx.checker.check_model(path)
    assert str(run.parent).encode() not in path.read_bytes()


def test_evaluating_export_accepts_explicit_detection_limit(exported, seabed):
    results = evaluate_model(exported[0], seabed, overrides=["TEST.DETECTIONS_PER_IMAGE", 1])
    assert results["protocol"]["detections_per_image"] == 1
    assert sum(x["found"] for x in results["counts"]["classes"].values()) <= 6


def test_predicting_with_export_imports_neither_torch_nor_detectron2(exported, seabed, tmp_path):
    code = "import sys; sys.modules.update(detectron2=None, torch=None, onnx=None);"
    code += "from uw_d2.cli.app import main; main()"
    process = run_python("-c", code, "predict", exported[0], seabed / "val", "-o", tmp_path)
    assert process.returncode == 0, process.stderr
    assert json.loads((tmp_path / "predictions.json").read_text())["annotations"]


def test_export_can_be_fine_tuned(uw_d2, exported, tmp_path):
    path, run, _ = exported
    for n in range(10):
        write_labelme_sample(tmp_path / "data" / f"dive{n}_1", [build_square_shape("crab")], seed=n)
    options = "--start-from", path, "SOLVER.MAX_ITER", 1, "SOLVER.BASE_LR", 0
    assert not uw_d2("train", tmp_path / "data", "-o", tmp_path / "run", *options)[0]
    before, after = (read_checkpoint(source)["model"] for source in (run, tmp_path / "run"))
    kernel_keys = [key for key, value in before.items() if value.ndim == 4]
    assert all(torch.equal(before[key], after[key]) for key in kernel_keys)


def write_untrained_checkpoint(name, overrides, path):
    torch.manual_seed(0)
    class_names = ["MODEL.CLASS_NAMES", ["a", "b"]]
    cfg = get_config(name, [*overrides, *class_names, "MODEL.ROI_HEADS.NUM_CLASSES", 2])
    model = Trainer.build_model(cfg)
    with torch.no_grad():  # Otherwise all scores would tie.
        for layer in model.get_class_layers():
            layer.weight.normal_(std=0.2)
    metadata = ModelMetadata(config_to_dict(cfg), frozenset(), Thresholds.from_value(["a", "b"]))
    write_checkpoint(path, {"model": model.state_dict(), "uw_d2": metadata.state_dict()})
    return model


FEW_PROPOSALS = ["MODEL.RPN.POST_NMS_TOPK_TEST", 50, "MODEL.PIXEL_STD", [255.0] * 3]


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("accurate", ["MODEL.DINO.DEPTH", 0.25]),
        ("fw_mobilenet", FEW_PROPOSALS),
        (
            "fw_coco",
            [
                *SMALL_FW,
                *FEW_PROPOSALS,
                "MODEL.ROI_MASK_HEAD.CONV_DIM",
                16,
                "MODEL.FPN.OUT_CHANNELS",
                16,
            ],
        ),
    ],
)
def test_every_architecture_exports_with_all_weights(name, overrides, tmp_path):
    model = write_untrained_checkpoint(name, overrides, tmp_path / "model.pth")
    assert export_model(tmp_path / "model.pth", tmp_path / "model.onnx") == 9
    load_state_strictly(model, read_checkpoint(tmp_path / "model.onnx")["model"], name)


def test_export_rejects_untraceable_control_flow(realtime, tmp_path, monkeypatch):
    detect = RealtimeSegmenter.detect

    def detect_with_size_branch(self, image, thresholds, limit):
        return detect(self, image if int(image.shape[1]) < 200 else image // 2, thresholds, limit)

    monkeypatch.setattr(RealtimeSegmenter, "detect", detect_with_size_branch)
    with pytest.raises(UserError, match="differs from PyTorch"):
        export_model(realtime[0], tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_invalid_export_files_and_arguments_raise_user_error(exported, tmp_path):
    path, run, _ = exported
    (tmp_path / "truncated.onnx").write_bytes(path.read_bytes()[:9999])
    foreign = onnx.load(path)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    for function, expected_message in [
        (lambda: export_model(run, path), "new .onnx file"),
        (lambda: load_model(tmp_path / "truncated.onnx"), "damaged"),
        (lambda: load_model(tmp_path / "foreign.onnx"), "not written by uw_d2"),
        (lambda: load_model(path, overrides=["INPUT.ENHANCER", "lac"]), "fixed"),
        (lambda: load_model(path, scale=-1), "scale"),
    ]:
        with pytest.raises(UserError, match=expected_message):
            function()
