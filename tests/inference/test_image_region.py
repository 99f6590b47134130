"""Valid masks, and images that are read in windows."""

import tracemalloc

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.inference.fake_networks import (
    METADATA,
    SEMANTIC_METADATA,
    FakeNetwork,
    draw_discs,
    segment_by_color,
)
from uw_d2 import UserError, load_model
from uw_d2.generate.synthetic.seabed import draw_seabed_image
from uw_d2.inference import image_region, semantic_predictor
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.semantic_predictor import SemanticPredictor


class StripedImage:
    """Computes windows of red, green and blue horizontal stripes on demand."""

    def __init__(self, height, width, stripe_height):
        self.shape, self.stripe_height = (height, width, 3), stripe_height

    def get_classes(self, rows):
        return np.arange(self.shape[0])[rows] // self.stripe_height % 3

    def __getitem__(self, slices):
        colors = 255 * np.eye(3, dtype=np.uint8)[self.get_classes(slices[0])]
        return colors[:, None].repeat(len(range(self.shape[1])[slices[1]]), 1)


def pad_with_noise(image):
    canvas = np.random.default_rng(0).integers(256, size=(*np.add(image.shape[:2], 90), 3))
    canvas, valid_mask = canvas.astype(np.uint8), np.zeros(canvas.shape[:2], bool)
    canvas[30:-60, 70:-20], valid_mask[30:-60, 70:-20] = image, True
    return canvas, valid_mask


@pytest.mark.parametrize("scale", [0, 1])
def test_detections_equal_those_of_valid_part(scale):
    predictor = InstancePredictor(FakeNetwork(), METADATA, scale=scale)
    image = draw_discs(0, (150, 200), 12)
    canvas, valid_mask = pad_with_noise(image)
    (actual,), expected = predictor.predict_batch([canvas], [valid_mask]), predictor(image)
    assert actual.size == canvas.shape[:2] and len(expected) > 5
    for first, second in zip(actual, expected, strict=True):
        assert np.allclose(first.box, np.add(second.box, [70, 30] * 2))
        cropped = first.mask.to_array(actual.size)[30:-60, 70:-20]
        assert np.array_equal(cropped, second.mask.to_array(expected.size))


def test_shipped_model_cover_equals_that_of_valid_part():
    predictor = load_model("suim", threads=1)
    image = draw_seabed_image(np.random.default_rng(0), (200, 200))[0]
    canvas, valid_mask = pad_with_noise(image)
    actual = predictor(canvas, valid_mask)
    assert actual.cover() == predictor(image).cover()
    assert np.array_equal(actual.indices == 255, ~valid_mask)


@given(st.integers(0, 999), st.sampled_from([0, 0.3, 1, 2]))
def test_invalid_pixels_do_not_reach_network(seed, scale):
    def segment(rgb):
        assert np.abs(rgb - np.array([20, 200, 90])).max() <= 4
        return segment_by_color(rgb)

    rng = np.random.default_rng(seed)
    valid_mask = cv2.resize(rng.random((4, 5)), (230, 170)) > 0.5
    valid_mask &= rng.random(valid_mask.shape) > 0.1
    noise = rng.integers(256, size=(170, 230, 3))
    image = np.where(valid_mask[..., None], [20, 200, 90], noise).astype(np.uint8)
    prediction = SemanticPredictor(segment, SEMANTIC_METADATA, scale)(image, valid_mask)
    assert np.array_equal(prediction.indices, np.where(valid_mask, 1, 255))


def test_reflections_in_invalid_pixels_are_not_counted():
    image, valid_mask = np.zeros((96, 128, 3), np.uint8), np.ones((96, 128), bool)
    valid_mask[1:, 64:] = False
    image[30:45, 40:55] = image[60:80, 60:90] = 255
    prediction = InstancePredictor(FakeNetwork(), METADATA)(image, valid_mask)
    assert [x.box for x in prediction] == [(40, 30, 55, 45)]


def test_tiles_without_valid_pixels_are_skipped():
    network, image = FakeNetwork(), np.zeros((500, 500, 3), np.uint8)
    predictor, valid_mask = InstancePredictor(network, METADATA, scale=1), image[..., 0] > 0
    assert (len(predictor(image, valid_mask)), network.call_count) == (0, 0)
    assert (SemanticPredictor(None, SEMANTIC_METADATA, 1)(image, valid_mask).indices == 255).all()
    valid_mask[:20, :20] = valid_mask[-20:, -20:] = True
    assert (predictor(image, valid_mask).tile_count, network.call_count) == (25, 2)


def test_small_valid_region_is_not_magnified_to_input_size():
    valid_mask = np.zeros((96, 128), bool)
    valid_mask[:10, :10] = True
    predictor = SemanticPredictor(segment_by_color, SEMANTIC_METADATA)
    assert predictor(np.zeros((96, 128, 3), np.uint8), valid_mask).scale == 2


def test_boundary_keeps_instances_that_are_at_least_half_inside():
    image, boundary = np.zeros((96, 128, 3), np.uint8), np.zeros((96, 128), bool)
    image[5:20, 10:30] = image[25:40, 45:65] = image[45:60, 55:75] = image[65:80, 90:110] = 255
    boundary[:, :60] = True
    prediction = InstancePredictor(FakeNetwork(), METADATA)(image).restrict(boundary)
    assert [(x.box, x.mask.area) for x in prediction] == [
        ((10, 5, 30, 20), 300),
        ((45, 25, 60, 40), 225),
    ]


def test_valid_mask_of_another_shape_raises_user_error():
    with pytest.raises(UserError, match=r"valid_mask has shape \(9, 8\)"):
        InstancePredictor(None, METADATA)(np.zeros((8, 9, 3), np.uint8), np.ones((9, 8), bool))


@given(st.integers(1, 400), st.integers(1, 400), st.sampled_from([0.5, 1, 1.3]))
def test_windows_partition_image_and_have_correct_classes(height, width, scale):
    image, coverage = StripedImage(height, width, 50), np.zeros((height, width), int)
    predictor = SemanticPredictor(segment_by_color, SEMANTIC_METADATA, scale)
    for (left, top, right, bottom), window in predictor.predict_windows(image):
        coverage[top:bottom, left:right] += 1
        is_interior = np.abs(np.arange(top, bottom) % 50 - 25) < 18
        expected = image.get_classes(slice(top, bottom))[is_interior, None]
        assert (window.indices[is_interior] == expected).all()
    assert (coverage == 1).all()


def test_banded_reading_and_resizing_match_single_pass(monkeypatch):
    image = cv2.resize(
        np.random.default_rng(0).integers(256, size=(9, 9, 3)).astype("u1"), (500, 400)
    )
    predictor = SemanticPredictor(segment_by_color, SEMANTIC_METADATA, 0)
    expected = predictor(image).indices
    monkeypatch.setattr(image_region, "_MAX_READ_PIXELS", 30_000)
    monkeypatch.setattr(semantic_predictor, "_MAX_WINDOW_PIXELS", 11_000)
    assert np.mean(predictor(image).indices == expected) > 0.9999


def test_memory_of_windowed_prediction_does_not_grow_with_height():
    predictor, peaks = SemanticPredictor(segment_by_color, SEMANTIC_METADATA, 1), []
    for height in (500, 5000):
        tracemalloc.start()
        windows = predictor.predict_windows(StripedImage(height, 500, 50))
        assert sum(window.indices.size for _, window in windows) == height * 500
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


@pytest.mark.parametrize("size", [(8, 100_000), (100_000, 8)])
@pytest.mark.parametrize("name", ["urpc", "suim"])
def test_strip_is_predicted_without_scale(name, size):
    assert load_model(name, threads=1)(np.zeros((*size, 3), np.uint8)).size == size
