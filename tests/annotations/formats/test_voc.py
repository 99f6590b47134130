import re
from itertools import product

import numpy as np
import pytest

from tests.helpers import SHARED, build_image, needs_real_data, save_image, write_text
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.structures.masks import rasterize_segmentation

PALETTE = [(0, 0, 0), (128, 0, 0), (0, 128, 0), *[(224, 224, 192)] * 253]


def build_xml(*objects, header=""):
    boxes = "".join(
        f"<object><name>{name}</name><part><name>fin</name><bndbox><xmin>0</xmin></bndbox></part>"
        f"<bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox>"
        "</object>"
        for name, x0, y0, x1, y1 in objects
    )
    return f"<annotation>{header}{boxes}</annotation>"


def write_voc_sample(directory, name, *objects, seed=0, header=""):
    save_image(directory / "JPEGImages" / f"{name}.jpg", build_image(seed))
    return write_text(directory / "Annotations" / f"{name}.xml", build_xml(*objects, header=header))


def build_instance_map(first, second):
    instance_map = np.zeros((48, 64), np.uint8)
    instance_map[9:21, 9:21] = 255
    instance_map[10:20, 10:20], instance_map[10:20, 40:50] = first, second
    return instance_map


def test_boxes_are_one_based_and_clipped_to_image(tmp_path):
    write_voc_sample(tmp_path, "a", ("Fish", 1, 11, 20, 30), ("eel", 70.5, 50, 41, 21))
    for path in (tmp_path, tmp_path / "Annotations", tmp_path / "Annotations/a.xml"):
        fish, eel = read_dataset(path).samples[0].instances
        assert (fish.label, fish.box, fish.segmentation) == ("fish", (0, 10, 20, 30), None)
        assert eel.box == (40, 20, 64, 48)


@pytest.mark.parametrize("instance_ids", [(1, 2), (2, 1)])
def test_instance_masks_are_matched_to_boxes(tmp_path, instance_ids):
    write_voc_sample(
        tmp_path, "a", ("fish", 11, 11, 20, 20), ("eel", 41, 11, 50, 20), ("crab", 1, 31, 9, 40)
    )
    save_image(tmp_path / "SegmentationObject/a.png", build_instance_map(*instance_ids), PALETTE)
    fish, eel, crab = read_dataset(tmp_path).samples[0].instances
    assert np.array_equal(
        rasterize_segmentation(fish.segmentation, (48, 64)), build_instance_map(1, 2) == 1
    )
    assert (eel.box, eel.area, crab.segmentation) == ((40, 10, 50, 20), 100, None)


def test_labelme2voc_output_without_xml_is_read(tmp_path):
    save_image(tmp_path / "JPEGImages/a.jpg", build_image())
    save_image(tmp_path / "SegmentationObjectVisualization/a.jpg", build_image(1))
    save_image(tmp_path / "SegmentationObject/a.png", build_instance_map(1, 2), PALETTE)
    save_image(tmp_path / "SegmentationClass/a.png", build_instance_map(2, 1), PALETTE)
    write_text(tmp_path / "class_names.txt", "_background_\neel\nfish")
    (sample,) = read_dataset(tmp_path).samples
    assert [(instance.label, instance.box[0]) for instance in sample.instances] == [
        ("fish", 10),
        ("eel", 40),
    ]
    assert sample.image.parent.name == "JPEGImages"


def test_image_sets_define_splits(tmp_path, capsys):
    for seed, name in enumerate(["a", "b.1", "c", "d"]):
        write_voc_sample(tmp_path, name, ("fish", 1, 1, 9, 9), seed=seed)
    for split, names in {
        "trainval": "a\r\nb.1",
        "train": "a",
        "val": "b.1 \r\n",
        "test": "c",
    }.items():
        write_text(tmp_path / f"ImageSets/Main/{split}.txt", names, "utf-8-sig")
    splits = read_dataset(tmp_path).splits
    assert [[sample.image.stem for sample in split] for split in splits.values()] == [
        ["a"],
        ["b.1"],
        ["c"],
    ]
    assert "d.jpg" in capsys.readouterr().err


@pytest.mark.parametrize("layout", ["{dive}/{kind}", "{kind}/{dive}", "{dive}"])
def test_missing_image_is_not_replaced_from_another_directory(tmp_path, layout):
    for seed, (dive, name) in enumerate(product(("north", "south"), "ab")):
        write_text(
            tmp_path / layout.format(dive=dive, kind="xml") / f"{name}.xml",
            build_xml((dive, 1, 1, 9, 9)),
        )
        last_image = save_image(
            tmp_path / layout.format(dive=dive, kind="images") / f"{name}.png", build_image(seed)
        )
    samples = read_dataset(tmp_path, derive_validation=False).samples
    assert [sample.instances[0].label in sample.image.parts for sample in samples] == [True] * 4
    last_image.unlink()
    with pytest.raises(UserError, match=r"b\.xml: no image has the same stem"):
        read_dataset(tmp_path)


def test_all_invalid_files_are_listed_in_one_error(tmp_path):
    write_voc_sample(tmp_path, "good", ("fish", 1, 1, 9, 9))
    write_voc_sample(
        tmp_path, "resized", header="<size><width>640</width><height>480</height></size>"
    )
    write_voc_sample(tmp_path, "comma", ("fish", "1,5", 1, 9, 9))
    write_voc_sample(tmp_path, "truncated").write_text("<annotation><object>")
    write_voc_sample(tmp_path, "small")
    save_image(tmp_path / "SegmentationObject/small.png", np.zeros((24, 32), np.uint8))
    entities = "".join(f'<!ENTITY e{index} "{f"&e{index - 1};" * 10}">' for index in range(1, 12))
    write_voc_sample(tmp_path, "bomb").write_text(
        f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><a>&e11;</a>'
    )
    with pytest.raises(UserError, match=r"bomb\.xml: declares XML entities") as error:
        read_dataset(tmp_path)
    assert set(re.findall(r"(\w+)\.xml", str(error.value))) == {
        *("resized", "comma", "truncated", "small", "bomb")
    }


@needs_real_data
@pytest.mark.parametrize("name", ["urpc-voc", "ruie-voc"])
def test_real_voc_directories_are_read(name):
    directory = SHARED / "as-saved" / name
    expected_counts = {
        file.stem: file.read_text().count("<object>") for file in directory.rglob("*.xml")
    }
    assert {
        sample.image.stem: len(sample.instances) for sample in read_dataset(directory).samples
    } == expected_counts


@pytest.mark.parametrize(
    "geometry",
    [
        "<bndbox><xmin>18</xmin><ymin>21</ymin><xmax>47</xmax><ymax>28</ymax></bndbox><attributes>"
        "<attribute><name>rotation</name><value>90.0</value></attribute></attributes>",
        "<robndbox><cx>32</cx><cy>24</cy><w>30</w><h>8</h><angle>1.570796</angle></robndbox>",
    ],
)
def test_rotated_box_gives_its_enclosing_box(tmp_path, geometry):
    write_voc_sample(tmp_path, "a", header=f"<object><name>eel</name>{geometry}</object>")
    (eel,) = read_dataset(tmp_path).samples[0].instances
    assert eel.box == pytest.approx((28, 9, 36, 39), abs=1e-4)
