"""Masks from shared prototypes and a small network for each instance, as in CondInst.

The network runs only on a grid around its instance, and only for kept detections, so its cost
follows the number of instances and not the size of the image.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uw_d2.layers.blocks import build_conv_block

_MARGIN = 0.1
"""As a fraction of a box's size, on all sides: an error in the box then does not cut the mask."""
_HIDDEN_CHANNELS = 16
_STRIDE = 4


class Prototypes(nn.Module):
    """Computes ``prototype_count`` feature maps at stride 4."""

    def __init__(self, fine_channels: int, coarse_channels: int, prototype_count: int) -> None:
        super().__init__()
        self.detail = build_conv_block(fine_channels, prototype_count, 1, relu=False)
        self.meaning = build_conv_block(coarse_channels, prototype_count, 1, relu=False)
        self.mixer = build_conv_block(prototype_count, prototype_count, 3, relu=False)

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        """Fuse ``fine`` at stride 4 and ``coarse`` at stride 8 into ``(B, P, H / 4, W / 4)``."""
        upsampled = F.interpolate(self.meaning(coarse), scale_factor=2.0)
        return self.mixer((self.detail(fine) + upsampled).relu_()).float()


class DynamicMasks(nn.Module):
    """Generates a two-layer network from each embedding, which reads prototypes and coordinates."""

    def __init__(self, channels: int, prototypes: int) -> None:
        super().__init__()
        self.inputs = prototypes + 4
        self.weights = nn.Linear(channels, (self.inputs + 1) * _HIDDEN_CHANNELS)
        # The bias is a network that all instances share, and the weight gives each one's offset.
        nn.init.normal_(self.weights.weight, std=0.01)
        nn.init.normal_(self.weights.bias, std=self.inputs**-0.5)

    def forward(
        self,
        prototypes: Tensor,
        batch_indices: Tensor,
        embeddings: Tensor,
        mask_boxes: Tensor,
        grid_points: Tensor,
    ) -> Tensor:
        """Predict mask logits ``(N, S, S)`` for ``N`` instances in ``B`` images.

        Args:
            prototypes: ``(B, P, H / 4, W / 4)`` feature maps.
            batch_indices: ``(N,)`` image index of each instance.
            embeddings: ``(N, C)`` inputs of the weight generator.
            mask_boxes: ``(N, 4)`` XYXY boxes in input pixels.
            grid_points: ``(S, S, 2)`` XY sampling points, normalized to each box.
        """
        samples = sample_bilinear(
            prototypes, batch_indices, map_points_to_boxes(grid_points, mask_boxes) / _STRIDE
        )
        grid_size = grid_points.shape[0]
        x = 4 * grid_points - 2
        position = torch.cat([x, (x * x).sum(2, keepdim=True) - 2, torch.ones_like(x[..., :1])], 2)
        inputs = torch.cat([samples, position.expand(samples.shape[0], -1, -1, -1)], 3)
        weights = self.weights(embeddings).reshape(-1, self.inputs + 1, _HIDDEN_CHANNELS)
        hidden = (inputs.reshape(-1, grid_size * grid_size, self.inputs) @ weights[:, :-1]).relu_()
        return (hidden @ weights[:, -1, :, None]).reshape(-1, grid_size, grid_size)


def expand_boxes(boxes: Tensor) -> Tensor:
    """Return the regions that the masks of ``boxes`` ``(N, 4)`` cover."""
    margins = _MARGIN * (boxes[:, 2:] - boxes[:, :2]) + 1
    return boxes + torch.cat([-margins, margins], 1)


def build_grid_points(grid_size: int, device: torch.device) -> Tensor:
    """Return a square grid's bin centers, as ``(grid_size, grid_size, 2)`` normalized XY."""
    steps = (torch.arange(grid_size, device=device) + 0.5) / grid_size
    return torch.stack(torch.meshgrid(steps, steps, indexing="ij")[::-1], 2)


def sample_bilinear(maps: Tensor, batch_indices: Tensor, points: Tensor) -> Tensor:
    """Bilinear samples ``(N, S, S, C)`` of ``maps[batch_indices]``, at ``points`` in its pixels.

    Each is a weighted sum of whole rows of one table, which is several times faster on a CPU
    than ``grid_sample``, and needs no copy of a map for each instance.
    """
    _, channels, height, width = maps.shape
    table = maps.permute(0, 2, 3, 1).reshape(-1, channels)
    x, y = (
        points[..., 0].clamp(0.5, width - 0.5) - 0.5,
        points[..., 1].clamp(0.5, height - 0.5) - 0.5,
    )
    left, top = x.floor().clamp(max=width - 2), y.floor().clamp(max=height - 2)
    first = (batch_indices[:, None, None] * height + top.long()) * width + left.long()
    right, down = x - left, y - top
    indices = [first, first + 1, first + width, first + width + 1]
    weights = [(1 - right) * (1 - down), right * (1 - down), (1 - right) * down, right * down]
    if torch.jit.is_tracing():  # The bag would be exported as a slow loop.
        parts = [
            F.embedding(i, table) * w[..., None] for i, w in zip(indices, weights, strict=True)
        ]
        return sum(parts[1:], parts[0])
    bags, bag_weights = (torch.stack(taps, 3).view(-1, 4) for taps in (indices, weights))
    summed = F.embedding_bag(bags, table, per_sample_weights=bag_weights, mode="sum")
    return summed.view(*first.shape, channels)


def map_points_to_boxes(grid_points: Tensor, mask_boxes: Tensor) -> Tensor:
    """Map normalized points ``(S, S, 2)`` into boxes ``(N, 4)``, giving ``(N, S, S, 2)``."""
    corners, sizes = (
        mask_boxes[:, None, None, :2],
        (mask_boxes[:, 2:] - mask_boxes[:, :2])[:, None, None],
    )
    return corners + sizes * grid_points
