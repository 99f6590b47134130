import json

import cv2
import numpy as np
import pytest
import supervision
from PIL import Image

from tests.annotations.layouts import PENTAGON, write_coco_file, write_images
from tests.helpers import build_image
from uw_d2.annotations.reader import inspect_dataset, read_dataset
from uw_d2.errors import UserError
from uw_d2.structures.masks import Mask, rasterize_segmentation


def read_annotation(directory, **fields):
    write_images(directory, "a.jpg")
    dataset, diagnostics = inspect_dataset(
        write_coco_file(directory / "a.json", ["a.jpg"], **fields)
    )
    assert not diagnostics.errors
    return dataset.samples[0].instances[0], "".join(diagnostics.warnings)


@pytest.mark.parametrize("degrees", [0, 30, 90, 200.5])
@pytest.mark.parametrize("convention", ["cvat", "cvat with polygon", "detectron2"])
def test_rotated_box_gives_its_enclosing_box(tmp_path, degrees, convention):
    fields = {"bbox": [17, 20, 30, 8], "attributes": {"occluded": False, "rotation": degrees}}
    if convention == "detectron2":
        fields = {"bbox": [32, 24, 30, 8, -degrees], "bbox_mode": 4}
    has_polygon = degrees and convention == "cvat with polygon"
    polygons = [[17, 20, 47, 20, 47, 28, 17, 28]] if has_polygon else []
    instance, _ = read_annotation(tmp_path, segmentation=polygons, **fields)
    corners = cv2.boxPoints(((32, 24), (30, 8), degrees))
    assert instance.box == pytest.approx([*corners.min(0), *corners.max(0)], abs=1e-4)
    assert instance.segmentation is None


def test_corner_boxes_are_converted_if_declared_and_otherwise_reported(tmp_path):
    fields = {"segmentation": [], "bbox": [30, 20, 60, 40]}
    assert read_annotation(tmp_path, bbox_mode=0, **fields)[0].box == (30, 20, 60, 40)
    assert "may be x1,y1,x2,y2" in read_annotation(tmp_path, **fields)[1]
    assert not read_annotation(tmp_path, segmentation=[], bbox=[30, 20, 35, 28])[1]


def test_normalized_boxes_are_rejected(tmp_path):
    write_images(tmp_path, "a.jpg")
    write_coco_file(tmp_path / "a.json", ["a.jpg"], segmentation=[], bbox=[0.1, 0.1, 0.5, 0.5])
    with pytest.raises(UserError, match="expected pixels"):
        read_dataset(tmp_path)


@pytest.mark.parametrize(("score", "description"), [(1.0, ""), (0.5, "model-labelled, score 0.50")])
def test_score_of_one_is_not_model_labelled(tmp_path, score, description):
    assert read_annotation(tmp_path, score=score)[0].description == description


@pytest.mark.parametrize(
    ("polygon", "is_reported"),
    [
        ([10, 30, 22, 10, 34, 30], True),
        ([10, 30, 22, 10, 34, 30, 10, 30], False),
        (PENTAGON, False),
    ],
)
def test_open_line_is_reported(tmp_path, polygon, is_reported):
    _, warnings = read_annotation(tmp_path, segmentation=[polygon], bbox=[10, 10, 24, 20], area=480)
    assert ("open lines" in warnings) == is_reported


def test_supervision_masks_with_holes_or_parts_are_instances(tmp_path):
    masks = np.zeros((3, 48, 64), bool)
    masks[:, 5:25, 5:25], masks[1, 10:15, 10:15], masks[2, 30:40, 30:40] = True, False, True
    write_images(tmp_path, "a.jpg")
    detections = supervision.Detections(
        supervision.mask_to_xyxy(masks), masks, class_id=np.zeros(3, int)
    )
    image, path = str(tmp_path / "a.jpg"), tmp_path / "a.json"
    dataset = supervision.DetectionDataset(["fish"], [image], {image: detections})
    dataset.as_coco(annotations_path=str(path))
    assert [x["iscrowd"] for x in json.loads(path.read_text())["annotations"]] == [0, 1, 1]
    instances = read_dataset(tmp_path).samples[0].instances
    assert [instance.is_crowd for instance in instances] == [False] * 3
    assert np.array_equal(rasterize_segmentation(instances[1].segmentation, (48, 64)), masks[1])


@pytest.mark.parametrize(
    ("flag", "has_hole", "is_crowd"), [(True, True, False), (True, False, True), (1, True, True)]
)
def test_only_boolean_iscrowd_on_a_complex_mask_is_ignored(tmp_path, flag, has_hole, is_crowd):
    bitmap = np.ones((9, 9), bool)
    bitmap[4, 4] = not has_hole
    rle = Mask(5, 5, bitmap).to_rle((48, 64))
    assert read_annotation(tmp_path, segmentation=rle, iscrowd=flag)[0].is_crowd == is_crowd


@pytest.mark.parametrize(("orientation", "message"), [(6, "EXIF rotation"), (1, "Restore the")])
def test_swapped_size_names_exif_only_if_it_is_the_cause(tmp_path, orientation, message):
    exif = Image.Exif()
    exif[0x0112] = orientation
    size = (48, 64) if orientation == 6 else (64, 48)
    Image.fromarray(build_image(size=size)).save(tmp_path / "a.jpg", exif=exif)
    with pytest.raises(UserError, match=message):
        read_dataset(write_coco_file(tmp_path / "a.json", ["a.jpg"]))
