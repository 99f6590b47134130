import numpy as np
from PIL import Image

from benchmarks.score_validity import AUGMENTATIONS, write_copies
from tests.helpers import build_image, save_image
from uw_d2.annotations.splits import derive_split, group_copies
from uw_d2.structures.dataset import ClassMask, Instance, LabelEncoding, Sample

FISH = Instance("fish", (0, 0, 4, 4), 16, None)


def write_sample(path, image):
    return Sample(save_image(path, image), image.shape[:2], (FISH,), path)


def build_texture(seed, size=(192, 256)):
    coarse = np.random.default_rng(seed).integers(256, size=(size[0] // 8, size[1] // 8))
    image = Image.fromarray(coarse.astype(np.uint8))
    return np.array(image.resize(size[::-1], Image.Resampling.BICUBIC).convert("RGB"))


def test_augmented_copies_are_grouped_with_their_source_only(tmp_path):
    samples = [write_sample(tmp_path / f"{seed}.png", build_texture(seed)) for seed in range(14)]
    copies = [copy for _, copy in write_copies(samples, AUGMENTATIONS, tmp_path)]
    assert group_copies(samples + copies) == [*range(14)] * 2


def test_shared_caption_does_not_make_images_copies(tmp_path):
    images = [build_texture(seed) // 2 + 60 for seed in range(6)]
    for image in images:
        image[:48] = build_texture(99)[:48]
    samples = [write_sample(tmp_path / f"{n}.png", image) for n, image in enumerate(images)]
    assert group_copies(samples) == [*range(6)]


def test_roboflow_names_group_copies_in_any_directory(tmp_path):
    names = ["a/x_jpg.rf.1f", "b/x_jpg.rf.2e_jpg.rf.3d", "b/x", "a/y", "b/y", "a/z_jpg.rf.1f"]
    samples = [
        write_sample(tmp_path / f"{name}.png", build_image(seed)) for seed, name in enumerate(names)
    ]
    assert group_copies(samples) == [0, 0, 0, 3, 4, 5]


def test_renamed_crops_are_in_one_split(tmp_path):
    samples = [
        write_sample(tmp_path / f"{name}{copy}.png", build_texture(seed)[region])
        for seed, name in enumerate("abcdefghij")
        for copy, region in (("x", np.s_[:160, :220]), ("y", np.s_[24:, :30:-1]))
    ]
    train, val, _ = derive_split(samples)
    assert val and not {x.source.name[0] for x in train} & {x.source.name[0] for x in val}


def test_continuous_pan_is_split_with_a_message(tmp_path):
    strip = build_texture(0, (192, 1280))
    samples = [write_sample(tmp_path / f"f{n}.png", strip[:, 64 * n :][:, :256]) for n in range(16)]
    _, val, grouping = derive_split(samples)
    assert val and grouping == "runs of consecutive frames, some of which overlap"


def test_only_image_with_a_mask_class_stays_in_train(tmp_path):
    encoding = LabelEncoding(("sand", "coral"), (0, 1), "index")
    masks = [save_image(tmp_path / f"mask{n}.png", np.full((48, 64), n, np.uint8)) for n in (0, 1)]
    images = [save_image(tmp_path / f"{name}.png", build_image(ord(name))) for name in "abcde"]
    for rare in images:
        samples = [
            Sample(path, (48, 64), (), path, ClassMask(masks[path == rare], encoding))
            for path in images
        ]
        train, val, _ = derive_split(samples)
        assert val and rare in [sample.image for sample in train]
