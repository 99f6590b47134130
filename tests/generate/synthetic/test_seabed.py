import numpy as np

from uw_d2.annotations.reader import read_dataset
from uw_d2.generate.synthetic.seabed import draw_seabed_image
from uw_d2.media.image_io import read_image
from uw_d2.structures.masks import rasterize_segmentation


def test_same_seed_gives_same_image_and_polygons():
    first, second = (draw_seabed_image(np.random.default_rng(3), (120, 160)) for _ in range(2))
    assert np.array_equal(first[0], second[0])
    assert first[1] == second[1]


def test_urchin_masks_cover_dark_pixels(seabed):
    dataset = read_dataset(seabed)
    assert dataset.classes == ["sea cucumber", "starfish", "urchin"]
    brightness_ratios = []
    for sample in dataset.splits["train"]:
        gray = read_image(sample.image).mean(2)
        for instance in sample.instances:
            mask = rasterize_segmentation(instance.segmentation, sample.size) > 0
            if instance.label == "urchin":
                brightness_ratios.append(gray[mask].mean() / np.median(gray[mask.any(1)]))
    assert len(brightness_ratios) > 20
    assert max(brightness_ratios) < 0.9
