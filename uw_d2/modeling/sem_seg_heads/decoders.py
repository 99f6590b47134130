"""The two decoders that the semantic segmentation paper's Table 6 compares."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from uw_d2.layers.blocks import build_conv_block, resize_like
from uw_d2.modeling.sem_seg_heads.blocks import build_atrous_block, build_center_init_conv


class CIAD(nn.Module):
    """The context information aggregation decoder (section 3.4).

    It adds F4, F3, F2 and F1 from coarse to fine, with an atrous convolution after each upsampling.
    """

    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.steps = nn.ModuleList(build_atrous_block(channels, 2, residual) for _ in range(2))
        self.finish = build_atrous_block(channels, 1, residual)

    def forward(self, levels: Sequence[Tensor], f4: Tensor | None) -> Tensor:
        """Decode ``levels`` F1 to F3 and ``f4``, all ``(B, channels, H, W)``, at the size of F1."""
        f1, f2, f3 = levels
        x = f3 if f4 is None else f3 + f4
        for step, level in zip(self.steps, (f2, f1), strict=True):
            x = step(resize_like(x, level)) + level
        return self.finish(x)


_LOW_LEVEL_CHANNELS = 48


class DeepLabDecoder(nn.Module):
    """DeepLabV3+'s decoder: concatenates the coarsest map with a projection of F1.

    Detectron2's own cannot be built without its ASPP, which CASPP replaces here.
    """

    def __init__(self, channels: int, residual: bool) -> None:
        super().__init__()
        self.detail = build_conv_block(channels, _LOW_LEVEL_CHANNELS, 1)
        self.fuse = nn.Sequential(
            build_center_init_conv(_LOW_LEVEL_CHANNELS + channels, channels, 1),
            build_atrous_block(channels, 1, residual),
        )

    def forward(self, levels: Sequence[Tensor], f4: Tensor | None) -> Tensor:
        """Decode ``levels`` F1 to F3 and ``f4``, all ``(B, channels, H, W)``, at the size of F1."""
        context = resize_like(levels[-1] if f4 is None else f4, levels[0])
        return self.fuse(torch.cat([self.detail(levels[0]), context], 1))
