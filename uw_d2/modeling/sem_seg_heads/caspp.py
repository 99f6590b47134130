"""CASPP (section 3.3 of its paper): cascaded atrous spatial pyramid pooling.

We read "cascaded" as running sums of the parallel branches, and give the second 1x1 convolution
the image's mean, as DeepLabv3 does.
"""

from itertools import accumulate

import torch
from torch import Tensor, nn

from uw_d2.layers.blocks import build_conv_block
from uw_d2.modeling.sem_seg_heads.blocks import build_center_init_conv, scale_norm_init

DILATIONS = (5, 9, 13)


class CASPP(nn.Module):
    """Maps F3 to F4, of the same shape, through five branches that are each ``filters`` wide."""

    def __init__(self, channels: int, filters: int) -> None:
        super().__init__()
        self.point = build_conv_block(channels, filters, 1)
        self.atrous = nn.ModuleList(
            build_center_init_conv(channels, filters, dilation) for dilation in DILATIONS
        )
        # No batch norm, which would see a single value for each image.
        self.scene = nn.Sequential(nn.Conv2d(channels, filters, 1), nn.ReLU())
        self.fuse = build_conv_block((2 + len(DILATIONS)) * filters, channels, 1)
        scale_norm_init(self.fuse)

    def forward(self, f3: Tensor) -> Tensor:
        """Map ``f3`` ``(B, channels, H, W)`` to F4, of the same shape."""
        point = self.point(f3)
        cascade = accumulate(branch(f3) for branch in self.atrous)
        pooled = self.scene(f3.mean((2, 3), keepdim=True)).expand_as(point)
        return self.fuse(torch.cat([point, *cascade, pooled], 1))
