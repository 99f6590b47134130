import shutil
import unicodedata

import pytest

from tests.annotations.layouts import read_layout, write_coco_file, write_images
from tests.helpers import build_square_shape, write_labelme_sample, write_text
from uw_d2.annotations.reader import inspect_dataset
from uw_d2.errors import UserError

PUBLISHED_LAYOUTS = {
    "TrashCan": ("instances_{}_trashcan.json", "{}"),
    "UIIS": ("annotations/{}.json", "{}"),
    "USIS10K": ("multi_class_annotations/multi_class_{}_annotations.json", "{}"),
    "DUO": ("annotations/instances_{}.json", "images/{}"),
    "RUOD": ("RUOD_ANN/instances_{}.json", "RUOD_pic/{}"),
    "FiftyOne": ("{}/labels.json", "{}/data"),
    "nested": ("labels/coco/{}.json", "images/2021/{}_set"),
}


@pytest.mark.parametrize("layout", PUBLISHED_LAYOUTS)
def test_names_that_repeat_between_splits_resolve_to_their_split(tmp_path, layout):
    file, directory = PUBLISHED_LAYOUTS[layout]
    expected = {}
    for split in ("train", "val", "test"):
        images = [f"{directory.format(split)}/{index}.jpg" for index in range(2)]
        write_images(tmp_path, *images)
        path = write_coco_file(tmp_path / file.format(split), ["0.jpg", "1.jpg"])
        expected[split] = " ".join(images)
    assert read_layout(tmp_path) == expected
    assert read_layout(path, tmp_path) == {"train": expected["test"]}
    if "{}" not in file.rpartition("/")[0]:
        assert read_layout(path.parent, tmp_path) == expected
    (tmp_path / images[1]).unlink()
    with pytest.raises(UserError, match=r"image 1\.jpg: no such image.*A file in"):
        read_layout(tmp_path)


def test_splits_share_one_image_directory_as_in_uiis10k(tmp_path):
    write_images(tmp_path, "img/train_1.jpg", "img/test_1.jpg", "background_img/train_1.jpg")
    for split in ("train", "test"):
        write_coco_file(tmp_path / f"annotations/multiclass_{split}.json", [f"{split}_1.jpg"])
    assert read_layout(tmp_path) == {"train": "img/train_1.jpg", "test": "img/test_1.jpg"}


def test_base_names_are_found_in_several_directories(tmp_path):
    write_images(tmp_path, "north/a.jpg", "north/b.jpg", "north/c.jpg", "south/2021/d.jpg")
    write_coco_file(tmp_path / "labels.json", ["a.jpg", "b.jpg", "c.jpg", "d.jpg"])
    assert read_layout(tmp_path) == {
        "train": "north/a.jpg north/b.jpg north/c.jpg south/2021/d.jpg"
    }


def test_file_name_selects_its_dive(tmp_path):
    for dive in ("dive1", "dive2"):
        write_images(tmp_path, f"frames/{dive}/a.jpg")
        write_coco_file(tmp_path / f"annotations/{dive}_coco.json", ["a.jpg"], dive)
    for sample in inspect_dataset(tmp_path)[0].samples:
        assert sample.image.parent.name == sample.instances[0].label
    assert read_layout(tmp_path) == {"train": "frames/dive1/a.jpg frames/dive2/a.jpg"}


def test_ambiguous_name_lists_candidates_unless_they_are_copies(tmp_path):
    write_images(tmp_path, "raw/a.jpg", "enhanced/a.jpg")
    write_coco_file(tmp_path / "labels.json", ["a.jpg"])
    with pytest.raises(UserError, match=r"ambiguous.*enhanced/a\.jpg and .*raw/a\.jpg"):
        read_layout(tmp_path)
    shutil.copy(tmp_path / "raw/a.jpg", tmp_path / "enhanced")
    assert read_layout(tmp_path) == {"train": "enhanced/a.jpg"}


@pytest.mark.parametrize("prefix", ["", "D:\\survey\\"])
def test_missing_directory_is_not_replaced_by_another_dive(tmp_path, prefix):
    write_images(tmp_path, "dive1/a.jpg")
    write_coco_file(tmp_path / "labels.json", [f"{prefix}dive1/a.jpg", f"{prefix}dive2/a.jpg"])
    (error,) = inspect_dataset(tmp_path)[1].errors
    assert "dive2/a.jpg: no such image" in error


def test_sibling_dive_is_not_searched(tmp_path):
    write_images(tmp_path, "dive1/a.jpg")
    write_coco_file(tmp_path / "dive2/labels.json", ["a.jpg"])
    with pytest.raises(UserError, match="no such image"):
        read_layout(tmp_path / "dive2")


def test_missing_split_is_not_replaced_by_training_images(tmp_path):
    write_images(tmp_path, "train/a.jpg")
    write_coco_file(tmp_path / "train.json", ["a.jpg"])
    write_coco_file(tmp_path / "val.json", ["a.jpg"], "eel")
    with pytest.raises(UserError, match="give different labels"):
        read_layout(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "RÉCIF 1.JPG",
        unicodedata.normalize("NFD", "récif 1.jpg"),
        "récif 1.png",
        "récif 1",
        "../../label-studio/media/upload/3/0a1b2c3d-récif_1.jpg",
        "/data/local-files/?d=reef/r%C3%A9cif%201.jpg",
        "https://example.org/reef/récif 1.jpg",
    ],
)
def test_name_variants_resolve(tmp_path, name):
    write_images(tmp_path, "reef/récif 1.jpg")
    write_coco_file(tmp_path / "result.json", [name])
    assert read_layout(tmp_path) == {"train": "reef/récif 1.jpg"}


@pytest.mark.parametrize("has_image_copies", [False, True])
def test_alternative_label_sets_ask_for_a_choice(tmp_path, has_image_copies):
    for version in ("instance", "material"):
        write_images(tmp_path / (version if has_image_copies else ""), "train/a.jpg")
        write_coco_file(tmp_path / version / "instances_train.json", ["a.jpg"], version)
    with pytest.raises(UserError, match=r"Choose one.*\n.*instance\n.*material$"):
        read_layout(tmp_path)
    assert inspect_dataset(tmp_path / "material")[0].classes == ["material"]


def test_union_and_keypoint_files_are_skipped(tmp_path):
    write_images(tmp_path, "images/a.jpg", "images/b.jpg")
    write_coco_file(tmp_path / "instances_train.json", ["a.jpg"])
    write_coco_file(tmp_path / "instances_val.json", ["b.jpg"])
    write_coco_file(tmp_path / "person_keypoints_val.json", ["b.jpg"], "person")
    write_coco_file(tmp_path / "all.json", ["a.jpg", "b.jpg"])
    assert read_layout(tmp_path) == {"train": "images/a.jpg", "val": "images/b.jpg"}


def test_labelme_files_apart_from_their_images(tmp_path):
    for split in ("train", "val"):
        path = write_labelme_sample(tmp_path / f"json/{split}/a", [build_square_shape()])
        path.with_suffix(".png").unlink()
        write_images(tmp_path, f"images/{split}/a.png")
    assert read_layout(tmp_path) == {"train": "images/train/a.png", "val": "images/val/a.png"}


def test_voc_file_with_another_stem_uses_its_filename(tmp_path):
    write_images(tmp_path, "images/a.jpg")
    write_text(tmp_path / "xml/7.xml", "<annotation><filename>a.jpg</filename></annotation>")
    assert read_layout(tmp_path) == {"train": "images/a.jpg"}
