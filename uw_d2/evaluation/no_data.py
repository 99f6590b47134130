"""Excluding transparent and no-data pixels from evaluation."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask

from uw_d2.annotations.instance_builders import build_mask_instance
from uw_d2.media.image_io import detect_image_suffix, read_image_and_valid_mask
from uw_d2.structures.dataset import Instance, Sample
from uw_d2.structures.masks import (
    Mask,
    Rle,
    build_rectangle_polygon,
    convert_to_rle,
    subtract_rle,
)
from uw_d2.utils.file_io import hash_file


def read_no_data_region(sample: Sample) -> Rle | None:
    """Return the pixels without data in the image of ``sample``, or ``None`` if it has none."""
    if detect_image_suffix(sample.image).lower() in (".jpg", ".jpeg"):
        return None
    return _read_region(sample.image, hash_file(sample.image))


def is_mostly_inside(rle: Rle, region: Rle) -> bool:
    """Return whether more than half of the pixels of ``rle`` are in ``region``."""
    return bool(coco_mask.iou([rle], [region], [True])[0, 0] > 0.5)


def clip_ground_truth(sample: Sample, no_data: Rle) -> Sample:
    """Remove ``no_data`` from the masks of ``sample``. An instance mostly in it becomes a crowd."""

    def clip_instance(instance: Instance) -> Instance:
        segmentation = instance.segmentation or [build_rectangle_polygon(*instance.box)]
        rle = convert_to_rle(segmentation, sample.size)
        if instance.is_crowd or is_mostly_inside(rle, no_data):
            return replace(instance, is_crowd=True)
        remainder = subtract_rle(rle, no_data)
        if not instance.segmentation or coco_mask.area(remainder) == coco_mask.area(rle):
            return instance
        return build_mask_instance(instance.label, remainder, sample.size) or instance

    return replace(sample, instances=tuple(map(clip_instance, sample.instances)))


@lru_cache(maxsize=2**16)
def _read_region(path: Path, content_hash: str) -> Rle | None:
    _, valid_mask = read_image_and_valid_mask(path)
    if valid_mask is None:
        return None
    height, width = valid_mask.shape
    return Mask(0, 0, np.logical_not(valid_mask)).to_rle((height, width))
