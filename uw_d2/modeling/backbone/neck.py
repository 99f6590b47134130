"""The light top-down neck of the one-stage models."""

from collections.abc import Sequence

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn
from torch.nn import functional as F

from uw_d2.layers.blocks import build_conv_block
from uw_d2.modeling.backbone.timm_backbone import TimmBackbone


@BACKBONE_REGISTRY.register()
def build_timm_light_neck(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build ``MODEL.TIMM`` of ``cfg`` under a ``LightNeck``."""
    return LightNeck(TimmBackbone(cfg), cfg.MODEL.FPN.OUT_CHANNELS)


class LightNeck(Backbone):
    """A top-down neck that gives ``p3`` to ``p5``, and passes ``res2`` on for the masks.

    Args:
        bottom_up: A backbone with the features ``res2`` to ``res5``, at strides 4 to 32.
        channels: The width of ``p3`` to ``p5``.
    """

    def __init__(self, bottom_up: Backbone, channels: int) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        shapes = bottom_up.output_shape()
        self.laterals = nn.ModuleList(
            build_conv_block(shapes[f"res{n}"].channels, channels, 1, relu=False) for n in (5, 4, 3)
        )
        self.mixers = nn.ModuleList(build_conv_block(channels, channels, 3) for _ in range(3))
        self._out_features = ["res2", "p3", "p4", "p5"]
        self._out_feature_strides = dict(zip(self._out_features, (4, 8, 16, 32), strict=True))
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)
        self._out_feature_channels["res2"] = shapes["res2"].channels

    @property
    def size_divisibility(self) -> int:
        return 8

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalized ``images`` ``(B, 3, H, W)`` to ``res2`` and ``p3`` to ``p5``."""
        stages = self.bottom_up(images)
        return self._run_top_down(stages, self._compute_laterals(stages))

    def _compute_laterals(self, stages: dict[str, Tensor]) -> list[Tensor]:
        return [conv(stages[f"res{n}"]) for n, conv in zip((5, 4, 3), self.laterals, strict=True)]

    def _run_top_down(self, stages: dict[str, Tensor], maps: Sequence[Tensor]) -> dict[str, Tensor]:
        levels = {"res2": stages["res2"]}
        for n, lateral, mixer in zip((5, 4, 3), maps, self.mixers, strict=True):
            if (above := levels.get(f"p{n + 1}")) is not None:
                height, width = lateral.shape[2:]
                lateral = lateral + F.interpolate(above, scale_factor=2.0)[..., :height, :width]
            levels[f"p{n}"] = mixer(lateral)
        return levels
