"""The one-stage head: a class score, a box and an embedding at every location of every level."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from uw_d2.layers.blocks import build_conv_block

_PRIOR = 0.01
_SCORE_GAIN = 4
"""Logits must move further than the other outputs, and would lag behind them in a short run."""
_INITIAL_DISTANCE = 2.0
"""From a location to the sides of its box, in strides, at initialization."""


class DenseOutputs(NamedTuple):
    """Predictions at the ``L`` locations of all levels, for ``B`` images."""

    logits: Tensor
    """``(B, L, classes)``"""
    boxes: Tensor
    """``(B, L, 4)``"""
    embeddings: Tensor
    """``(B, L, channels)``"""
    centers: Tensor
    """``(L, 2)``"""
    strides: Tensor
    """``(L, 1)``"""


class DenseHead(nn.Module):
    """The levels share their convolutions, but not their batch statistics, as in RTMDet."""

    def __init__(self, channels: int, strides: Sequence[int], depth: int, classes: int) -> None:
        super().__init__()
        self.strides = strides
        self.convs = nn.ModuleList(build_conv_block(channels, channels, 3)[0] for _ in range(depth))
        self.norms = nn.ModuleList(
            nn.ModuleList(nn.BatchNorm2d(channels) for _ in range(depth)) for _ in strides
        )
        self.scores, self.reaches = nn.Linear(channels, classes), nn.Linear(channels, 4)
        for layer, bias in ((self.scores, _PRIOR), (self.reaches, _INITIAL_DISTANCE)):
            nn.init.normal_(layer.weight, std=0.003)
            nn.init.constant_(layer.bias, math.log(bias))

    def forward(self, levels: Sequence[Tensor]) -> DenseOutputs:
        """Predict from feature maps ``(B, channels, H, W)``, one for each of ``strides``."""
        rows, locations = [], []
        for level, norms, stride in zip(levels, self.norms, self.strides, strict=True):
            for conv, norm in zip(self.convs, norms.children(), strict=True):
                level = norm(conv(level)).relu_()
            rows.append(level.permute(0, 2, 3, 1).flatten(1, 2))
            locations.append(_compute_locations(level, stride))
        centers, strides = torch.cat(locations).split([2, 1], 1)
        with torch.autocast(centers.device.type, enabled=False):
            embeddings = torch.cat(rows, 1).float()
            before, after = (self.reaches(embeddings).clamp(max=6).exp() * strides).split(2, 2)
            boxes = torch.cat([centers - before, centers + after], 2)
            return DenseOutputs(
                self.scores(_SCORE_GAIN * embeddings), boxes, embeddings, centers, strides
            )


def _compute_locations(level: Tensor, stride: int) -> Tensor:
    """Return ``(H * W, 3)``: the x, y and stride of each location of ``level``."""
    rows, columns = (torch.arange(size, device=level.device) + 0.5 for size in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], 2).flatten(0, 1) * stride
