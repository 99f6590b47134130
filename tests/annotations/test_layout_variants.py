import numpy as np
import pytest

from tests.annotations.layouts import write_images
from tests.helpers import save_image, write_text
from uw_d2.annotations.reader import read_dataset
from uw_d2.workflows.check import check_dataset

NAMES = '{"0": "background", "2": "sponge", "1": "coral"}'


def write_mask_sample(root, image="images/a.jpg", mask="masks/a.png", values=(1, 2)):
    write_images(root, image)
    indices = np.zeros((48, 64), np.uint8)
    indices[:10, :10], indices[20:30, :10] = values
    save_image(root / mask, indices)


def read_mask_classes(root):
    (sample,) = read_dataset(root, derive_validation=False).samples
    return dict(
        zip(sample.class_mask.encoding.codes, sample.class_mask.encoding.names, strict=True)
    )


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", f'{{"num_layers": 2, "id2label": {NAMES}}}'),
        ("dataset_meta.json", f'{{"label_map": {NAMES}}}'),
        ("meta/id2label.json", NAMES),
        ("Classes.csv", "name,id\nbackground,0\nsponge,2\ncoral,1"),
        ("labels.csv", "id,name\n0,background\n1,coral\n2,sponge"),
        ("label_map.txt", "background\ncoral\nsponge"),
        ("classes.txt", "background 0\nsponge 2\ncoral 1"),
    ],
)
def test_mask_class_list_is_found(tmp_path, name, text):
    write_mask_sample(tmp_path)
    write_text(tmp_path / name, text)
    assert read_mask_classes(tmp_path) == {0: "background", 1: "coral", 2: "sponge"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("config.json", '{"epochs": 1, "batch_size": 2}'),
        ("labels.csv", "file,label\na.jpg,1"),
        ("boxes/classes.txt", "fish\ncrab\neel"),
    ],
)
def test_unrelated_file_does_not_name_mask_classes(tmp_path, name, text):
    write_mask_sample(tmp_path)
    write_text(tmp_path / name, text)
    assert read_mask_classes(tmp_path) == {0: "background", 1: "class 1", 2: "class 2"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"Classes.txt": "fish"}, "fish"),
        ({"reef.names": "fish"}, "fish"),
        ({"id2label.json": '{"1": "crab", "0": "fish"}'}, "fish"),
        ({"data.yaml": "names: x/reef.names", "x/reef.names": "fish"}, "fish"),
        ({"labels.txt": "__ignore__\n_background_\nfish"}, "class 0"),
    ],
)
def test_yolo_class_list_is_found(tmp_path, files, expected):
    write_images(tmp_path, "images/a.jpg")
    for name, text in {"labels/a.txt": "0 0.5 0.5 0.2 0.2", **files}.items():
        write_text(tmp_path / name, text)
    assert read_dataset(tmp_path, derive_validation=False).classes == [expected]


@pytest.mark.parametrize(("name", "has_mask"), [("reef.yolov8-obb", False), ("cobble", True)])
def test_directory_name_identifies_unrotated_oriented_boxes(tmp_path, name, has_mask):
    write_images(tmp_path / name, "images/a.jpg")
    write_text(tmp_path / name / "labels/a.txt", "0 0.1 0.1 0.5 0.1 0.5 0.5 0.1 0.5")
    write_text(tmp_path / name / "data.yaml", "names: [fish]")
    (sample,) = read_dataset(tmp_path, derive_validation=False).samples
    assert bool(sample.instances[0].segmentation) == has_mask


def test_lists_name_labelme_export_directories(tmp_path):
    for split, stem in (("train", "a"), ("test", "b")):
        write_mask_sample(tmp_path / f"{stem}_json", "img.png", "label.png")
        write_text(tmp_path / f"{stem}_json/label_names.txt", "_background_\ncoral\nsponge")
        write_text(tmp_path / f"{split}.txt", stem)
    splits = read_dataset(tmp_path, derive_validation=False).splits
    assert [sample.image.parent.name for sample in splits["test"]] == ["b_json"]


def test_check_fails_if_masks_have_only_background(tmp_path):
    write_mask_sample(tmp_path, values=(0, 0))
    (error,) = check_dataset(tmp_path)["faults"]
    assert "only background" in error
