"""DINOv2 for semantics, beside a small convolutional network for localization."""

from typing import Any

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from uw_d2.errors import UserError
from uw_d2.layers.blocks import build_conv_block, resize_like
from uw_d2.modeling.backbone.neck import LightNeck
from uw_d2.modeling.backbone.timm_backbone import TimmBackbone, create_network

_OUTPUT_BLOCK_COUNT = 3


@BACKBONE_REGISTRY.register()
def build_dinov2_light_neck(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build ``MODEL.TIMM`` and ``MODEL.DINO`` of ``cfg`` under a light neck."""
    return DinoNeck(TimmBackbone(cfg), cfg.MODEL.FPN.OUT_CHANNELS, Dinov2(cfg))


class Dinov2(nn.Module):
    """Maps images to one feature map, joined from three evenly spaced blocks.

    Args:
        stride: Image pixels per token. Below the patch size, the image is upsampled.
        depth: The fraction of the blocks that are kept, from the first on.
        frozen: The fraction of the blocks that are not trained.
    """

    @configurable
    def __init__(self, *, name: str, stride: int, depth: float, frozen: float) -> None:
        super().__init__()
        if "dinov2" not in name:
            raise UserError(f"MODEL.DINO.NAME is {name!r}, which is none of timm's DINOv2 models.")
        self.name, self.stride = name, stride
        self.network = network = create_network(name)
        block_count, frozen_count = (
            round(fraction * len(network.blocks)) for fraction in (depth, frozen)
        )
        network.blocks, network.norm = network.blocks[:block_count], nn.Identity()
        network.requires_grad_(False).blocks[frozen_count:].requires_grad_(True)
        self.output_blocks = [
            block_count - 1 - n * (block_count // 4) for n in range(_OUTPUT_BLOCK_COUNT)
        ]
        self.channels = _OUTPUT_BLOCK_COUNT * network.embed_dim

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        dino = cfg.MODEL.DINO
        return {
            "name": dino.NAME,
            "stride": dino.STRIDE,
            "depth": dino.DEPTH,
            "frozen": dino.FROZEN,
        }

    def forward(self, images: Tensor) -> Tensor:
        """Map ``images`` ``(B, 3, H, W)`` to ``(B, channels, H / stride, W / stride)``."""
        network = self.network
        rows, columns = images.shape[2] // self.stride, images.shape[3] // self.stride
        patch = network.patch_embed.patch_size[0]
        images = F.interpolate(images, (rows * patch, columns * patch), mode="bilinear")
        # timm's own resampling of the positions cannot be exported.
        prefix_count = network.pos_embed.shape[1] - network.patch_embed.num_patches
        grid = network.pos_embed[0, prefix_count:].T.reshape(1, -1, *network.patch_embed.grid_size)
        positions = F.interpolate(grid, (rows, columns), mode="bicubic")
        tokens = (network.patch_embed.proj(images) + positions).flatten(2).transpose(1, 2)
        extras = [network.cls_token + network.pos_embed[:, :prefix_count].sum(1), network.reg_token]
        prefix = torch.cat([token for token in extras if token is not None], 1)
        tokens = torch.cat([prefix.expand(tokens.shape[0], -1, -1), tokens], 1)

        block_outputs = []
        for index, block in enumerate(network.blocks):
            tokens = block(tokens)
            block_outputs += [F.layer_norm(tokens, [network.embed_dim])] * self.output_blocks.count(
                index
            )
        joined = torch.cat(block_outputs, 2)[:, network.num_prefix_tokens :]
        return joined.reshape(-1, rows, columns, self.channels).permute(0, 3, 1, 2)


class DinoNeck(LightNeck):
    """The light neck, with DINOv2's map added at every level."""

    def __init__(self, bottom_up: Backbone, channels: int, dino: Dinov2) -> None:
        super().__init__(bottom_up, channels)
        self.dino = dino
        self.projections = build_conv_block(dino.channels, 3 * channels, 1, relu=False)

    @property
    def size_divisibility(self) -> int:
        return 32

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalized ``images`` ``(B, 3, H, W)`` to ``res2`` and ``p3`` to ``p5``."""
        stages = self.bottom_up(images)
        parts = self.projections(self.dino(images)).chunk(3, 1)
        maps = [
            lateral + resize_like(part, lateral)
            for lateral, part in zip(self._compute_laterals(stages), parts, strict=True)
        ]
        return self._run_top_down(stages, maps)
