import json
import re
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from tests.helpers import (
    SHARED,
    build_image,
    build_square_shape,
    compute_mask_iou,
    needs_real_data,
    save_image,
    write_coco_dataset,
    write_labelme_sample,
)
from uw_d2.annotations.label_maps import build_class_map, collect_semantic_classes
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image
from uw_d2.structures.masks import rasterize_segmentation
from uw_d2.workflows.convert import convert_dataset

RADIUS = np.hypot(*np.mgrid[-24:24, -32:32])
RING = (RADIUS < 18) & (RADIUS > 4)
INSTANCE_FORMATS = ("coco", "labelme", "voc")


def build_rle_fields(bitmap):
    counts = coco_mask.encode(np.asfortranarray(bitmap))["counts"].decode()
    return {"segmentation": {"size": [48, 64], "counts": counts}}


@pytest.fixture
def source(tmp_path):
    two_parts = [[0, 0, 6, 0, 0, 7], [50, 40, 60, 40, 60, 47.5]]
    objects = [
        ("étoile <&>", 0, build_rle_fields(RING) | {"score": 0.5}),
        ("fish", 20, {}),  # Overlaps the ring.
        ("fish", 0, {"segmentation": two_parts}),
        ("crab", 50, {"segmentation": []}),
        ("fish", 2, {"iscrowd": 1}),
        ("__ignore__", 40, {}),
    ]
    names = ["fish", "crab", "étoile <&>", "__ignore__"]
    write_coco_dataset(tmp_path / "source/train/a.json", names, [objects, []])
    write_coco_dataset(tmp_path / "source/val/a.json", names, [objects[:2]], seed=5)
    return tmp_path / "source"


def assert_same_instances(first, second):
    first, second = (read_dataset(path, derive_validation=False) for path in (first, second))
    assert list(first.splits) == list(second.splits)
    samples_by_content = {sample.image.read_bytes(): sample for sample in second.samples}
    assert len(first.samples) == len(second.samples)
    for sample in first.samples:
        converted = samples_by_content[sample.image.read_bytes()]
        for expected, actual in zip(sample.instances, converted.instances, strict=True):
            assert (expected.label, expected.is_crowd, expected.description) == (
                actual.label,
                actual.is_crowd,
                actual.description,
            )
            if expected.segmentation:
                expected_mask = rasterize_segmentation(expected.segmentation, sample.size)
                actual_mask = rasterize_segmentation(actual.segmentation, sample.size)
                assert compute_mask_iou(expected_mask, actual_mask) >= 0.98
            else:
                assert (actual.box, actual.segmentation) == (expected.box, None)


@pytest.mark.parametrize(("first", "second"), list(product(INSTANCE_FORMATS, repeat=2)))
def test_conversion_between_instance_formats_preserves_instances(source, tmp_path, first, second):
    convert_dataset(source, tmp_path / "first", first)
    convert_dataset(tmp_path / "first", tmp_path / "second", second)
    assert_same_instances(source, tmp_path / "second")


@pytest.mark.parametrize("intermediate_format", [*INSTANCE_FORMATS, "masks"])
def test_class_masks_survive_round_trip(source, tmp_path, intermediate_format):
    convert_dataset(source, tmp_path / "masks", "masks")
    convert_dataset(tmp_path / "masks", tmp_path / "intermediate", intermediate_format)
    convert_dataset(tmp_path / "intermediate", tmp_path / "back", "masks")
    before, after = (read_dataset(directory).samples for directory in (source, tmp_path / "back"))
    classes = collect_semantic_classes(before)
    for first, second in zip(before, after, strict=True):
        maps = build_class_map(first, classes), build_class_map(second, classes)
        assert all(
            compute_mask_iou(maps[0] == index, maps[1] == index) >= 0.98
            for index in np.unique(maps[0])
        )


def test_output_is_readable_by_other_tools(source, tmp_path):
    for target in ("coco", "voc", "masks"):
        convert_dataset(source, tmp_path / target, target)
    coco = COCO(tmp_path / "coco/val/annotations.json")
    assert (tmp_path / "coco/val" / coco.imgs[1]["file_name"]).is_file()
    assert np.array_equal(coco.annToMask(coco.anns[1]), RING)
    assert coco.cats == COCO(tmp_path / "coco/train/annotations.json").cats

    (name,) = (tmp_path / "voc/ImageSets/Segmentation/val.txt").read_text().split()
    box = ElementTree.parse(tmp_path / f"voc/Annotations/{name}.xml").findall("object/bndbox")[1]
    assert [int(corner.text) for corner in box] == [21, 11, 32, 22]
    instance_map = Image.open(tmp_path / f"voc/SegmentationObject/{name}.png")
    assert np.array_equal(np.argwhere(np.array(instance_map) == 2)[[0, -1]], [[10, 20], [21, 31]])
    assert instance_map.getpalette()[3:9] == [128, 0, 0, 0, 128, 0]

    color = Image.open(tmp_path / "masks/val/masks/a0.png").convert("RGB").getpixel((25, 15))
    assert "fish:{},{},{}::".format(*color) in (tmp_path / "masks/labelmap.txt").read_text()


@pytest.mark.parametrize(
    ("target", "expected_warnings"),
    [
        ("labelme", ["2 instances are bitmaps", "1 instances are crowds"]),
        ("coco", ["1 instances are ignore regions"]),
        ("voc", ["partly occluded by others"]),
        (
            "masks",
            [
                "merge with adjacent instances",
                "1 instances have only a box",
                "2 instances are model-lab",
            ],
        ),
    ],
)
def test_convert_warns_about_information_loss(uw_d2, source, tmp_path, target, expected_warnings):
    status, stdout = uw_d2("convert", source, "-o", tmp_path / "out", "--to", target)
    assert not status
    assert all(warning in stdout for warning in expected_warnings)


def test_voc_stores_more_than_255_instances(tmp_path):
    shapes = [build_square_shape(x=index % 32 * 2, y=index // 32, side=1) for index in range(1000)]
    write_labelme_sample(tmp_path / "in/a", shapes)
    convert_dataset(tmp_path / "in", tmp_path / "out", "voc")
    assert_same_instances(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize("target", [*INSTANCE_FORMATS, "yolo", "masks"])
def test_output_names_are_unique_and_inside_output_directory(tmp_path, target):
    names = ["../../a.png", "../../a.bmp", "../A.png", str(tmp_path / "far/a.png")]
    path = write_coco_dataset(
        tmp_path / "x/y/labels/in.json", ["../../fish"], [[("../../fish", 0, {})]] * 4
    )
    document = json.loads(path.read_text())
    for seed, (entry, name) in enumerate(zip(document["images"], names, strict=True)):
        entry["file_name"] = name
        save_image(path.parent / name, build_image(seed))
    path.write_text(json.dumps(document))
    before = set(tmp_path.rglob("*"))
    convert_dataset(path, tmp_path / "out", target)
    assert all(file.is_relative_to(tmp_path / "out") for file in set(tmp_path.rglob("*")) - before)
    assert (
        len({sample.image.read_bytes() for sample in read_dataset(tmp_path / "out").samples}) == 4
    )


@pytest.mark.parametrize("target", [*INSTANCE_FORMATS, "yolo", "masks"])
@pytest.mark.parametrize("orientation", [3, 6])
def test_labels_stay_aligned_with_exif_orientation(tmp_path, target, orientation):
    write_labelme_sample(tmp_path / "in/é a", [build_square_shape()])
    exif = Image.Exif()
    exif[0x0112] = orientation
    save_image(
        tmp_path / "in/é a.png", np.rot90(build_image(), 1 if orientation == 6 else 2), exif=exif
    )
    convert_dataset(tmp_path / "in", tmp_path / "out", target)
    (sample,) = read_dataset(tmp_path / "out").samples
    assert np.array_equal(read_image(sample.image), build_image())
    assert build_class_map(sample, ["background", "fish"])[10:30, 10:30].sum() == 400


def test_convert_never_overwrites_or_leaves_partial_output(source, tmp_path, monkeypatch):
    for output, message in {source / "train": "in use", source / "new": "lies inside"}.items():
        with pytest.raises(UserError, match=re.escape(message)):
            convert_dataset(source, output, "coco")

    def raise_interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("uw_d2.annotations.writer.write_coco", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        convert_dataset(source, tmp_path / "out", "coco")
    assert not (tmp_path / "out").exists()


@needs_real_data
@pytest.mark.parametrize("name", ["trashcan/val", "as-saved/trashcan-yolo", "as-saved/labelme-3"])
def test_real_masks_survive_chained_conversions(tmp_path, name):
    data = SHARED / name
    for target in ("voc", "labelme", "coco"):
        convert_dataset(data, data := tmp_path / target, target)
    assert_same_instances(SHARED / name, data)
