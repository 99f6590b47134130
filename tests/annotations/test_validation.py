import json
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.helpers import (
    build_image,
    build_square_shape,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2.media.image_io import read_image
from uw_d2.media.visualizer import get_class_color
from uw_d2.workflows.check import check_dataset


def get_warnings(directory, keyword):
    return [warning for warning in check_dataset(directory)["notes"] if keyword in warning]


def build_png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    chunk = struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header))
    return b"\x89PNG\r\n\x1a\n" + chunk + b"\0\0\0\0IDAT"


def test_check_reports_counts_and_sizes_and_draws_contact_sheet(uw_d2, tmp_path):
    box = {"label": "Fish", "shape_type": "rectangle", "points": [[0, 0], [30, 5]]}
    write_labelme_sample(
        tmp_path / "data/train/a",
        [build_square_shape(side=10), build_square_shape(x=40, y=20), box],
    )
    write_labelme_sample(tmp_path / "data/train/b", [], seed=1, size=(96, 128))
    write_labelme_sample(
        tmp_path / "data/val/a", [build_square_shape("eel", description="model-labelled")], seed=2
    )
    status, stdout = uw_d2("check", tmp_path / "data", "--json", "--sheet", tmp_path / "sheet.png")
    train, val = json.loads(stdout)["splits"].values()
    assert not status
    assert (train["images"], train["images_without_objects"], train["objects"]) == (2, 1, 3)
    assert (train["largest_image"], val["model_labelled"]) == ([128, 96], 1)
    length = {"least": 10, "median": 20, "most": 30}
    assert train["classes"]["fish"] == {"images": 1, "objects": 3, "only_box": 1, "length": length}
    margin = 6
    contour_color = read_image(tmp_path / "sheet.png")[margin + 39, margin + 50]
    assert np.abs(contour_color - np.array(get_class_color(1))).max() < 40
    assert "No training image contains eel" in uw_d2("check", tmp_path / "data")[1]
    assert "a new .jpg" in uw_d2("check", tmp_path / "data", "--sheet", tmp_path / "sheet.png")[0]


def test_check_reports_all_errors_and_checks_remaining_files(uw_d2, tmp_path):
    for index in range(30):
        write_labelme_sample(
            tmp_path / f"{index:02d}",
            [build_square_shape(), {"label": "x", "points": [[index, 1]]}],
            seed=index,
        )
    (tmp_path / "03.json").write_text("{")
    (tmp_path / "07.png").write_bytes((tmp_path / "07.png").read_bytes()[:400])
    (tmp_path / "08.png").write_bytes((tmp_path / "08.png").read_bytes()[:400])
    (tmp_path / "11.png").write_bytes(build_png_header(40_000, 40_000))
    write_labelme_sample(tmp_path / "12", [{"label": "x", "points": [[0, 0], [60, 40]] * 100_000}])
    status, stdout = uw_d2("check", tmp_path, "--json")
    report = json.loads(stdout)
    assert status
    assert [error.removeprefix(f"{tmp_path}/")[:2] for error in report["faults"]] == [
        *("03", "07", "08", "11", "12")
    ]
    assert "250 megapixels" in report["faults"][3]
    assert sum(split["objects"] for split in report["splits"].values()) == 25
    assert sum("skipped a polygon" in warning for warning in report["notes"]) == 27


@pytest.mark.parametrize(
    ("labels", "is_similar"),
    [
        (["starfish", "starfsih"], True),
        (["sea star", "Sea_Star"], True),
        (["eel", "eels"], True),
        (["holothurian", "holoturien"], True),
        (
            ["eel", "ray", "rov", "ball1", "ball2", "animal_eel", "animal_etc", "海胆", "海星"],
            False,
        ),
    ],
)
def test_similar_class_names_give_warning(tmp_path, labels, is_similar):
    write_labelme_sample(tmp_path / "a", [build_square_shape(label) for label in labels])
    assert len(get_warnings(tmp_path, "spellings")) == is_similar


def test_duplicates_across_splits_give_warning(tmp_path):
    for seed, name in enumerate(["train/a", "train/b", "val/copy", "val/new"]):
        write_labelme_sample(tmp_path / name, [build_square_shape()], seed, size=(240, 320))
    shutil.copy(tmp_path / "train/a.png", tmp_path / "val/copy.png")
    write_labelme_sample(tmp_path / "val/downscaled", [build_square_shape()], size=(120, 160))
    downscaled = np.array(Image.open(tmp_path / "train/b.png").resize((160, 120))) * [0.7, 0.9, 0.9]
    save_image(
        tmp_path / "val/downscaled.png", downscaled.astype(np.uint8), format="JPEG", quality=60
    )
    exact, near = get_warnings(tmp_path, "duplicate of")
    assert "copy.png in val is a duplicate of" in exact
    assert "downscaled.png in val is a near-duplicate of" in near
    assert "train/b.png" in near


def test_letterboxed_low_contrast_frames_are_not_duplicates(tmp_path):
    for seed, name in enumerate(["train/vid1_004", "val/vid1_090"]):
        write_labelme_sample(tmp_path / name, [build_square_shape()], size=(240, 320))
        frame = 120 + build_image(seed, (240, 320)) // 16
        frame[:36] = frame[-36:] = 0
        save_image(tmp_path / f"{name}.png", frame)
    assert not get_warnings(tmp_path, "duplicate of")
    assert len(get_warnings(tmp_path, "both train and val")) == 1


def test_check_reports_class_mask_percentages(tmp_path):
    save_image(tmp_path / "images/a.png", build_image())
    save_image(
        tmp_path / "masks/a.png",
        np.repeat(np.uint8([0, 0, 0, 1, 255, 255]), 8 * 64).reshape(48, 64),
    )
    write_text(tmp_path / "classes.txt", "water\nreef\nfish")
    mask_classes = check_dataset(tmp_path)["splits"]["train"]["mask_classes"]
    assert {name: statistics["percent"] for name, statistics in mask_classes.items()} == {
        "water": 75,
        "reef": 25,
        "fish": 0,
    }


@pytest.mark.parametrize(
    "shapes",
    [[], [{"label": "x", "points": [[1, 1]]}], [build_square_shape(flags={"iscrowd": True})]],
)
def test_check_fails_without_usable_labels(uw_d2, tmp_path, shapes):
    write_labelme_sample(tmp_path / "a", shapes)
    status, stdout = uw_d2("check", tmp_path, "--json")
    assert status
    assert len(json.loads(stdout)["faults"]) == 1


def test_missing_labels_message_lists_found_and_expected_files(uw_d2, tmp_path):
    save_image(tmp_path / "dive/a.png", build_image())
    write_text(tmp_path / "dive/a.mat", "")
    write_text(tmp_path / "export.json", '[{"data": {}, "annotations": []}]')
    message, _ = uw_d2("check", tmp_path)
    for text in ("dive/: 1 .mat, 1 .png", "Label Studio", "a.json next to a.jpg"):
        assert text in message


def test_mask_class_without_training_pixels_gives_warning(tmp_path):
    for index, split in enumerate(["train", "val"]):
        save_image(tmp_path / split / "images/a.png", build_image(index))
        save_image(tmp_path / split / "masks/a.png", np.full((48, 64), index, np.uint8))
    write_text(tmp_path / "classes.txt", "water\nreef\nfish")
    assert get_warnings(tmp_path, "No training mask contains reef, so")
