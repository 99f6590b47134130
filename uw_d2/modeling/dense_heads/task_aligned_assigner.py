"""Label assignment: each instance trains the locations near its center that predict it best."""

from typing import NamedTuple

import torch
from torch import Tensor

from uw_d2.layers.box_ops import compute_iou
from uw_d2.modeling.dense_heads.detection_head import DenseOutputs

LOCATIONS_PER_INSTANCE = 9


class Assignment(NamedTuple):
    """``K`` candidate locations for each of ``N`` instances, best first."""

    locations: Tensor
    """``(N, K)`` indices into the locations of the instance's image."""
    quality: Tensor
    """``(N, K)`` target scores, which are 0 for candidates that are not assigned."""


@torch.no_grad()
def assign_locations(
    outputs: DenseOutputs, batch_indices: Tensor, boxes: Tensor, classes: Tensor
) -> Assignment:
    """Task-aligned assignment (TOOD), with a Gaussian prior that stabilizes the first steps.

    Args:
        outputs: The head's predictions for the batch.
        batch_indices: ``(N,)`` image index of each ground-truth instance.
        boxes: ``(N, 4)`` XYXY boxes in input pixels.
        classes: ``(N,)`` class indices.
    """
    iou = compute_iou(boxes[:, None], outputs.boxes[batch_indices])
    centers, half_sizes = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    # However thin an instance is, the nearest locations count as inside it.
    half_sizes = half_sizes.maximum(outputs.strides.min())
    offsets = (outputs.centers - centers[:, None]) / half_sizes[:, None]
    prior = (-2 * offsets.square().sum(2)).exp() * (offsets.abs().amax(2) < 1)
    scores = outputs.logits[batch_indices, :, classes].sigmoid()
    alignment = prior * (iou + 0.01) ** 4 * scores.sqrt()

    # A location that is a candidate for several instances goes to the best aligned one.
    best = alignment.new_zeros(outputs.boxes.shape[:2]).scatter_reduce_(
        0, batch_indices[:, None].expand_as(alignment), alignment, "amax"
    )
    alignment = alignment * (alignment == best[batch_indices])
    alignment, locations = alignment.topk(min(LOCATIONS_PER_INSTANCE, alignment.shape[1]))
    relative = (alignment / alignment[:, :1].clamp(min=1e-30)).sqrt()
    return Assignment(locations, relative * iou.gather(1, locations).amax(1, keepdim=True))
