import os
import pickle
from functools import reduce
from pathlib import Path

import detectron2
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from detectron2.projects.deeplab import add_deeplab_config

from tests.helpers import SMALL_FW
from uw_d2 import Trainer, UserError, get_config, load_model
from uw_d2.checkpoint.loading import load_initial_weights
from uw_d2.checkpoint.metadata import ModelMetadata, Thresholds
from uw_d2.checkpoint.serialization import read_checkpoint
from uw_d2.config.loading import config_to_dict, set_classes

ZOO_CONFIG = "model_zoo/configs/COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_3x.yaml"


def load_initial_state(name, weights, classes, overrides=()):
    names = ["MODEL.CLASS_NAMES", classes, "MODEL.ROI_HEADS.NUM_CLASSES", len(classes)]
    cfg = get_config(name, [*overrides, *names, "MODEL.WEIGHTS", weights, "MODEL.DEVICE", "cpu"])
    model = Trainer.build_model(cfg)
    load_initial_weights(model, cfg, cfg.MODEL.WEIGHTS)
    return model.state_dict()


def find_changed_keys(state, original):
    return {key for key, value in state.items() if not torch.equal(value, original[key])}


def test_fw_coco_takes_all_but_the_class_layers_from_a_zoo_file(tmp_path):
    zoo_cfg = get_cfg()
    zoo_cfg.merge_from_file(str(Path(detectron2.__file__).parent / ZOO_CONFIG))
    zoo_cfg.MODEL.DEVICE = "cpu"
    state = {
        key: torch.rand_like(value) for key, value in build_model(zoo_cfg).state_dict().items()
    }
    arrays = {key: value.numpy() for key, value in state.items()}
    arrays["proposal_generator.anchor_generator.cell_anchors.4"] = torch.ones(3, 4).numpy()
    path = tmp_path / "model_final_f10217.pkl"
    path.write_bytes(pickle.dumps({"model": arrays, "__author__": "Detectron2 Model Zoo"}, 2))

    layers = ("box_predictor.cls_score", "box_predictor.bbox_pred", "mask_head.predictor")
    expected = {f"roi_heads.{layer}.{part}" for layer in layers for part in ("weight", "bias")}
    assert find_changed_keys(load_initial_state("fw_coco", path, ["a", "b"]), state) == expected
    fw_cfg = get_config("fw_coco")
    add_deeplab_config(zoo_cfg)
    assert (zoo_cfg.INPUT.FORMAT, zoo_cfg.MODEL.RESNETS) == (
        fw_cfg.INPUT.FORMAT,
        fw_cfg.MODEL.RESNETS,
    )
    assert zoo_cfg.MODEL.PIXEL_MEAN == fw_cfg.MODEL.PIXEL_MEAN
    assert zoo_cfg.MODEL.PIXEL_STD == fw_cfg.MODEL.PIXEL_STD


def test_file_with_only_a_backbone_starts_the_backbone(tmp_path):
    model = Trainer.build_model(get_config("fw", [*SMALL_FW, "MODEL.DEVICE", "cpu"]))
    state = {k: torch.rand_like(v) for k, v in model.backbone.bottom_up.state_dict().items()}
    torch.save(state | {"stem.fc.weight": torch.ones(2)}, tmp_path / "resnet.pth")
    loaded = load_initial_state("fw", tmp_path / "resnet.pth", ["a"], SMALL_FW)
    assert not find_changed_keys({key: loaded[f"backbone.bottom_up.{key}"] for key in state}, state)


def test_other_class_names_get_new_class_layers_even_at_the_same_count(trained, capsys):
    state = read_checkpoint(trained[0])["model"]
    trained_state = {key: value for key, value in state.items() if "num_batches" not in key}
    same = load_initial_state("fw", trained[0], ["sea cucumber", "starfish", "urchin"], SMALL_FW)
    assert not find_changed_keys(trained_state, same)
    other = load_initial_state("fw", trained[0], ["crab", "eel", "ray"], SMALL_FW)
    assert {key.split(".")[-2] for key in find_changed_keys(trained_state, other)} == {"cls_score"}
    assert "Kept: none. Newly initialized: crab, eel, ray." in capsys.readouterr().err


@pytest.mark.parametrize("classes", [["urchin", "crab", "sea cucumber", "starfish"], ["urchin"]])
def test_start_from_keeps_the_detections_of_classes_with_the_same_name(any_run, seabed, classes):
    run, results = any_run
    cfg = get_config(run / "config.yaml", ["OUTPUT_DIR", seabed.parent / "transferred"])
    set_classes(cfg, classes)
    model = Trainer.build_model(cfg)
    load_initial_weights(model, cfg, str(run))
    actual = Trainer.test(cfg, model)["segm"]["AP-urchin"]
    assert actual == pytest.approx(results["segm"]["AP-urchin"], abs=5)


@pytest.mark.parametrize("classes", [["c"], ["c", "new", "a"]])
def test_class_specific_box_and_mask_rows_move_with_their_class(tmp_path, classes):
    cfg = get_config("baseline", [*SMALL_FW, "MODEL.DEVICE", "cpu"])
    set_classes(cfg, ["a", "b", "c"])
    old = Trainer.build_model(cfg).state_dict()
    metadata = ModelMetadata(config_to_dict(cfg), frozenset(), Thresholds({}))
    torch.save({"model": old, "uw_d2": metadata.state_dict()}, tmp_path / "old.pth")
    new = load_initial_state("baseline", tmp_path / "old.pth", classes, SMALL_FW)
    layers = {"box_predictor.cls_score": 1, "box_predictor.bbox_pred": 4, "mask_head.predictor": 1}
    for layer, rows in layers.items():
        key = f"roi_heads.{layer}.weight"
        assert torch.equal(new[key][:rows], old[key][2 * rows : 3 * rows])
    key = "roi_heads.box_predictor.cls_score.weight"
    assert torch.equal(new[key][-1], old[key][-1])  # The background


def test_weights_of_another_architecture_are_refused(trained, tmp_path):
    with pytest.raises(UserError, match="does not fit"):
        load_initial_state("fw_mobilenet", trained[0], ["a"])
    torch.save({"model": {"unrelated": torch.ones(1)}}, tmp_path / "other.pth")
    with pytest.raises(UserError, match="is missing"):
        load_initial_state("fw", tmp_path / "other.pth", ["a"], SMALL_FW)


@pytest.mark.parametrize("name", ["model.pkl", "model.pth"])
def test_checkpoint_runs_no_code(tmp_path, name):
    class MakesDirectory:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (tmp_path / "model.pkl").write_bytes(pickle.dumps({"model": MakesDirectory()}))
    torch.save({"model": MakesDirectory()}, tmp_path / "model.pth")
    with pytest.raises(UserError, match="safely"):
        read_checkpoint(tmp_path / name)
    assert not (tmp_path / "ran").exists()


def test_newer_format_is_refused(trained, tmp_path):
    checkpoint = read_checkpoint(trained[0])
    checkpoint["uw_d2"]["format"] += 1
    torch.save(checkpoint, tmp_path / "future.pth")
    with pytest.raises(UserError, match="newer"):
        load_model(tmp_path / "future.pth")


def test_zoos_imagenet_file_loads_by_its_caffe2_names_and_only_as_bgr(tmp_path):
    backbone = Trainer.build_model(
        get_config("fw_coco", ["MODEL.DEVICE", "cpu"])
    ).backbone.bottom_up
    state = {k: torch.rand_like(v) for k, v in backbone.state_dict().items() if "running" not in k}
    renames = {
        "stem.conv1.norm": "res_conv1_bn",
        "stem.conv1.weight": "CONV1",
        "shortcut": "branch1",
    }
    renames |= {
        ".conv1": ".branch2a",
        ".conv2": ".branch2b",
        ".conv3": ".branch2c",
        "CONV1": "conv1_w",
    }
    renames |= {"norm": "bn", "bn.weight": "bn_s", "weight": "w", "bias": "b", ".": "_"}
    blobs = {
        reduce(lambda key, pair: key.replace(*pair), renames.items(), key): value.numpy()
        for key, value in state.items()
    }
    (tmp_path / "R-50.pkl").write_bytes(pickle.dumps(blobs))
    loaded = load_initial_state("fw_coco", tmp_path / "R-50.pkl", ["a"])
    assert not find_changed_keys({key: loaded[f"backbone.bottom_up.{key}"] for key in state}, state)
    with pytest.raises(UserError, match="BGR"):
        load_initial_state("fw", tmp_path / "R-50.pkl", ["a"])
