import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from uw_d2.structures.duplicates import suppress_duplicates
from uw_d2.structures.masks import Mask
from uw_d2.structures.prediction import Detection


def build_detection(label, score, box, bitmap=None):
    left, top, right, bottom = box
    bitmap = np.ones((bottom - top, right - left), bool) if bitmap is None else bitmap
    return Detection(label, score, box, Mask(left, top, bitmap))


@pytest.mark.parametrize(
    ("label", "box", "is_duplicate"),
    [
        pytest.param("shark", (10, 0, 110, 40), True, id="stacked"),
        pytest.param("ray", (10, 0, 110, 40), True, id="stacked, of another class"),
        pytest.param("shark", (0, 0, 25, 30), True, id="part"),
        pytest.param("ray", (0, 0, 25, 30), False, id="nested, of another class"),
        pytest.param("shark", (40, 10, 50, 20), False, id="small, in front"),
        pytest.param("shark", (100, 0, 200, 40), False, id="touching"),
        pytest.param("shark", (50, 0, 150, 40), False, id="half overlapping"),
    ],
)
@pytest.mark.parametrize("score", [0.3, 0.9])
def test_only_higher_score_of_one_instance_is_kept(label, box, is_duplicate, score):
    pair = [build_detection("shark", 0.6, (0, 0, 100, 40)), build_detection(label, score, box)]
    expected = sorted([0.6, score], reverse=True)[: 1 if is_duplicate else 2]
    assert [x.score for x in suppress_duplicates(pair)] == expected


def test_touching_instances_with_equal_boxes_are_kept():
    triangle, box = np.tri(40, dtype=bool), (0, 0, 40, 40)
    pair = [build_detection("eel", 0.9, box, triangle), build_detection("eel", 0.8, box, ~triangle)]
    assert len(suppress_duplicates(pair)) == 2


@given(st.integers(0, 9999), st.integers(0, 30), st.floats(0, 1))
def test_matches_pycocotools_overlaps_at_any_threshold(seed, count, threshold):
    rng, detections = np.random.default_rng(seed), []
    for score in sorted(rng.random(count), reverse=True):
        (x, y), (width, height) = rng.integers(0, 20, 2).tolist(), rng.integers(0, 30, 2).tolist()
        box, bitmap = (x, y, x + width, y + height), rng.random((height, width)) < 0.97
        detections.append(build_detection(rng.choice(["a", "b"]), score, box, bitmap))

    def is_same_instance(*pair):
        rles = [coco_mask.encode(np.asfortranarray(x.mask.to_array((50, 50)))) for x in pair]
        smaller, larger = sorted(coco_mask.area(rles).tolist())
        intersection = int(coco_mask.area(coco_mask.merge(rles, intersect=True)))
        is_part = 10 * intersection > 9 * smaller and 20 * smaller >= larger
        is_stacked = 2 * intersection > smaller + larger - intersection
        return is_stacked or (is_part and pair[0].label == pair[1].label)

    expected = []
    for detection in detections:
        if not any(is_same_instance(detection, other) for other in expected):
            expected.append(detection)
    actual = suppress_duplicates(x for x in reversed(detections) if x.score >= threshold)
    assert [x.score for x in actual] == [x.score for x in expected if x.score >= threshold]
