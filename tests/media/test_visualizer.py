from pathlib import Path

import numpy as np
import pytest
from matplotlib import font_manager

from uw_d2.media.caption_layout import lay_out_captions
from uw_d2.media.visualizer import OverlayItem, _load_font, draw_overlay_items, draw_prediction
from uw_d2.structures.masks import Mask
from uw_d2.structures.prediction import Detection, Prediction


def test_hard_coded_font_path_is_a_font_that_matplotlib_lists():
    """The visualizer builds this path itself, to avoid importing Matplotlib."""
    fonts = font_manager.fontManager.ttflist
    expected_paths = {Path(font.fname).resolve() for font in fonts if font.name == "DejaVu Sans"}
    assert Path(_load_font(13).path).resolve() in expected_paths


@pytest.mark.parametrize("box_count", [12, 2000])
def test_captions_are_disjoint_and_inside_image(box_count):
    corners = np.random.default_rng(0).uniform(-10, 280, (box_count, 2))
    boxes = np.hstack([corners, corners + 30]).tolist()
    captions = lay_out_captions(boxes, [(13, 70)] * box_count, (300, 300))
    coverage = np.zeros((300, 300), int)
    for left, top, right, bottom in filter(None, captions):
        coverage[top:bottom, left:right] += 1
    assert all(captions[:12])
    assert (coverage.max(), coverage.sum()) == (1, 13 * 70 * sum(map(bool, captions)))


def test_captions_of_identical_boxes_are_each_drawn_in_full():
    background, box = np.zeros((200, 300, 3), np.uint8), (100, 80, 120, 100)
    colors = [(255, 0, 0), (0, 255, 0), (0, 0, 255)]
    empty_mask = Mask(0, 0, np.zeros((0, 0), bool))
    items = [OverlayItem("urchin 90%", color, box, empty_mask) for color in colors]
    single = draw_overlay_items(background, items[:1])[..., 0]
    combined = draw_overlay_items(background, items)
    assert (combined.sum((0, 1)) >= single.sum()).all()
    # Only the leader lines may cross.
    assert np.count_nonzero((combined > 64).sum(2) > 1) < 10


def test_prediction_is_scaled_to_downscaled_image():
    detection = Detection("a", 0.9, (400, 200, 480, 280), Mask(400, 200, np.ones((80, 80), bool)))
    prediction = Prediction((detection,), (400, 800), ("a",))
    overlay = draw_prediction(np.zeros((100, 200, 3), np.uint8), prediction)
    assert overlay[50:70, 100:120].any(2).all()
    assert not overlay[73:].any()
