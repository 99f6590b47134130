from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.data import DatasetCatalog
from detectron2.data import transforms as T
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.helpers import build_image, build_square_shape, write_labelme_sample
from uw_d2 import get_config, register_dataset
from uw_d2.data import cache
from uw_d2.data.build import build_train_loader
from uw_d2.data.cache import PreprocessedImageCache
from uw_d2.data.dataset_mapper import UnderwaterMapper
from uw_d2.enhance import enhance
from uw_d2.structures.masks import convert_to_rle, rasterize_segmentation

BASE_OVERRIDES = ["INPUT.ENHANCER", "none", "INPUT.COLOUR_JITTER", 0, "INPUT.MIN_SIZE_TEST", 72]
BASE_OVERRIDES += ["INPUT.MIN_SIZE_TRAIN", (60, 110), "INPUT.ROTATION.PROBABILITY", 0.8]


def build_record(directory, shapes):
    write_labelme_sample(directory / "a", shapes)
    register_dataset("mapped", directory)
    return DatasetCatalog.get("mapped_train")[0]


@pytest.fixture(scope="module")
def triangle_record(tmp_path_factory):
    """A red triangle on black, which has no flip or rotation symmetry."""
    points = [[8, 6], [50, 14], [20, 40]]
    record = build_record(tmp_path_factory.mktemp("t"), [{"label": "x", "points": points}])
    mask = rasterize_segmentation(record["annotations"][0]["segmentation"], (48, 64))
    red = mask[..., None] * [255, 0, 0]
    Image.fromarray(red.astype(np.uint8)).save(record["file_name"])
    return record


@given(st.integers(0, 999), st.sampled_from([0, 64]), st.booleans())
def test_augmented_masks_and_boxes_align_with_image(triangle_record, seed, crop_size, as_rle):
    overrides = [*BASE_OVERRIDES, "INPUT.WINDOW.SIZE", crop_size, "INPUT.WINDOW.FOCUS", 1]
    cfg = get_config("fw", [*overrides, "INPUT.ROTATION.DEGREES", [30, 45, 90, 180, 270]])
    (annotation,) = triangle_record["annotations"]
    if as_rle:
        annotation = annotation | {
            "segmentation": convert_to_rle(annotation["segmentation"], (48, 64))
        }
    np.random.seed(seed)
    model_input = UnderwaterMapper(cfg, True)(triangle_record | {"annotations": [annotation]})
    red = (model_input["image"][0].int() - model_input["image"][1] > 127).numpy()
    mask = model_input["instances"].gt_masks.tensor[0].numpy()
    assert (red & mask).sum() / (red | mask).sum() > 0.9
    assert np.abs(np.argwhere(red).mean(0) - np.argwhere(mask).mean(0)).max() < 0.5
    rows, columns = np.nonzero(mask)
    expected_box = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert model_input["instances"].gt_boxes.tensor[0].tolist() == expected_box


def test_all_eight_flip_and_rotation_combinations_occur(triangle_record):
    overrides = [*BASE_OVERRIDES, "INPUT.WINDOW.SIZE", 0, "INPUT.MIN_SIZE_TRAIN", (72, 72)]
    mapper = UnderwaterMapper(get_config("fw", overrides), True)
    image = mapper.image_cache.load(Path(triangle_record["file_name"]))[..., 0]
    expected_images = [
        np.rot90(flipped, rotation_count)
        for flipped in (image, image[::-1])
        for rotation_count in range(4)
    ]
    np.random.seed(0)
    actual_images = {mapper(triangle_record)["image"][0].numpy().tobytes() for _ in range(100)}
    assert actual_images == {expected.tobytes() for expected in expected_images}


def test_image_without_instances_is_mapped(tmp_path):
    model_input = UnderwaterMapper(get_config("fw"), True)(build_record(tmp_path, []))
    assert len(model_input["instances"].gt_masks) == 0
    assert model_input["image"].shape == (3, 192, 192)


def test_images_are_resized_as_in_detectron2_then_enhanced(tmp_path):
    model_input = UnderwaterMapper(get_config("fw"), False)(build_record(tmp_path, []))
    resized = T.ResizeShortestEdge(360, 640).get_transform(build_image()).apply_image(build_image())
    assert np.array_equal(model_input["image"].permute(1, 2, 0), enhance(resized, "wac"))


def test_image_cache_is_keyed_by_content_method_and_size(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(cache, "enhance", lambda *args: calls.append(1) or enhance(*args))
    path = tmp_path / "a.png"
    for seed, min_size, method, expected_call_count in [
        (101, 48, "wac", 1),
        (101, 48, "wac", 1),
        (101, 48, "lac", 2),
        (101, 24, "lac", 3),
        (102, 48, "lac", 4),
    ]:
        Image.fromarray(build_image(seed)).save(path)
        loaded = PreprocessedImageCache(min_size, 640, method).load(path)
        assert (len(calls), len(loaded)) == (expected_call_count, min_size)
    assert np.array_equal(loaded, enhance(build_image(102), "lac"))


def test_train_size_above_test_size_preserves_resolution(tmp_path):
    record = build_record(tmp_path, [])
    noise = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(record["file_name"])
    overrides = [*BASE_OVERRIDES, "INPUT.MIN_SIZE_TEST", 12, "INPUT.MIN_SIZE_TRAIN", (48, 48)]
    overrides += ["INPUT.ROTATION.PROBABILITY", 0, "INPUT.RANDOM_FLIP", "none"]
    model_input = UnderwaterMapper(get_config("fw", overrides), True)(record)
    assert np.array_equal(model_input["image"].permute(1, 2, 0), noise)


def test_worker_batches_equal_those_of_the_main_process(tmp_path):
    build_record(tmp_path, [build_square_shape(), build_square_shape("eel", x=35)])
    overrides = [*BASE_OVERRIDES, "INPUT.MIN_SIZE_TRAIN", (72, 72), "INPUT.ROTATION.PROBABILITY", 0]
    overrides += ["INPUT.RANDOM_FLIP", "none"]
    overrides += ["DATASETS.TRAIN", ["mapped_train"], "DATASETS.TEST", []]
    batches = []
    for worker_count in (0, 2):
        cfg = get_config("fw", [*overrides, "DATALOADER.NUM_WORKERS", worker_count])
        batch = next(iter(build_train_loader(cfg)))
        fields = [(record["image"], *record["instances"].get_fields().values()) for record in batch]
        batches.append([[getattr(value, "tensor", value) for value in row] for row in fields])
    torch.testing.assert_close(*batches, rtol=0, atol=0)
