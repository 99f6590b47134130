"""Small builders that the tests share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared" / "data"
needs_real_data = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")

SMALL_IMAGES = [
    *("INPUT.MIN_SIZE_TEST", "192", "INPUT.MIN_SIZE_TRAIN", "(176, 208)"),
    *("INPUT.WINDOW.SIZE", "96", "SEED", "1"),
]
# FW on a small pretrained backbone at a small size, which fits the synthetic seabed in seconds.
SMALL_FW = [
    *("MODEL.WEIGHTS", "hf://timm/resnet18.a1_in1k"),
    *("MODEL.RESNETS.DEPTH", "18", "MODEL.RESNETS.RES2_OUT_CHANNELS", "64"),
    *("MODEL.BACKBONE.FREEZE_AT", "5", "MODEL.ROI_BOX_HEAD.FC_DIM", "128"),
    *("MODEL.ROI_MASK_HEAD.NUM_CONV", "1", "MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", "32"),
    *SMALL_IMAGES,
]


def build_image(seed=0, size=(48, 64)):
    """A smooth random image that is unlike any other seed's."""
    coarse = np.random.default_rng(seed).integers(256, size=(12, 16, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))


def build_square_shape(label="fish", x=10, y=10, side=20, **fields):
    points = [[x, y], [x + side, y], [x + side, y + side], [x, y + side]]
    return {"label": label, "points": points, "shape_type": "polygon", **fields}


def write_labelme_sample(path, shapes, seed=0, size=(48, 64), **fields):
    """Write ``path.png`` and ``path.json``, and return the latter."""
    path.parent.mkdir(parents=True, exist_ok=True)
    image, labels = path.with_name(path.name + ".png"), path.with_name(path.name + ".json")
    Image.fromarray(build_image(seed, size)).save(image)
    document = {"imagePath": image.name, "imageHeight": size[0], "imageWidth": size[1]}
    labels.write_text(json.dumps(document | {"shapes": shapes} | fields))
    return labels


def write_coco_dataset(path, categories, objects, seed=0):
    """Write a COCO file, and an image beside it for each list of objects. Ids count from 0."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images, annotations = [], []
    for image_id, entries in enumerate(objects):
        name = f"{path.stem}{image_id}.png"
        Image.fromarray(build_image(seed + image_id)).save(path.parent / name)
        images.append({"id": image_id, "file_name": name, "height": 48, "width": 64})
        for label, x, fields in entries:
            polygon = np.ravel(build_square_shape(x=x, side=12)["points"]).tolist()
            annotation = {"bbox": [x, 10, 12, 12], "segmentation": [polygon], "area": 144}
            ids = {"image_id": image_id, "category_id": categories.index(label)}
            annotations.append(annotation | ids | {"id": len(annotations), "iscrowd": 0} | fields)
    listed = [{"id": n, "name": name} for n, name in enumerate(categories)]
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": listed})
    )
    return path


def save_image(path, pixels, palette=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(np.asarray(pixels))
    if palette is not None:
        image.putpalette(np.ravel(palette).tolist())
    image.save(path, **options)
    return path


def build_patch_image(seed, size=(120, 160)):
    """An image of three textures, and its class indices."""
    random = np.random.default_rng(seed)
    coarse = random.integers(256, size=(size[0] // 40, size[1] // 40, 3), dtype=np.uint8)
    smooth = np.array(Image.fromarray(coarse).resize(size[::-1], Image.Resampling.BICUBIC))
    indices = smooth.argmax(2).astype(np.uint8)
    colors = np.array([(30, 90, 160), (200, 180, 130), (60, 130, 60)])[indices]
    return (colors + random.integers(-25, 25, colors.shape)).astype(np.uint8), indices


def write_patch_dataset(directory, counts):
    """With palette masks, whose brightness is not their index."""
    write_text(directory / "classes.txt", "water\nsand\nweed\n")
    for seed, split in enumerate(name for name, count in counts.items() for _ in range(count)):
        rgb, indices = build_patch_image(seed)
        indices[:8] = 255
        save_image(directory / split / f"images/{seed}.png", rgb)
        palette = np.resize([(0, 0, 0), (128, 0, 0), (0, 128, 0)], (256, 3))
        save_image(directory / split / f"masks/{seed}.png", indices, palette)
    return directory


def write_text(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding)
    return path


def build_training_record(count, has_mask=True):
    """A 96x64 model input with ``count`` instances, and their class map."""
    import torch
    from detectron2.structures import BitMasks, Instances

    masks = torch.zeros(count, 64, 96, dtype=torch.bool)
    masks[:, 10:40, 20:60] = True
    instances = Instances(
        (64, 96),
        gt_masks=BitMasks(masks),
        gt_boxes=BitMasks(masks).get_bounding_boxes(),
        gt_classes=torch.zeros(count, dtype=torch.int64),
        gt_has_mask=torch.full((count,), has_mask),
    )
    image = torch.randint(256, (3, 64, 96), dtype=torch.uint8)
    return {"image": image, "instances": instances, "sem_seg": masks.any(0).byte()}


def compute_mask_iou(first, second):
    return np.logical_and(first, second).sum() / np.logical_or(first, second).sum()


def run_python(*arguments, env=None, **options):
    """Run Python in a new process."""
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | (env or {})
    return subprocess.run(command, capture_output=True, text=True, env=environment, **options)
