import cv2
import numpy as np
import pytest
import yaml
from pycocotools import mask as coco_mask

from tests.helpers import (
    build_square_shape,
    compute_mask_iou,
    write_coco_dataset,
    write_labelme_sample,
    write_patch_dataset,
)
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.structures.masks import rasterize_segmentation
from uw_d2.utils.locking import lock_directory
from uw_d2.workflows.convert import convert_dataset

SIZE = (48, 64)
RADIUS = np.hypot(*np.mgrid[-24:24, -32:32])


def encode_bitmap(bitmap):
    return {"size": SIZE, "counts": coco_mask.encode(np.asfortranarray(bitmap))["counts"].decode()}


def convert_segmentation(directory, segmentation):
    """Return the original mask, the mask that is read back, and the row's normalized points."""
    write_coco_dataset(
        directory / "in/a.json", ["fish"], [[("fish", 0, {"segmentation": segmentation})]]
    )
    convert_dataset(directory / "in", directory / "out", "yolo")
    (sample,) = read_dataset(directory / "out").samples
    (instance,) = sample.instances
    points = np.loadtxt(directory / "out/labels/train/a0.txt")[1:].reshape(-1, 2)
    masks = (rasterize_segmentation(x, SIZE) for x in (segmentation, instance.segmentation))
    return *masks, points


@pytest.mark.parametrize(
    "segmentation",
    [
        pytest.param([[30, 5, 50, 20, 35, 40, 15, 25]], id="rotated rectangle"),
        pytest.param([[0, 0, 16, 0, 0, 17], [40, 30, 60, 30, 60, 47.5]], id="two parts"),
        pytest.param([[5, 5, 30, 5, 30, 30, 5, 30], [20, 20, 50, 20, 50, 40]], id="overlap"),
        pytest.param([[-40, 5, 30, 20, 20, 90]], id="outside"),
        pytest.param(encode_bitmap((RADIUS < 22) & (RADIUS > 9)), id="hole"),
        pytest.param(encode_bitmap((RADIUS < 23) & (RADIUS // 8 != 1)), id="part in hole"),
    ],
)
def test_mask_becomes_one_polygon_inside_image(tmp_path, segmentation):
    expected, actual, points = convert_segmentation(tmp_path, segmentation)
    assert compute_mask_iou(expected, actual) >= 0.98
    assert 0 <= points.min() <= points.max() <= 1
    # Ultralytics rasterizes with OpenCV. At 8 times the size, its one-pixel bridges are negligible.
    canvas = np.zeros(np.multiply(SIZE, 8), np.uint8)
    cv2.fillPoly(canvas, [np.int32(points * SIZE[::-1] * 8)], 1)
    assert compute_mask_iou(expected, canvas[4::8, 4::8]) >= 0.9


@pytest.mark.parametrize("seed", range(5))
def test_random_masks_with_parts_and_holes_survive_round_trip(tmp_path, seed):
    noise = cv2.resize(np.random.default_rng(seed).random((8, 10)), SIZE[::-1])
    expected, actual, _ = convert_segmentation(tmp_path, encode_bitmap(noise > 0.55))
    assert compute_mask_iou(expected, actual) >= 0.97


def test_boxes_negatives_splits_and_names_are_preserved(uw_d2, tmp_path):
    names = ["007", "no", "étoile: #1"]
    boxes = [(name, 20, {"segmentation": []}) for name in names]
    for seed, split in enumerate(["train", "val", "test"]):
        write_coco_dataset(tmp_path / f"in/{split}/a.json", names, [boxes[seed:], []], 2 * seed)
    assert not uw_d2("convert", tmp_path / "in", "-o", tmp_path / "out", "--to", "yolo")[0]
    assert yaml.safe_load((tmp_path / "out/data.yaml").read_bytes()) == {
        **{split: f"images/{split}" for split in ("train", "val", "test")},
        "task": "detect",
        "names": dict(enumerate(names)),
    }
    row = np.loadtxt(tmp_path / "out/labels/test/a0.txt")
    assert row == pytest.approx([2, 26 / 64, 16 / 48, 12 / 64, 12 / 48], abs=1e-6)
    assert (tmp_path / "out/labels/val/a1.txt").read_text() == ""
    for path in (tmp_path / "out", tmp_path / "out/data.yaml"):
        splits = read_dataset(path).splits
        assert {
            split: [[instance.label for instance in sample.instances] for sample in samples]
            for split, samples in splits.items()
        } == {"train": [names, []], "val": [names[1:], []], "test": [names[2:], []]}


def test_missing_val_split_is_the_one_that_training_derives(tmp_path):
    for index in range(10):
        write_labelme_sample(tmp_path / f"in/dive{index}/images/a", [build_square_shape()], index)
    summary = convert_dataset(tmp_path / "in", tmp_path / "out", "yolo")
    assert "held out" in summary.warnings[0]
    expected = {sample.image.read_bytes() for sample in read_dataset(tmp_path / "in").splits["val"]}
    assert {path.read_bytes() for path in (tmp_path / "out/images/val").iterdir()} == expected


def test_losses_are_reported_and_boxes_stay_boxes(tmp_path):
    fields = [{"score": 0.5}, {"segmentation": []}, {"iscrowd": 1}]
    write_coco_dataset(tmp_path / "in/a.json", ["fish"], [[("fish", 9, x) for x in fields]])
    warnings = "\n".join(convert_dataset(tmp_path / "in", tmp_path / "out", "yolo").warnings)
    for text in ("no val split", "are crowds", "have only a box", "are model-labelled"):
        assert text in warnings
    (sample,) = read_dataset(tmp_path / "out").samples
    assert [bool(instance.segmentation) for instance in sample.instances] == [True, False]


def test_class_masks_become_polygons(tmp_path):
    write_patch_dataset(tmp_path / "in", {"train": 1, "val": 1})
    convert_dataset(tmp_path / "in", tmp_path / "out", "yolo")
    assert read_dataset(tmp_path / "out").classes == ["sand", "water", "weed"]


@pytest.mark.parametrize("command", [("convert", "--to", "yolo"), ("label",)])
def test_locked_output_directory_is_refused(uw_d2, tmp_path, command):
    if command[0] == "label":
        pytest.importorskip("transformers")
    write_labelme_sample(tmp_path / "in/a", [build_square_shape(shape_type="rectangle")])
    with lock_directory(tmp_path / "out"):
        assert "is locked" in uw_d2(*command, tmp_path / "in", "-o", tmp_path / "out")[0]


def test_dataset_without_instances_is_refused(tmp_path):
    write_labelme_sample(tmp_path / "in/a", [])
    with pytest.raises(UserError, match="no class"):
        convert_dataset(tmp_path / "in", tmp_path / "out", "yolo")
