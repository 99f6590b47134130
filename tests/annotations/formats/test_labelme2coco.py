"""Tests against the labelme2coco package: the reference for polygons, whose output must load."""

import json

import labelme2coco
import numpy as np
import pytest
from pycocotools.coco import COCO

from tests.helpers import build_square_shape, write_labelme_sample
from uw_d2.annotations.reader import read_dataset
from uw_d2.structures.masks import rasterize_segmentation


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def build_star_shape(rng):
    """The vertices are integers, since labelme2coco truncates coordinates."""
    angles = (np.arange(7) + 0.5 * rng.random(7)) * 2 * np.pi / 7
    rays = np.column_stack((np.cos(angles), np.sin(angles))) * rng.uniform(6, 14, (7, 1))
    points = (rng.uniform(15, 33, 2) + rays).round().tolist()
    return {"label": str(rng.choice(["eel", "crab"])), "points": points, "shape_type": "polygon"}


def test_polygons_match_labelme2coco_pixel_for_pixel(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(12):
        write_labelme_sample(
            tmp_path / "reef" / f"{index:02d}", [build_star_shape(rng) for _ in range(3)], index
        )
    labelme2coco.convert("reef")
    reference = COCO("runs/labelme2coco/dataset.json")
    for source in ("reef", "runs/labelme2coco"):
        samples = read_dataset(source, derive_validation=False).samples
        for sample, image_id in zip(samples, reference.imgs, strict=True):
            assert sample.image.resolve() == tmp_path / reference.imgs[image_id]["file_name"]
            for actual, expected in zip(
                sample.instances, reference.imgToAnns[image_id], strict=True
            ):
                assert actual.label == reference.cats[expected["category_id"]]["name"]
                assert (
                    rasterize_segmentation(actual.segmentation, sample.size)
                    == reference.annToMask(expected)
                ).all()


def test_separately_converted_splits_keep_classes(tmp_path):
    for split, labels in {"train": ["eel", "crab"], "val": ["crab", "eel"]}.items():
        write_labelme_sample(
            tmp_path / split / "a",
            [build_square_shape(label, side=4 * len(label)) for label in labels],
            len(split),
        )
        labelme2coco.convert(split, f"deep/down/coco/{split}")
    for name, (sample,) in read_dataset("deep/down/coco").splits.items():
        assert sample.image.parent.name == name
        assert {instance.label: instance.area for instance in sample.instances} == {
            "eel": 144,
            "crab": 256,
        }


def test_rectangles_become_boxes_and_lines_and_points_are_skipped(tmp_path):
    rng = np.random.default_rng(0)
    shapes = [("rectangle", [[30, 30], [10, 5]]), ("point", [[10.3, 30.7]])]
    shapes += [("line", rng.uniform(0, 48, (2, 2)).tolist()) for _ in range(400)]
    write_labelme_sample(
        tmp_path / "reef/a",
        [
            {"label": shape_type, "shape_type": shape_type, "points": points}
            for shape_type, points in shapes
        ],
    )
    labelme2coco.convert("reef", "coco")
    (box,) = read_dataset("coco").samples[0].instances
    assert (box.box, box.segmentation) == ((10, 5, 30, 30), None)


def test_stale_windows_path_resolves_to_image_next_to_labels(tmp_path):
    write_labelme_sample(tmp_path / "reef/a", [build_square_shape()], imagePath="..\\old\\a.png")
    labelme2coco.convert("reef", "coco")
    assert (
        ".." in json.loads((tmp_path / "coco/dataset.json").read_text())["images"][0]["file_name"]
    )
    assert read_dataset("coco").samples[0].image == tmp_path / "reef/a.png"
