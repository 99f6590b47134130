"""Detectron2's ``Matcher`` and ``subsample_labels``, for all images of a batch at once."""

from collections.abc import Sequence

import torch
from detectron2.modeling.matcher import Matcher
from detectron2.structures import Instances
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from uw_d2.layers.box_ops import compute_iou

POSITIVE, NEGATIVE, IGNORED = 1, 0, -1
_MAX_IOU_ELEMENTS = 2**26


def stack_padded(tensors: Sequence[Tensor]) -> Tensor:
    """Stack ``B`` tensors ``(N_i, ...)`` as ``(B, N, ...)``, with zero padding and ``N >= 1``."""
    placeholder = tensors[0].new_zeros(1, *tensors[0].shape[1:])
    return pad_sequence([*tensors, placeholder], batch_first=True)[:-1]


def stack_ground_truth_boxes(targets: Sequence[Instances]) -> Tensor:
    """Return the ``gt_boxes`` of ``targets`` as ``(B, G, 4)``, padded with empty boxes."""
    return stack_padded([target.gt_boxes.tensor for target in targets])


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Select ``(B, K, C)`` from ``values`` ``(B, N, C)`` by per-image ``indices`` ``(B, K)``."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def match_boxes(matcher: Matcher, gt_boxes: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Match anchors or proposals with the ground truth, by the thresholds of ``matcher``.

    Args:
        gt_boxes: ``(B, G, 4)``, padded with empty boxes.
        boxes: ``(B, N, 4)`` anchors or proposals.

    Returns:
        The index of the best ground-truth box and the match label, both ``(B, N)``.
    """
    chunk_size = max(_MAX_IOU_ELEMENTS // (gt_boxes.shape[1] * boxes.shape[1]), 1)
    all_indices, all_labels = [], []
    for gt_chunk, chunk in zip(gt_boxes.split(chunk_size), boxes.split(chunk_size), strict=True):
        iou = compute_iou(gt_chunk[:, :, None], chunk[:, None])
        best_iou, indices = iou.max(1)
        labels = torch.full_like(indices, matcher.labels[0])
        for threshold, label in zip(matcher.thresholds[1:-1], matcher.labels[1:], strict=True):
            labels.masked_fill_(best_iou >= threshold, label)
        if matcher.allow_low_quality_matches:
            # The lower bound keeps padding, whose IoU is 0 everywhere, from matching.
            is_best = iou == iou.amax(2, keepdim=True).clamp(min=1e-12)
            labels.masked_fill_(is_best.any(1), POSITIVE)
        all_indices.append(indices)
        all_labels.append(labels)
    return torch.cat(all_indices), torch.cat(all_labels)


def subsample_labels(labels: Tensor, count: int, positive_fraction: float) -> tuple[Tensor, Tensor]:
    """Draw ``count`` entries of each row: positives up to ``positive_fraction``, then negatives.

    Args:
        labels: ``(B, N)`` match labels.

    Returns:
        Indices and their labels, both ``(B, min(count, N))``. Positives come first. A row with
        too few candidates ends in ``IGNORED`` entries.
    """
    keys = torch.rand(labels.shape, device=labels.device) + 1
    max_positives = min(int(count * positive_fraction), labels.shape[1])
    positive_keys, positives = (keys * (labels == POSITIVE)).topk(max_positives)
    priorities = (keys * (labels == NEGATIVE)).scatter_add_(1, positives, 2 * positive_keys)
    priorities, indices = priorities.topk(min(count, labels.shape[1]))
    return indices, labels.gather(1, indices).masked_fill_(priorities == 0, IGNORED)
