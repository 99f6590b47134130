"""The convolutions of DCHAC, CASPP and CIAD, and their initialization.

Random atrous kernels in series scramble positions, which takes many steps to correct. And taps that
reach past a training crop get no gradient, yet are read on a whole image. So each kernel is
initialized with only its center.
"""

import torch
from torch import Tensor, nn

from uw_d2.layers.blocks import build_conv_block

_NORM_INIT_SCALE = 0.3
_FILTER_NORM = 0.5
"""Near PyTorch's default. Under a batch norm, it sets the effective learning rate."""


class Residual(nn.Module):
    """Adds ``branch`` to its input. Its own weight names keep it from loading as a plain block."""

    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch
        scale_norm_init(branch)

    def forward(self, x: Tensor) -> Tensor:
        """Return ``x`` ``(B, C, H, W)`` plus the branch's output."""
        return x + self.branch(x)


def build_atrous_block(channels: int, dilation: int, residual: bool) -> nn.Module:
    """Return a 3x3 block of ``channels`` and ``dilation`` that is initially near the identity."""
    block = build_center_init_conv(channels, channels, dilation)
    if residual:
        return Residual(block)
    block.get_parameter("0.weight").data[..., 1, 1] = _FILTER_NORM * torch.eye(channels)
    return _set_positive_bias(block)


def build_center_init_conv(in_channels: int, out_channels: int, dilation: int) -> nn.Sequential:
    """Return a 3x3 block with ``dilation`` that is initialized as a random 1x1 convolution."""
    block = build_conv_block(in_channels, out_channels, 3, dilation=dilation)
    kernel = block.get_parameter("0.weight").data.zero_()
    kernel[..., 1, 1] = _FILTER_NORM * torch.randn(out_channels, in_channels) / in_channels**0.5
    return block


def build_projection(in_channels: int, out_channels: int) -> nn.Sequential:
    """Return a 1x1 block from ``in_channels`` to ``out_channels``."""
    return _set_positive_bias(build_conv_block(in_channels, out_channels, 1))


def scale_norm_init(block: nn.Module) -> None:
    """Scale down the batch norm of ``block``, whose output would swamp the map it is added to."""
    for parameter in block.get_submodule("1").parameters():
        parameter.data.mul_(_NORM_INIT_SCALE)


def _set_positive_bias(block: nn.Sequential) -> nn.Sequential:
    """At a mean of 0, each ReLU in a series would zero half of the remaining activations."""
    nn.init.ones_(block.get_parameter("1.bias"))
    return block
