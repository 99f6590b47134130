import numpy as np
import pytest
import torch

from uw_d2.data.augmentations import apply_class_mix


def build_record(classes, size):
    """Return a record in which each pixel's value is its class."""
    class_map = torch.from_numpy(np.random.choice(classes, size).astype(np.uint8))
    return {"image": class_map.repeat(3, 1, 1), "sem_seg": class_map}


@pytest.mark.parametrize("seed", range(5))
def test_class_mix_pastes_all_pixels_of_half_the_donor_classes(seed):
    np.random.seed(seed)
    donor, recipient = build_record([1, 2, 3, 4, 255], (30, 20)), build_record([0], (24, 28))
    _, mixed = apply_class_mix([donor, recipient], 1.0)

    assert torch.equal(mixed["image"], mixed["sem_seg"].expand(3, 24, 28))
    pasted_classes = mixed["sem_seg"].unique()[1:]
    assert len(pasted_classes) == 2 and 255 not in pasted_classes
    donor_class_map = donor["sem_seg"][:24]
    assert torch.equal(
        mixed["sem_seg"][:, :20], donor_class_map * torch.isin(donor_class_map, pasted_classes)
    )
    assert not recipient["image"].any() and not recipient["sem_seg"].any()


def test_class_mix_follows_probability_and_skips_unlabeled_donor():
    np.random.seed(0)
    batch = [build_record([1, 2], (4, 4)) for _ in range(400)]
    is_mixed = [
        new is not old for new, old in zip(apply_class_mix(batch, 0.25), batch, strict=True)
    ]
    assert np.mean(is_mixed) == pytest.approx(0.25, abs=0.06)
    _, mixed = apply_class_mix([build_record([255], (4, 4)), batch[0]], 1.0)
    assert torch.equal(mixed["sem_seg"], batch[0]["sem_seg"])
