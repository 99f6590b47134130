import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from pycocotools import mask as coco_mask

from uw_d2.structures.masks import Mask, decode_run_lengths

margins = st.integers(0, 40)


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=9)), *[margins] * 4)
def test_rle_encoding_matches_pycocotools(bitmap, top, bottom, left, right):
    full_mask = np.pad(bitmap, ((top, bottom), (left, right)))
    rle = Mask(left, top, bitmap).to_rle(full_mask.shape)
    assert rle["counts"] == coco_mask.encode(np.asfortranarray(full_mask))["counts"].decode()
    runs = decode_run_lengths(rle)
    assert np.array_equal(np.repeat(np.arange(len(runs)) % 2, runs), full_mask.ravel("F"))


@given(st.integers(0, 1000))
def test_from_probabilities_matches_detectron2(seed):
    torch = pytest.importorskip("torch")
    from detectron2.layers import paste_masks_in_image

    rng = np.random.default_rng(seed)
    probabilities = rng.random((28, 28), np.float32)
    box = np.sort(rng.uniform(0, (90, 70), (2, 2)), axis=0).ravel().astype(np.float32)
    expected = paste_masks_in_image(
        torch.tensor(probabilities[None]), torch.tensor(box[None]), (70, 90)
    )[0]
    actual = Mask.from_probabilities(probabilities, box, (70, 90)).to_array((70, 90))
    assert (actual != expected.numpy()).sum() <= 1
