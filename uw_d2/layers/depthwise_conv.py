"""Depthwise convolutions that train at a usable speed on a CPU.

oneDNN has fast gradients for 3x3 kernels only, and in bf16 only at stride 1. The rest fall to
reference code that is up to 100 times slower, and would take half of a MobileNet's step.
"""

from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight


def speed_up_depthwise(module: nn.Module) -> None:
    """Give the slow depthwise convolutions in ``module`` our own backward pass."""
    for conv in module.modules():
        if type(conv) is nn.Conv2d and _is_slow(conv):
            conv.__class__ = _DepthwiseConv


def _is_slow(conv: Any) -> bool:
    kernel_size = conv.kernel_size[0]
    is_depthwise = conv.weight.shape == (
        conv.groups,
        1,
        kernel_size,
        kernel_size,
    ) and conv.dilation == (1, 1)
    return is_depthwise and kernel_size in (3, 5, 7) and (kernel_size, conv.stride) != (3, (1, 1))


class _DepthwiseConv(nn.Conv2d):
    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not (x.is_cpu and x.requires_grad):
            return super()._conv_forward(x, weight, bias)
        y = _Convolve.apply(x, weight, self.stride, self.padding)
        return y if bias is None else y + bias.to(y.dtype)[:, None, None]


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Any, padding: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.stride, ctx.padding = stride, padding
        return F.conv2d(x, weight, None, stride, padding, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weight), stride, (padding_y, padding_x) = ctx.saved_tensors, ctx.stride, ctx.padding
        channels, kernel_size = len(weight), weight.shape[2]
        cast_gradient = gradient.float() if stride[0] > 1 else gradient
        input_template = torch.empty_like(x, dtype=cast_gradient.dtype)
        input_gradient, _, _ = torch.ops.aten.convolution_backward(
            cast_gradient,
            input_template,
            weight.to(cast_gradient),
            None,
            stride,
            ctx.padding,
            (1, 1),
            False,
            (0, 0),
            channels,
            (True, False, False),
        )

        # A large kernel's gradient, assembled from those of overlapping 3x3 parts.
        weight_gradient = torch.empty_like(weight)
        padded = F.pad(x.to(gradient.dtype), (padding_x, padding_x, padding_y, padding_y))
        height, width = (length - kernel_size + 3 for length in padded.shape[2:])
        for row, column in product(range(0, kernel_size - 2, 2), repeat=2):
            part = padded[..., row : row + height, column : column + width]
            weight_gradient[..., row : row + 3, column : column + 3] = conv2d_weight(
                part, (channels, 1, 3, 3), gradient, stride, groups=channels
            )
        return input_gradient, weight_gradient, None, None
