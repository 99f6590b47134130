"""RoIAlign over a feature pyramid, as one weighted lookup."""

from itertools import accumulate

import torch
from detectron2.layers import ROIAlign
from detectron2.modeling.poolers import ROIPooler, assign_boxes_to_levels
from detectron2.structures import Boxes
from torch import Tensor
from torch.nn import functional as F

from uw_d2.layers.batching import copy_to_device, repeat_batch_indices


class LookupPooler(ROIPooler):
    """``ROIAlignV2`` with a fixed sampling ratio, for all levels in one operation.

    torchvision's CPU kernel takes one channel at a time on one thread, and Detectron2 waits for
    the GPU at each level. Here all levels form one table with a row per pixel, and each output
    bin is a weighted sum of whole rows.
    """

    def forward(self, x: list[Tensor], box_lists: list[Boxes]) -> Tensor:
        """Pool levels ``(B, C, H, W)`` into ``(boxes, C, size, size)``."""
        if torch.jit.is_tracing():
            return super().forward(x, box_lists)
        size, ratio = self.output_size[0], self.level_poolers[0].sampling_ratio
        channels, device = x[0].shape[1], x[0].device
        all_boxes = Boxes.cat(box_lists)
        level = assign_boxes_to_levels(
            [all_boxes],
            self.min_level,
            self.max_level,
            self.canonical_box_size,
            self.canonical_level,
        )
        levels = [feature.permute(0, 2, 3, 1).flatten(0, 2) for feature in x]
        starts = accumulate(map(len, levels), initial=0)
        layout = torch.tensor([(next(starts), *feature.shape[2:]) for feature in x])
        level_start, height, width = copy_to_device(layout, device)[level].unbind(1)
        batch_indices = repeat_batch_indices(list(map(len, box_lists)), device)
        start = level_start + batch_indices * height * width

        boxes = all_boxes.tensor / 2.0 ** (self.min_level + level[:, None]) - 0.5
        pixels, weights = _compute_taps(boxes, torch.stack([width, height], 1), size, ratio)
        (columns, rows), (column_weights, row_weights) = pixels.unbind(1), weights.unbind(1)
        row_starts = start[:, None, None] + rows * width[:, None, None]
        index = row_starts[:, :, None, :, None] + columns[:, None, :, None, :]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        bins = F.embedding_bag(
            index.flatten(3).flatten(0, 2),
            torch.cat(levels).float(),
            per_sample_weights=weights.flatten(3).flatten(0, 2),
            mode="sum",
        )
        return bins.view(-1, size, size, channels).permute(0, 3, 1, 2).to(x[0].dtype)


def convert_to_lookup_pooler(pooler: ROIPooler) -> ROIPooler:
    """Return the ``LookupPooler`` that is equivalent to ``pooler``, or ``pooler`` if none is."""
    align = pooler.level_poolers[0]
    if not (isinstance(align, ROIAlign) and align.aligned and align.sampling_ratio > 0):
        return pooler
    return LookupPooler(
        pooler.output_size,
        [level.spatial_scale for level in pooler.level_poolers],
        align.sampling_ratio,
        "ROIAlignV2",
        pooler.canonical_box_size,
        pooler.canonical_level,
    )


def _compute_taps(boxes: Tensor, limits: Tensor, size: int, ratio: int) -> tuple[Tensor, Tensor]:
    """Return pixel indices and linear weights along x and y, both ``(N, 2, size, 2 * ratio)``.

    Args:
        boxes: ``(N, 4)`` in the pixels of each box's level.
        limits: ``(N, 2)`` width and height of that level.
    """
    steps = (torch.arange(size * ratio, device=boxes.device) + 0.5) / (size * ratio)
    low, high = boxes[:, :2, None], boxes[:, 2:, None]
    position = low + (high - low) * steps
    last = limits[..., None] - 1
    inside = (position >= -1) & (position <= last + 1)
    position = position.clamp(min=0).minimum(last)
    before = position.long()
    fraction = position - before
    pixels = torch.stack([before, (before + 1).minimum(last)], -1)
    weights = torch.stack([1 - fraction, fraction], -1) * inside[..., None] / ratio
    return pixels.view(-1, 2, size, 2 * ratio), weights.view(-1, 2, size, 2 * ratio)
