import json

import numpy as np
import pytest
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.data.datasets import load_coco_json, register_coco_instances
from detectron2.data.detection_utils import read_image
from PIL import Image

from tests.helpers import (
    build_image,
    build_square_shape,
    save_image,
    write_coco_dataset,
    write_labelme_sample,
    write_text,
)
from uw_d2 import UserError, register_dataset
from uw_d2.annotations.formats.coco import BOX_ONLY
from uw_d2.data.catalog import get_samples, register_view
from uw_d2.structures.masks import build_rectangle_polygon, convert_to_rle


def test_detectron2_catalogs_resolve_directories_under_datasets_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    write_labelme_sample(
        tmp_path / "my_reef/train/a", [build_square_shape("fish"), build_square_shape("eel")]
    )
    write_labelme_sample(tmp_path / "my_reef/val/b", [build_square_shape("fish")], seed=1)
    write_labelme_sample(tmp_path / "my_reef/val/water", [], seed=2)
    assert MetadataCatalog.get("my_reef_val").thing_classes == ["eel", "fish"]
    records = DatasetCatalog.get("my_reef_val")
    assert [
        [annotation["category_id"] for annotation in record["annotations"]] for record in records
    ] == [[1], []]


def test_user_can_register_name_of_directory_under_datasets_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    path = write_coco_dataset(tmp_path / "custom/a.json", ["x"], [[("x", 0, {})]])
    register_coco_instances("python_registered_train", {}, str(path), str(path.parent))
    assert get_samples("python_registered_train")[0].instances[0].box == (0, 10, 12, 22)


def test_missing_dataset_error_names_searched_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", str(tmp_path))
    with pytest.raises(UserError, match=f"{tmp_path}/missing.*DETECTRON2_DATASETS"):
        get_samples("missing_train")


def test_registering_again_reloads_annotations(tmp_path):
    for label in ("fish", "eel"):
        write_labelme_sample(tmp_path / "a", [build_square_shape(label)])
        register_dataset("reloaded", tmp_path)
        assert MetadataCatalog.get("reloaded_train").thing_classes == [label]


def test_16_bit_grayscale_is_converted_for_detectron2_reader(tmp_path):
    write_labelme_sample(tmp_path / "a", [build_square_shape()])
    Image.fromarray(build_image()[..., 0].astype(np.uint16) * 257).save(tmp_path / "a.png")
    register_dataset("gray16", tmp_path)
    actual = read_image(DatasetCatalog.get("gray16_train")[0]["file_name"], "RGB")
    assert np.array_equal(actual[..., 1], build_image()[..., 0])


def test_class_masks_are_registered_as_index_pngs(tmp_path):
    colors = np.zeros((48, 64, 3), np.uint8)
    colors[:10] = 255, 255, 0
    save_image(tmp_path / "train/images/a.png", build_image())
    save_image(tmp_path / "train/masks/a.png", colors)
    write_text(tmp_path / "labelmap.txt", "water:0,0,0::\nfish:255,255,0::")
    register_dataset("stuff", tmp_path)
    (record,) = DatasetCatalog.get("stuff_train")
    assert MetadataCatalog.get("stuff_train").stuff_classes == ["water", "fish"]
    assert np.array_equal(read_image(record["sem_seg_file_name"], "L")[..., 0], colors[..., 0] > 0)


@pytest.fixture
def mixed_dataset(tmp_path):
    """The name of a dataset with every annotation type, unsorted ids and a 16-bit image."""
    rle = convert_to_rle([build_rectangle_polygon(20, 10, 32, 22)], (48, 64))
    annotations_by_image = [
        [("fish", 0, {"bbox": [0.5, 10, 11, 12]}), ("eel", 20, {"segmentation": rle})],
        [("eel", 0, {"segmentation": []}), ("fish", 20, {"iscrowd": 1}), ("__ignore__", 40, {})],
        [],
    ]
    classes = ["fish", "eel", "__ignore__"]
    path = write_coco_dataset(tmp_path / "train/a.json", classes, annotations_by_image)
    document = json.loads(path.read_text())
    document["images"].reverse()
    path.write_text(json.dumps(document))
    Image.fromarray(build_image()[..., 0].astype(np.uint16) * 257).save(path.with_name("a0.png"))
    return register_dataset("mixed", tmp_path)[0]


@pytest.mark.parametrize("subset_classes", [None, ["fish", "eel"], ["eel"]])
def test_dataset_dicts_match_load_coco_json(mixed_dataset, subset_classes):
    name = mixed_dataset
    if subset_classes:
        name = register_view(name, get_samples(name), subset_classes)
    expected = load_coco_json(MetadataCatalog.get(name).json_file, "", name, [BOX_ONLY])
    actual = DatasetCatalog.get(name)
    for record in actual:
        record.pop("sem_seg_file_name", None)
    assert actual == expected
    assert [record["image_id"] for record in actual] == [0, 1, 2]
    assert any(BOX_ONLY in annotation for annotation in actual[1]["annotations"])


def test_mutating_dataset_dicts_does_not_change_dataset(mixed_dataset):
    records = DatasetCatalog.get(mixed_dataset)
    expected = json.dumps(records)
    polygon_annotation, rle_annotation = records[0]["annotations"]
    polygon_annotation["bbox"].clear()
    polygon_annotation["segmentation"][0].clear()
    rle_annotation["segmentation"]["size"].clear()
    assert json.dumps(DatasetCatalog.get(mixed_dataset)) == expected
