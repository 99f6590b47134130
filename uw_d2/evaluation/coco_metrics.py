"""COCO's AP and AR, at any limit on detections."""

import io
import math
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from typing import Any

import numpy as np
from detectron2.evaluation.fast_eval_api import COCOeval_opt
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from uw_d2.annotations.formats.coco import BOX_ONLY, CocoEntry, ImageId, build_coco_ground_truth
from uw_d2.structures.dataset import Sample

COCO_MAX_DETECTIONS = 100
_IOU_50, _IOU_75 = 0, 5
"""Indices into COCO's IoU thresholds."""


def compute_coco_metrics(
    samples: Mapping[ImageId, Sample],
    results: Sequence[CocoEntry],
    classes: Sequence[str],
    task: str,
    max_detections: int,
) -> dict[str, float]:
    """Return the percentages that ``COCOEvaluator`` gives, and the mean recall as ``AR``.

    Args:
        samples: The ground truth. An instance with only a box is ignored for ``segm``.
        results: COCO results, whose ``category_id`` indexes ``classes``.
        task: ``"bbox"`` or ``"segm"``.
        max_detections: For each image and class, as in pycocotools.
    """
    ground_truth = build_coco_ground_truth(samples, classes)
    for annotation in ground_truth["annotations"]:
        if annotation.get(BOX_ONLY):
            annotation["iscrowd"] = int(task == "segm")
    detections = [
        result
        | {"id": number, "category_id": result["category_id"] + 1, "iscrowd": 0}
        | {"area": _compute_area(result, task)}
        for number, result in enumerate(results, 1)
    ]
    with redirect_stdout(io.StringIO()):
        evaluation = COCOeval_opt(
            _build_index(ground_truth),
            _build_index(ground_truth | {"annotations": detections}),
            task,
        )
        evaluation.params.maxDets = [max_detections]
        evaluation.evaluate()
        evaluation.accumulate()
    # The axes are IoU threshold, recall, class and area range.
    precision, recall = evaluation.eval["precision"][..., 0], evaluation.eval["recall"][..., 0]
    all_areas = precision[..., 0]
    return {
        "AP": _compute_mean(all_areas),
        "AP50": _compute_mean(all_areas[_IOU_50]),
        "AP75": _compute_mean(all_areas[_IOU_75]),
        **{
            f"AP{size}": _compute_mean(precision[..., index]) for index, size in enumerate("sml", 1)
        },
        **{
            f"AP-{name}": _compute_mean(all_areas[..., index]) for index, name in enumerate(classes)
        },
        "AR": _compute_mean(recall[..., 0]),
    }


def _compute_area(result: CocoEntry, task: str) -> float:
    if task == "segm":
        return float(coco_mask.area(result["segmentation"]))
    return float(result["bbox"][2] * result["bbox"][3])


def _build_index(document: CocoEntry) -> COCO:
    index = COCO()
    index.dataset = document
    index.createIndex()
    return index


def _compute_mean(values: NDArray[Any]) -> float:
    """pycocotools marks entries without ground truth with -1."""
    valid = values[values > -1]
    return float(100 * np.mean(valid)) if valid.size else math.nan
