import json
import math
import shutil

import pytest
import torch
from detectron2.data.datasets import register_coco_instances
from detectron2.structures import Boxes, Instances
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.helpers import build_square_shape, write_coco_dataset, write_labelme_sample
from uw_d2 import UserError, get_config, register_dataset
from uw_d2.checkpoint.metadata import ModelMetadata, Thresholds
from uw_d2.cli.metrics_output import print_metrics
from uw_d2.data.catalog import get_samples
from uw_d2.engine.data_preparation import prepare_evaluation
from uw_d2.evaluation.instance_evaluation import InstanceEvaluator
from uw_d2.utils.file_io import hash_file


def build_evaluation_cfg(name, classes, seen=(), overrides=()):
    cfg = get_config("fw", ["DATASETS.TEST", (name,), "MODEL.CLASS_NAMES", classes, *overrides])
    return prepare_evaluation(cfg, ModelMetadata({}, frozenset(seen), Thresholds({})))


def evaluate_squares(
    name, classes, squares, image_id=1, size=(48, 64), overrides=(), output_directory=None
):
    """Score detections given as (class index, x, y, side), most confident first."""
    masks = torch.zeros(len(squares), *size, dtype=torch.bool)
    for mask, (_, x, y, length) in zip(masks, squares, strict=True):
        mask[y : y + length, x : x + length] = True
    predicted = Instances(
        size,
        pred_boxes=Boxes(torch.tensor([[x, y, x + s, y + s] for _, x, y, s in squares])),
        pred_classes=torch.tensor([entry[0] for entry in squares]),
        scores=torch.linspace(1, 0.5, len(squares)),
        pred_masks=masks,
    )
    evaluator = InstanceEvaluator(
        build_evaluation_cfg(name, classes, (), overrides), name, output_directory
    )
    evaluator.reset()
    evaluator.process([{"image_id": image_id}], [{"instances": predicted}])
    return evaluator.evaluate() | evaluator.get_details()


def register_shapes(directory, shapes, size=(48, 64)):
    write_labelme_sample(directory / "val" / "a", shapes, size=size)
    return register_dataset("scored", directory)[0]


def test_coco_dataset_with_other_ids_is_matched_by_name(tmp_path):
    path = write_coco_dataset(
        tmp_path / "a.json", ["eel", "fish"], [[("fish", 0, {}), ("eel", 30, {})]]
    )
    register_coco_instances("other_order", {}, str(path), str(tmp_path))
    predicted = [(0, 0, 10, 12), (2, 30, 10, 12)]
    results = evaluate_squares("other_order", ["fish", "crab", "eel"], predicted, image_id=0)
    assert results["segm"]["AP"] == results["bbox"]["AP-eel"] == pytest.approx(100)
    assert math.isnan(results["segm"]["AP-crab"])


def test_detection_limit_is_raised_and_printed_unless_it_is_explicit(tmp_path, capsys):
    grid = [(x, y) for x in range(0, 150, 10) for y in range(0, 100, 10)]
    name = register_shapes(
        tmp_path, [build_square_shape(x=x, y=y, side=8) for x, y in grid], (100, 150)
    )
    squares = [(0, x, y, 8) for x, y in grid]
    results = evaluate_squares(name, ["fish"], squares, size=(100, 150))
    assert results["segm"]["AP"] == pytest.approx(100)
    print_metrics(results)
    assert "up to 225 detections per image" in capsys.readouterr().out

    overrides = ["TEST.DETECTIONS_PER_IMAGE", 100]
    results = evaluate_squares(name, ["fish"], squares, size=(100, 150), overrides=overrides)
    assert results["segm"]["AP"] == pytest.approx(100 * 67 / 101)  # Recall stops at two thirds.
    print_metrics(results)
    assert "detections per image" not in capsys.readouterr().out


@pytest.mark.parametrize("is_registered_by_detectron2", [True, False])
def test_results_equal_pycocotools_on_the_users_own_file(tmp_path, is_registered_by_detectron2):
    """Its areas and boxes differ from its masks', and its ids from ours."""
    declared = [
        ("fish", 0, {"area": 2000, "id": 5}),
        ("eel", 30, {"bbox": [29, 8, 15, 15], "id": 6}),
    ]
    path = write_coco_dataset(
        tmp_path / "data/val.json", ["unused", "fish", "eel"], [declared], seed=3
    )
    if is_registered_by_detectron2:
        register_coco_instances(name := "declared", {}, str(path), str(path.parent))
    else:
        (name,) = register_dataset("declared", path.parent)
    squares = [(1, 1, 10, 12), (0, 30, 10, 12), (1, 45, 30, 9)]
    results = evaluate_squares(
        name, ["eel", "fish", "unused"], squares, 0, output_directory=tmp_path
    )

    labels = COCO(path)
    for task in ("bbox", "segm"):
        entries = json.loads((tmp_path / "coco_instances_results.json").read_text())
        if task == "segm":  # So that a detection's area is its mask's, as in COCOEvaluator.
            entries = [{key: x[key] for key in x if key != "bbox"} for x in entries]
        evaluation = COCOeval(labels, labels.loadRes(entries), task)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        actual = [results[task][key] for key in ("AP", "AP50", "AP75", "APs", "APm", "AR")]
        assert actual == pytest.approx(100 * evaluation.stats[[0, 1, 2, 3, 4, 8]])
        assert 0 < results[task]["APm"] < 100


def test_box_only_instance_counts_only_for_box_ap(tmp_path):
    box = {"label": "fish", "shape_type": "rectangle", "points": [[40, 10], [60, 30]]}
    name = register_shapes(tmp_path, [build_square_shape(), box])
    missed = evaluate_squares(name, ["fish"], [(0, 10, 10, 20)])
    assert (missed["bbox"]["AP"], missed["segm"]["AP"]) == pytest.approx((50.5, 100), abs=0.1)
    both = evaluate_squares(name, ["fish"], [(0, 40, 10, 20), (0, 10, 10, 20)])
    assert (both["bbox"]["AP"], both["segm"]["AP"]) == pytest.approx((100, 100))


def test_detection_in_an_ignored_region_is_no_false_positive(tmp_path):
    name = register_shapes(tmp_path, [build_square_shape(), build_square_shape("__ignore__", x=40)])
    results = evaluate_squares(name, ["fish"], [(0, 42, 12, 9), (0, 10, 10, 20)])
    assert results["segm"]["AP"] == pytest.approx(100)


def test_no_detections_give_zero_ap(tmp_path):
    results = evaluate_squares(register_shapes(tmp_path, [build_square_shape()]), ["fish"], [])
    assert results["segm"]["AP"] == results["bbox"]["AP"] == 0


def test_new_labels_are_used_at_once(tmp_path):
    for x, expected in ((10, 100), (40, 0)):
        results = evaluate_squares(
            register_shapes(tmp_path, [build_square_shape(x=x)]), ["fish"], [(0, 10, 10, 20)]
        )
        assert results["segm"]["AP"] == pytest.approx(expected)


def test_classes_that_the_model_lacks_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"has eel.*classes are fish"):
        build_evaluation_cfg(register_shapes(tmp_path, [build_square_shape("eel")]), ["fish"])


def test_training_images_are_not_scored_under_any_name(tmp_path):
    write_labelme_sample(tmp_path / "val" / "b", [build_square_shape()], seed=1)
    name = register_shapes(tmp_path, [build_square_shape()])
    copy = shutil.copy(tmp_path / "val" / "a.png", tmp_path / "trained_on")
    cfg = build_evaluation_cfg(name, ["fish"], seen=[hash_file(copy)])
    assert [entry.image.name for entry in get_samples(cfg.DATASETS.TEST[0]).values()] == ["b.png"]


def test_recall_is_the_fraction_of_detected_instances(tmp_path):
    name = register_shapes(tmp_path, [build_square_shape(), build_square_shape(x=40)])
    assert evaluate_squares(name, ["fish"], [(0, 10, 10, 20)])["segm"]["AR"] == pytest.approx(50)


def test_transparent_pixels_are_in_no_instance_metric(tmp_path):
    name = register_shapes(tmp_path, [build_square_shape(), build_square_shape(x=40)])
    image = Image.open(tmp_path / "val" / "a.png").convert("RGBA")
    image.paste((0, 0, 0, 0), (35, 0, *image.size))
    image.save(tmp_path / "val" / "a.png")
    results = evaluate_squares(name, ["fish"], [(0, 38, 36, 10), (0, 10, 10, 20)])
    assert (results["segm"]["AP50"], results["bbox"]["AP50"]) == pytest.approx((100, 100))
