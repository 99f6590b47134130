"""DCHAC (section 3.2 of its paper): densely connected hybrid atrous convolutions.

The paper puts the blocks after the backbone, yet its decoder needs their outputs at strides 4, 8
and 16. So each block reads one stage of the backbone, with earlier blocks' outputs pooled to it.
"""

from collections.abc import Sequence

import torch
from detectron2.layers import ShapeSpec
from torch import Tensor, nn
from torch.nn import functional as F

from uw_d2.modeling.sem_seg_heads.blocks import (
    build_atrous_block,
    build_projection,
    scale_norm_init,
)

DILATIONS = (1, 2, 5)
"""In series they read every pixel of a 17 x 17 field, which equal dilations would not."""


class DCHAC(nn.Module):
    """Maps the backbone's stages, finest first, to F1, F2 and F3, each ``channels`` wide."""

    def __init__(self, stages: Sequence[ShapeSpec], channels: int, residual: bool) -> None:
        super().__init__()
        self.strides = [stage.stride for stage in stages]
        blocks = [
            nn.Sequential(
                build_projection(stage.channels + earlier * channels, channels),
                *(build_atrous_block(channels, dilation, residual) for dilation in DILATIONS),
            )
            for earlier, stage in enumerate(stages)
        ]
        self.blocks = nn.ModuleList(blocks)
        if not residual:
            for finer in blocks[:-1]:
                scale_norm_init(finer[-1])

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        """Map ``stages`` ``(B, C, H, W)``, finest first, to F1, F2 and F3 of the same sizes."""
        outputs: list[Tensor] = []
        for block, stage, stride in zip(self.blocks, stages, self.strides, strict=True):
            earlier = zip(outputs, self.strides, strict=False)
            pooled = [
                F.avg_pool2d(output, stride // output_stride) for output, output_stride in earlier
            ]
            outputs.append(block(torch.cat([stage, *pooled], 1)))
        return outputs


class Projections(nn.Module):
    """Replaces DCHAC when it is off: projects each stage to ``channels``."""

    def __init__(self, stages: Sequence[ShapeSpec], channels: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(build_projection(stage.channels, channels) for stage in stages)

    def forward(self, stages: Sequence[Tensor]) -> list[Tensor]:
        """Map each of ``stages`` from ``(B, C, H, W)`` to ``(B, channels, H, W)``."""
        return [block(stage) for block, stage in zip(self.blocks, stages, strict=True)]
