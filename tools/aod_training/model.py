"""AOD-Net in PyTorch, for training. ``uw_d2.enhance.aod`` runs the trained weights."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


class AODNet(nn.Module):
    """The 1,761-parameter dehazing network, unpadded: the output loses a border of 7 pixels."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 3, 1)
        self.conv2 = nn.Conv2d(3, 3, 3)
        self.conv3 = nn.Conv2d(6, 3, 5)
        self.conv4 = nn.Conv2d(6, 3, 7)
        self.conv5 = nn.Conv2d(12, 3, 3)
        # One dead ReLU would disable a third of a layer, so the biases start positive. The first
        # layer passes the image through, and the last outputs K = 1, the identity mapping.
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, 0.2 if name.endswith("bias") else 0, 0.02)
        nn.init.dirac_(self.conv1.weight)
        nn.init.ones_(self.get_parameter("conv5.bias"))

    def forward(self, hazy: Tensor) -> Tensor:
        """Map ``hazy`` ``(N, 3, H, W)`` in [0, 1] to unclipped ``(N, 3, H - 14, W - 14)``."""
        x1 = F.relu(self.conv1(hazy))
        x2 = F.relu(self.conv2(x1))
        x3 = F.relu(self.conv3(_concatenate_cropped(x1, x2)))
        x4 = F.relu(self.conv4(_concatenate_cropped(x2, x3)))
        k = F.relu(self.conv5(_concatenate_cropped(x1, x2, x3, x4)))
        return k * crop_center(hazy, k) - k + 1


def crop_center(features: Tensor, reference: Tensor) -> Tensor:
    """Crop ``(N, C, H, W)`` ``features`` by equal margins to the size of ``reference``."""
    return F.pad(features, [(reference.shape[-1] - features.shape[-1]) // 2] * 4)


def _concatenate_cropped(*feature_maps: Tensor) -> Tensor:
    return torch.cat([crop_center(features, feature_maps[-1]) for features in feature_maps], 1)
