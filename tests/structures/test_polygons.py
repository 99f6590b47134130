import cv2
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from tests.helpers import compute_mask_iou
from uw_d2.structures.masks import Mask, rasterize_segmentation, split_map_by_value, subtract_rle
from uw_d2.structures.polygons import trace_polygons


@st.composite
def generate_bitmaps(draw):
    rng = np.random.default_rng(draw(st.integers(0, 10**6)))
    noise = rng.random((draw(st.integers(1, 50)), draw(st.integers(1, 50))))
    blurred = cv2.blur(noise, [draw(st.integers(1, 9))] * 2)
    return blurred >= np.median(blurred)


@given(generate_bitmaps(), st.integers(0, 2), st.integers(0, 2))
def test_polygons_reproduce_bitmap(bitmap, x, y):
    size = bitmap.shape[0] + y, bitmap.shape[1] + x
    mask = Mask(x, y, bitmap)
    assert (
        compute_mask_iou(rasterize_segmentation(trace_polygons(mask), size), mask.to_array(size))
        >= 0.98
    )


def test_annulus_becomes_one_simplified_polygon_with_hole():
    radius = np.hypot(*np.mgrid[-100:100, -100:100])
    (polygon,) = trace_polygons(Mask(0, 0, (radius < 90) & (radius > 3)))
    assert len(polygon) < 2 * 80
    assert not rasterize_segmentation([polygon], (200, 200))[99:102, 99:102].any()


@given(generate_bitmaps(), st.integers(0, 2))
def test_rle_decoding_subtraction_and_splitting_match_pycocotools(bitmap, margin):
    bitmap = np.pad(bitmap, margin)
    rle = coco_mask.encode(np.asfortranarray(bitmap))
    assert np.array_equal(Mask.from_segmentation(rle, bitmap.shape).to_array(bitmap.shape), bitmap)
    flipped = coco_mask.encode(np.asfortranarray(bitmap[::-1]))
    assert np.array_equal(coco_mask.decode(subtract_rle(rle, flipped)), bitmap & ~bitmap[::-1])
    values = bitmap + 2 * bitmap[::-1]
    rles = split_map_by_value(values)
    assert set(rles) == set(values.flat)
    assert all(np.array_equal(coco_mask.decode(rles[value]), values == value) for value in rles)
