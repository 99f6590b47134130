import json

import numpy as np
import pytest
from PIL import Image

from tests.annotations.formats.test_mask_directory import (
    COLORS,
    INDICES,
    NAMES,
    read_class_name_map,
)
from tests.helpers import SHARED, build_image, needs_real_data, save_image, write_text
from uw_d2.annotations.reader import inspect_dataset
from uw_d2.errors import UserError

SPARSE_INDICES = np.uint8([0, 7, 40])[INDICES]


def write_dataset(directory, mask, files, mask_directory="masks", **options):
    save_image(directory / "images/train/a.jpg", build_image())
    save_image(directory / mask_directory / "train/a.png", mask, **options)
    for name, text in files.items():
        write_text(directory / name, text)
    return directory


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("_classes.csv", "Pixel Value, Class\n0, background\n7, fish\n40, sea floor"),
        ("_classes.csv", '\ufeff"id";"name";\r\n40;"Sea floor";\r\n;;\r\n7;fish;\r\n0;background;'),
        ("classes.csv", "name,id\nbackground,0\nfish,7\nsea floor,40\nvoid,255"),
        ("class_dict.csv", "id,name,r,g,b\n0,background,0,0,0\n7,fish,9,0,0\n40,sea floor,0,9,0"),
        ("classes.txt", "0 background\n7 fish\n40 sea floor"),
        ("labels.txt", "0: background\n7: fish\n40: sea floor"),
        ("id2label.json", '{"40": "sea floor", "0": "background", "7": "Fish"}'),
        ("masks/train/id2label.json", '{"0": "background", "7": "fish", "40": "sea floor"}'),
        ("label2id.json", '{"background": 0, "fish": 7, "sea floor": 40}'),
        ("classes.json", '{"id2label": {"0": "background", "7": "fish", "40": "sea floor"}}'),
        ("data.yaml", "names: {0: background, 7: fish, 40: sea floor}"),
        ("data.yaml", "names: [background, fish, sea floor]\nlabel_mapping: {7: 1, 40: 2}"),
    ],
)
def test_declared_indices_name_the_classes(tmp_path, name, text):
    write_dataset(tmp_path, SPARSE_INDICES, {name: text})
    assert np.array_equal(read_class_name_map(tmp_path), NAMES[INDICES])
    assert not inspect_dataset(tmp_path)[1].warnings


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("colors.json", '{"fish": [255,255,0], "sea floor": "#ffffff", "background": [0,0,0]}'),
        ("classes.csv", "name,color\nfish,#FFFF00\nsea floor,#ffffff\nbackground,#000000"),
        ("classes.csv", "fish,5,255,255,0\nsea floor,6,255,255,255\nbackground,0,0,0,0"),
    ],
)
def test_declared_colors_name_the_classes(tmp_path, name, text):
    write_dataset(tmp_path, COLORS[INDICES], {name: text})
    assert np.array_equal(read_class_name_map(tmp_path), NAMES[INDICES])


@pytest.mark.parametrize(
    ("mask", "name", "text", "expected"),
    [
        (INDICES, "classes.json", '["background", "fish", "sea floor"]', NAMES),
        (INDICES, "classes.csv", "name\nbackground\nfish\nsea floor", NAMES),
        (INDICES, "classes.txt", "sand\n2 spot goby\n3 bar", ["sand", "2 spot goby", "3 bar"]),
        (INDICES, "_classes.csv", '0,a\n1,"coral, dead"\n2,c', ["a", "coral, dead", "c"]),
        (INDICES, "labelmap.txt", "background:::\nfish:::\nsea floor:::", NAMES),
        (np.uint8([0, 128, 255])[INDICES], "classes.json", '{"a":0,"b":128,"c":255}', [*"abc"]),
        (INDICES.clip(0, 1), "id2label.json", '{"1": "fish"}', ["background", "fish", "fish"]),
        (INDICES.clip(0, 1), "data.yaml", "names: [fish]", ["background", "fish", "fish"]),
        (INDICES.clip(0, 1) * 255, "_classes.csv", "0,sand\n1,fish", ["sand", "fish", "fish"]),
    ],
)
def test_pixel_values_get_their_class(tmp_path, mask, name, text, expected):
    write_dataset(tmp_path, mask, {name: text})
    assert np.array_equal(read_class_name_map(tmp_path), np.array(expected)[INDICES])


@pytest.mark.parametrize("mask", [INDICES, COLORS[INDICES]])
def test_unlisted_zero_is_unlabeled(tmp_path, mask):
    files = {
        "classes.json": '{"fish": 1, "sand": 2}',
        "colors.json": '{"sand": [255, 255, 255], "fish": [255, 255, 0]}',
    }
    write_dataset(tmp_path, mask, files)
    expected = np.array(["ignored", "fish", "sand"])[INDICES]
    assert np.array_equal(read_class_name_map(tmp_path), expected)
    (warning,) = inspect_dataset(tmp_path)[1].warnings
    assert "no class for the value 0" in warning


def test_ultralytics_yaml_declares_mask_directory_and_mapping(tmp_path):
    text = (
        "train: images/train\nmasks_dir: classmaps\nnames: [sand, fish]\n"
        "label_mapping: {-1: ignore_label, 0: ignore_label, 1: 1, 2: 0}"
    )
    write_dataset(tmp_path, INDICES, {"reef.yaml": text}, "classmaps")
    for path in (tmp_path, tmp_path / "reef.yaml"):
        expected = np.array(["ignored", "fish", "sand"])[INDICES]
        assert np.array_equal(read_class_name_map(path), expected)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("_classes.csv", "0,water\n1,fish\n1,crab", "both have the index 1"),
        ("_classes.csv", "id,name\n0,water\nx,fish", "is not a class"),
        ("id2label.json", '{"0": "water", "1": "fish"}', "no class has the index 2"),
        ("_classes.csv", "Pixel Value,Class\n0,\n1,\n2,", "is not a class"),
        ("id2label.json", '{"0": ["water"]}', "is not a class list"),
        ("id2label.json", '{"0": "water", "1": " "}', "empty name"),
        ("data.yaml", "names: [a, b]\nlabel_mapping: {2: 5}", "`label_mapping` must"),
        pytest.param("classes.txt", "a\n" * 500_001, "at most 1,000,000", id="too large"),
    ],
)
def test_invalid_class_list_is_rejected(tmp_path, name, text, message):
    write_dataset(tmp_path, INDICES, {name: text})
    with pytest.raises(UserError, match=message):
        read_class_name_map(tmp_path)


def test_geotiff_no_data_value_stays_the_ignore_index(tmp_path):
    save_image(tmp_path / "images/a.jpg", build_image())
    save_image(tmp_path / "masks/a.tif", np.uint8([255, 1, 2])[INDICES], tiffinfo={42113: "255"})
    assert read_class_name_map(tmp_path)[0, 0] == "ignored"


@needs_real_data
def test_coralscapes_matches_its_id2label():
    directory = SHARED / "as-saved/coralscapes"
    names = json.loads((directory / "id2label.json").read_text()) | {"0": "ignored"}
    values = np.array(Image.open(directory / "masks/coralscapes_0000.png"))
    expected = np.array([names[str(index)] for index in range(len(names))])[values]
    assert np.array_equal(read_class_name_map(directory), expected)
