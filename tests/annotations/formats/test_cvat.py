import math

import numpy as np
import pytest

from tests.annotations.layouts import read_layout, write_images
from tests.helpers import write_text
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.structures.masks import rasterize_segmentation


def write_cvat(directory, body):
    text = f"<annotations><version>1.1</version><meta/>{body}</annotations>"
    return write_text(directory / "annotations.xml", text)


def build_image_element(shapes="", attributes=""):
    return f'<image id="0" name="a.jpg" width="64" height="48" {attributes}>{shapes}</image>'


def test_shapes_are_read_as_drawn(tmp_path, capsys):
    shapes = """
        <box label="eel" xtl="17" ytl="20" xbr="47" ybr="28" rotation="90.00" source="auto"/>
        <polygon label="fish" points="0,0;10,0;10,10;0,10" group_id="1"/>
        <polygon label="fish" points="20,0;30,0;30,10;20,10" group_id="1"/>
        <ellipse label="ray" cx="32" cy="24" rx="20" ry="5" rotation="45"/>
        <mask label="crab" rle="1, 3, 2" left="5" top="7" width="3" height="2"/>
        <polyline label="whip" points="0,0;5,9;20,3"/><tag label="turbid"/>"""
    write_images(tmp_path, "images/a.jpg")
    write_cvat(tmp_path, build_image_element(shapes))
    eel, fish, ray, crab = read_dataset(tmp_path).samples[0].instances
    assert (eel.box, eel.segmentation, eel.description) == ((28, 9, 36, 39), None, "model-labelled")
    assert (fish.area, ray.area) == (200, pytest.approx(math.pi * 100, rel=0.03))
    ray_mask, crab_mask = (rasterize_segmentation(x.segmentation, (48, 64)) for x in (ray, crab))
    assert (ray_mask[34, 42], ray_mask[14, 42]) == (1, 0)
    assert np.argwhere(crab_mask).tolist() == [[7, 6], [7, 7], [8, 5]]
    assert "a polyline of 'whip'" in capsys.readouterr().err


def test_project_subsets_are_splits(tmp_path):
    subsets = {"train": "Train", "val": "Validation", "test": "Test"}
    expected = {split: f"images/{subset}/a.jpg" for split, subset in subsets.items()}
    write_images(tmp_path, *expected.values())
    body = "".join(build_image_element(attributes=f'subset="{x}"') for x in subsets.values())
    assert read_layout(write_cvat(tmp_path, body), tmp_path) == read_layout(tmp_path) == expected


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('<track id="0" label="fish"/>', "CVAT for images"),
        (
            build_image_element(
                '<mask label="x" rle="1,99" left="0" top="0" width="3" height="2"/>'
            ),
            "sum to 100",
        ),
    ],
)
def test_unreadable_export_names_the_cause(tmp_path, body, message):
    write_images(tmp_path, "a.jpg")
    with pytest.raises(UserError, match=message):
        read_dataset(write_cvat(tmp_path, body))
