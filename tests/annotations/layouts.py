"""Builders for datasets with the directory layouts of real tools."""

import json
import zlib

from tests.helpers import build_image, save_image, write_text
from uw_d2.annotations.reader import read_dataset

PENTAGON = [10, 10, 30, 10, 34, 20, 30, 30, 10, 30]


def write_images(root, *names):
    """Write 64x48 images whose content depends on their name."""
    for name in names:
        save_image(root / name, build_image(zlib.crc32(name.encode())))


def write_coco_file(path, names, label="fish", **fields):
    """Write one annotation with ``fields`` for each image name, and no images."""
    images = [
        {"id": index, "file_name": name, "width": 64, "height": 48}
        for index, name in enumerate(names)
    ]
    annotation = {"category_id": 1, "segmentation": [PENTAGON], **fields}
    annotations = [annotation | {"id": x["id"], "image_id": x["id"]} for x in images]
    categories = [{"id": 1, "name": label}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write_text(path, json.dumps(document))


def read_layout(path, root=None):
    """Return the space-separated image paths of each split, relative to ``root`` or ``path``."""
    return {
        name: " ".join(sorted(x.source.relative_to(root or path).as_posix() for x in samples))
        for name, samples in read_dataset(path, derive_validation=False).splits.items()
    }
