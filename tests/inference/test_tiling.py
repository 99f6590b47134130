"""Tiling, with a fake network that detects bright components, so the ground truth is known."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import compute_mask_iou
from tests.inference.fake_networks import METADATA, FakeNetwork, draw_discs
from uw_d2.errors import UserError
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.tiling import build_tiles


def assert_components_detected_once(prediction, image):
    label_count, labels = cv2.connectedComponents(image[..., 0])
    assert len(prediction) == label_count - 1
    component_ids = [np.bincount(labels[x.mask.slices][x.mask.bitmap]).argmax() for x in prediction]
    assert sorted(component_ids) == list(range(1, label_count))
    for detection, component_id in zip(prediction, component_ids, strict=True):
        assert (
            compute_mask_iou(detection.mask.to_array(prediction.size), labels == component_id) > 0.8
        )


@given(st.integers(1, 3000), st.integers(1, 3000), st.floats(0.05, 2))
def test_cores_partition_image_and_are_inside_their_tiles(height, width, scale):
    coverage = np.zeros((height, width), np.uint8)
    for tile in build_tiles((height, width), scale, 128):
        left, top, right, bottom = tile.core
        coverage[top:bottom, left:right] += 1
        assert 0 <= tile.left <= left < right <= tile.right <= width
        assert 0 <= tile.top <= top < bottom <= tile.bottom <= height
        assert max(tile.input_size) <= 129
    assert (coverage == 1).all()


@given(st.integers(0, 999), st.integers(130, 330), st.integers(130, 330), st.integers(6, 30))
def test_instances_across_tile_boundaries_are_counted_once(seed, height, width, radius):
    image = draw_discs(seed, (height, width), radius)
    assert_components_detected_once(
        InstancePredictor(FakeNetwork(), METADATA, scale=1)(image), image
    )


def test_instance_spanning_several_tiles_is_one_detection():
    image = np.zeros((300, 500, 3), np.uint8)
    cv2.line(image, (20, 30), (480, 270), (255, 255, 255), 15)
    assert_components_detected_once(
        InstancePredictor(FakeNetwork(), METADATA, scale=1)(image), image
    )


def test_image_of_training_size_takes_one_forward_pass():
    network = FakeNetwork()
    InstancePredictor(network, METADATA)(draw_discs(0, (96, 128), 12))
    assert network.call_count == 1


def test_with_scale_and_with_limit_leave_original_predictor_unchanged():
    predictor, image = (
        InstancePredictor(FakeNetwork(), METADATA, scale=0),
        draw_discs(0, (192, 256), 16),
    )
    assert predictor.with_scale(1)(image).tile_count > 1
    limited = predictor.with_limit(max_detections=2, min_score=0.1)
    assert (len(limited(image)), limited.thresholds) == (2, {"patch": 0.1})
    predictor.thresholds["patch"] = 1.0
    assert (predictor(image).tile_count, predictor.thresholds) == (1, {"patch": 0.5})
    assert_components_detected_once(predictor(image), image)
    with pytest.raises(AttributeError):
        predictor.scale = 1
    with pytest.raises(UserError, match="scale is 5"):
        predictor.with_scale(5)
