import numpy as np
import pytest

from tests.annotations.formats.test_mask_directory import COLORS, INDICES, read_class_name_map
from tests.helpers import (
    build_image,
    build_square_shape,
    save_image,
    write_coco_dataset,
    write_labelme_sample,
    write_text,
)
from uw_d2.annotations.reader import inspect_dataset, read_dataset
from uw_d2.errors import UserError


@pytest.mark.parametrize(
    ("image_name", "mask_name"),
    [
        ("leftImg8bit/{x}/{x}_1_leftImg8bit.png", "gtFine/{x}/{x}_1_gtFine.png"),
        ("imgsFine/leftImg8bit/{x}/1_leftImg8bit.jpg", "gtFine/{x}/1_gtFine_labelIds.png"),
        ("{x}/{x}/1.png", "{x}/{x} GT/1.png"),
        ("{x}/1.png", "{x} GT/1.png"),
        ("{x}/1.png", "{x}annot/1.png"),
        ("{x}/1.png", "{x}_labels/1_L.png"),
        ("images_{x}/1.jpg", "masks_{x}/1.png"),
        ("{x}-org-img/1.jpg", "{x}-label-img/1_lab.png"),
        ("{x}_json/img.png", "{x}_json/label.png"),
        ("{x}/image_1.png", "{x}/mask_1.png"),
        ("{x}/1_rgb.png", "{x}/1_mask.png"),
        ("{x}/images/img1.jpg", "{x}/masks/mask1.png"),
        ("{x}/images/1.jpg", "{x}/masks/1.jpg.png"),
        ("{x}/images/1.jpg", "{x}/images/masks/1.png"),
        ("frames/{x}/raw/1.jpg", "frames/{x}/Ground Truth/1.png"),
        ("JPEGImages/{x}/1.jpg", "SegmentationClass/{x}/1.png"),
    ],
)
def test_each_mask_is_paired_with_its_image(tmp_path, image_name, mask_name):
    expected = {
        save_image(tmp_path / image_name.format(x=x), build_image(seed)): save_image(
            tmp_path / mask_name.format(x=x), INDICES
        )
        for seed, x in enumerate(["Sea Bass", "Black Sea Bass", "Trout"])
    }
    write_text(tmp_path / "classes.txt", "water\nfish\nsand")
    dataset, diagnostics = inspect_dataset(tmp_path)
    assert (diagnostics.errors, diagnostics.warnings) == ([], [])
    assert {sample.image: sample.class_mask.path for sample in dataset.samples} == expected


def test_cityscapes_uses_label_ids_and_keeps_splits(tmp_path):
    for seed, split in enumerate(["train", "val"]):
        save_image(tmp_path / f"leftImg8bit/{split}/s/a_leftImg8bit.png", build_image(seed))
        variants = {"color": COLORS[INDICES], "instanceIds": INDICES * 9, "labelIds": INDICES}
        for variant, mask in variants.items():
            save_image(tmp_path / f"gtFine/{split}/s/a_gtFine_{variant}.png", mask)
        write_text(tmp_path / f"gtFine/{split}/s/a_gtFine_polygons.json", '{"objects": []}')
    write_text(tmp_path / "classes.txt", "water\nfish\nsand")
    for path in (tmp_path, tmp_path / "gtFine"):
        dataset, diagnostics = inspect_dataset(path)
        assert (diagnostics.errors, diagnostics.warnings) == ([], [])
        assert {
            split: [sample.class_mask.path.name for sample in samples]
            for split, samples in dataset.splits.items()
        } == {"train": ["a_gtFine_labelIds.png"], "val": ["a_gtFine_labelIds.png"]}


def test_labelme_exports_have_a_class_list_each(tmp_path):
    for seed, name in enumerate(["crab", "fish"]):
        directory = tmp_path / f"{name}_json"
        save_image(directory / "img.png", build_image(seed))
        save_image(directory / "label_viz.png", build_image(seed + 9))
        save_image(directory / "label.png", INDICES.clip(0, 1), COLORS)
        write_text(directory / "label_names.txt", f"_background_\n{name}\n")
    assert not inspect_dataset(tmp_path)[1].warnings
    for index, name in enumerate(["crab", "fish"]):
        expected = np.where(INDICES, name, "background")
        assert np.array_equal(read_class_name_map(tmp_path, index), expected)

    write_labelme_sample(tmp_path / "fish", [build_square_shape()], seed=1)
    samples = read_dataset(tmp_path, derive_validation=False).samples
    assert [sample.image.name for sample in samples] == ["fish.png", "img.png"]


def test_class_list_in_each_directory_names_its_binary_masks(tmp_path):
    for seed, name in enumerate(["shrimp", "trout"]):
        save_image(tmp_path / f"{name}/1.png", build_image(seed))
        save_image(tmp_path / f"{name} GT/1.png", INDICES.clip(0, 1) * 255)
        write_text(tmp_path / f"{name} GT/classes.txt", name)
    assert [read_class_name_map(tmp_path, index)[10, 10] for index in (0, 1)] == ["shrimp", "trout"]


def test_images_in_a_directory_with_a_mask_word_stay_images(tmp_path):
    for seed, name in enumerate(["reef", "reef_annotations"]):
        write_coco_dataset(tmp_path / name / "a.json", ["fish"], [[("fish", 0, {})]], seed)
    save_image(tmp_path / "reef_seg/other.png", build_image(5))
    dataset, diagnostics = inspect_dataset(tmp_path)
    assert (dataset.formats, len(dataset.samples), diagnostics.errors) == (("COCO",), 2, [])
    assert "other.png" in diagnostics.warnings[0]


def test_two_masks_of_one_image_are_rejected(tmp_path):
    save_image(tmp_path / "images/a.jpg", build_image())
    for name in ("coral", "fish"):
        save_image(tmp_path / f"masks/{name}/a.png", INDICES.clip(0, 1) * 255)
    with pytest.raises(UserError, match="is a second mask of"):
        read_dataset(tmp_path)


def test_missing_image_is_not_replaced_by_that_of_another_directory(tmp_path):
    for seed, name in enumerate(["shrimp/1", "trout/1", "trout/2"]):
        save_image(tmp_path / f"{name}.png", build_image(seed))
    for name in ("shrimp GT/1", "shrimp GT/2", "trout GT/1"):
        save_image(tmp_path / f"{name}.png", INDICES)
    with pytest.raises(UserError, match=r"shrimp GT.2\.png: no image has the same stem"):
        read_dataset(tmp_path)
