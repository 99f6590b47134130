import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    SHARED,
    build_image,
    build_square_shape,
    needs_real_data,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2.annotations.label_maps import build_class_map, collect_semantic_classes
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError

INDICES = np.zeros((48, 64), np.uint8)
INDICES[8:24, 8:32], INDICES[32:, 40:] = 1, 2
NAMES = np.array(["background", "fish", "sea floor"])
COLORS = np.array([(0, 0, 0), (255, 255, 0), (255, 255, 255)], np.uint8)
LABELMAP = (
    "# label:color_rgb:parts:actions\nbackground:0,0,0::\nfish:255,255,0::\nSea floor:255,255,255::"
)
CLASS_LIST = "_background_\r\nfish\r\nsea floor\r\n"


def read_class_name_map(dataset_directory, index=0):
    samples = read_dataset(dataset_directory, derive_validation=False).samples
    classes = collect_semantic_classes(samples)
    names = np.array(classes + ["ignored"] * (256 - len(classes)))
    return names[build_class_map(samples[index], classes)]


@pytest.fixture
def dataset_directory(tmp_path):
    save_image(tmp_path / "images/a.JPG", build_image(), format="JPEG")
    return tmp_path


@pytest.mark.parametrize(
    ("mask", "palette", "class_file", "text"),
    [
        (INDICES, None, "classes.txt", CLASS_LIST),
        (INDICES, None, "labels.txt", f"__ignore__\n{CLASS_LIST}"),
        (INDICES, None, "labelmap.txt", LABELMAP),
        (INDICES.astype(np.uint16), None, "classes.txt", CLASS_LIST),
        (np.dstack([INDICES] * 3), None, "classes.txt", CLASS_LIST),
        (INDICES, COLORS, "classes.txt", CLASS_LIST),
        (2 - INDICES, [[level] * 3 for level in (2, 1, 0)], "classes.txt", CLASS_LIST),
        (2 - INDICES, COLORS[::-1], "labelmap.txt", LABELMAP),
        (COLORS[INDICES], None, "labelmap.txt", LABELMAP),
        (np.dstack([COLORS[INDICES], INDICES.clip(0, 1) * 255]), None, "labelmap.txt", LABELMAP),
        (COLORS[INDICES] ^ 3, None, "labelmap.txt", LABELMAP),
        (
            COLORS[INDICES],
            None,
            "class_dict.csv",
            'name,r,g,b\n,,,\n"sea floor","255",255,255\nfish,255,255,0\nbackground,0,0,0',
        ),
    ],
)
def test_all_mask_encodings_give_same_labels(dataset_directory, mask, palette, class_file, text):
    save_image(dataset_directory / "masks/a.png", mask, palette)
    write_text(dataset_directory / class_file, text, "utf-8-sig")
    for path in (dataset_directory, dataset_directory / "masks"):
        assert np.array_equal(read_class_name_map(path), NAMES[INDICES])


@pytest.mark.parametrize("name", ["masks/a.png", "masks/a.jpg", "images/a_mask.png", "gt/a.bmp"])
@pytest.mark.parametrize("text", ["", "fish", "background\nfish"])
def test_white_in_binary_mask_is_foreground(dataset_directory, name, text):
    mask = np.hypot(*np.mgrid[-24:24, -32:32]) < 15
    save_image(dataset_directory / name, mask * np.uint8(255))
    if text:
        write_text(dataset_directory / "classes.txt", text)
    expected = np.where(mask, "fish" if text else "foreground", "background")
    assert np.array_equal(read_class_name_map(dataset_directory), expected)


@pytest.mark.parametrize(
    ("other_mask", "expected_class"), [(INDICES, "ignored"), (COLORS[INDICES], "sea floor")]
)
def test_class_of_white_depends_on_other_masks(dataset_directory, other_mask, expected_class):
    save_image(dataset_directory / "masks/a.png", (INDICES == 2) * np.uint8(255))
    save_image(dataset_directory / "masks/b.png", other_mask)
    save_image(dataset_directory / "images/b.png", build_image(1))
    write_text(dataset_directory / "labelmap.txt", LABELMAP)
    assert read_class_name_map(dataset_directory)[-1, -1] == expected_class


@pytest.mark.parametrize(
    ("mask", "class_file", "text", "message"),
    [
        (INDICES[::2, ::2], "classes.txt", CLASS_LIST, r"a\.png is 32x24 pixels"),
        (INDICES.T, "classes.txt", CLASS_LIST, r"a\.png is 48x64 pixels"),
        (INDICES, "classes.txt", "fish\nsea floor", r"a\.png: no class has the index 2"),
        (COLORS[INDICES], "classes.txt", CLASS_LIST, r"a\.png is an RGB mask"),
        (COLORS[INDICES], "labelmap.txt", "a:0,0,0::\nb:255,255,0::", "color 255,255,255"),
        (INDICES, "labelmap.txt", "a:0.0,0,0::\nb:1.0,1,0::\nc:1.0,1,1::", "has no valid color"),
        ((INDICES > 0) * np.uint8(255), "classes.txt", CLASS_LIST, "masks are binary"),
    ],
)
def test_ambiguous_or_inconsistent_masks_are_rejected(
    dataset_directory, mask, class_file, text, message
):
    save_image(dataset_directory / "masks/a.png", mask)
    write_text(dataset_directory / class_file, text)
    with pytest.raises(UserError, match=message):
        read_class_name_map(dataset_directory)


def test_inconsistent_palettes_are_rejected(dataset_directory):
    save_image(dataset_directory / "masks/a.png", INDICES, COLORS)
    save_image(dataset_directory / "masks/b.png", 2 - INDICES, COLORS[::-1])
    save_image(dataset_directory / "images/b.png", build_image(1))
    assert set(read_class_name_map(dataset_directory).flat) == {"background", "class 1", "class 2"}
    with pytest.raises(UserError, match="palette differs"):
        read_class_name_map(dataset_directory, 1)


def test_published_suim_layout_is_read(tmp_path):
    padded_mask = np.pad(COLORS[INDICES], [(0, 55), (0, 0), (0, 0)])
    for split, name in {"train_val": "f_r_1_", "TEST": "d_r_47_"}.items():
        save_image(tmp_path / split / f"images/{name}.jpg", build_image())
        save_image(tmp_path / split / f"masks/{name}.bmp", padded_mask)
    save_image(tmp_path / "TEST/masks/FV/d_r_47_.bmp", INDICES == 1)
    assert list(read_dataset(tmp_path).splits) == ["train", "test"]
    assert np.array_equal(
        read_class_name_map(tmp_path, 1), np.array(["water", *NAMES[1:]])[INDICES]
    )


def test_polygons_convert_to_class_map(tmp_path):
    box = {"label": "crab", "shape_type": "rectangle", "points": [[45, 0], [60, 9]]}
    shapes = [
        build_square_shape("fish", 2, 2, 4),
        build_square_shape("reef", 0, 0, 20),
        build_square_shape("eel", 15, 15, 20),
        box,
    ]
    write_labelme_sample(tmp_path / "a", shapes)
    names = read_class_name_map(tmp_path)
    positions = [(3, 3), (10, 10), (17, 17), (5, 50), (40, 5)]
    assert [names[position] for position in positions] == [
        "fish",
        "reef",
        "eel",
        "ignored",
        "background",
    ]


@needs_real_data
@pytest.mark.parametrize("name", ["as-saved/suim-bmp", "suim/val"])
def test_suim_matches_published_color_code(name):
    samples = read_dataset(SHARED / name, derive_validation=False).samples
    classes = collect_semantic_classes(samples)
    assert classes[6] == "fish"
    for sample in samples[:10]:
        bits = np.array(Image.open(sample.class_mask.path).convert("RGB")) > 127
        assert np.array_equal(
            build_class_map(sample, classes), (bits @ [4, 2, 1])[: sample.size[0]]
        )
