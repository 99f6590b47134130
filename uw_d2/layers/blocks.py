"""Building blocks that several networks share."""

from torch import Tensor, nn
from torch.nn import functional as F


def build_conv_block(
    in_channels: int, out_channels: int, kernel_size: int, relu: bool = True, dilation: int = 1
) -> nn.Sequential:
    """Return a convolution that keeps the size, a batch norm and, with ``relu``, a ReLU."""
    padding = dilation * (kernel_size // 2)
    conv = nn.Conv2d(
        in_channels, out_channels, kernel_size, padding=padding, dilation=dilation, bias=False
    )
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels), *[nn.ReLU(inplace=True)] * relu)


def resize_like(features: Tensor, reference: Tensor) -> Tensor:
    """Resize ``features`` ``(B, C, H, W)`` bilinearly to the size of ``reference``."""
    return F.interpolate(features, reference.shape[2:], mode="bilinear")
