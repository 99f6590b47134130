"""FW's feature pyramid (section 4.1): P2 to P5, without the P6 that serves very large objects."""

from detectron2.config import CfgNode
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, FPN, Backbone, build_resnet_backbone
from detectron2.modeling.backbone.fpn import LastLevelMaxPool

from uw_d2.layers.batch_norm_folding import fold_frozen_norms
from uw_d2.modeling.backbone.timm_backbone import TimmBackbone


@BACKBONE_REGISTRY.register()
def build_resnet_fpn_without_p6(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build ``MODEL.RESNETS`` of ``cfg`` under an FPN without P6."""
    resnet = build_resnet_backbone(cfg, input_shape)
    fold_frozen_norms(resnet)
    return _build_fpn(cfg, resnet)


@BACKBONE_REGISTRY.register()
def build_timm_fpn_without_p6(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build ``MODEL.TIMM`` of ``cfg`` under an FPN without P6."""
    return _build_fpn(cfg, TimmBackbone(cfg))


@BACKBONE_REGISTRY.register()
def build_timm_fpn_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> FPN:
    """Build ``MODEL.TIMM`` of ``cfg`` under an FPN with P6, as Detectron2's own has."""
    return _build_fpn(cfg, TimmBackbone(cfg), LastLevelMaxPool())


def _build_fpn(cfg: CfgNode, bottom_up: Backbone, top_block: LastLevelMaxPool | None = None) -> FPN:
    return FPN(
        bottom_up=bottom_up,
        in_features=cfg.MODEL.FPN.IN_FEATURES,
        out_channels=cfg.MODEL.FPN.OUT_CHANNELS,
        norm=cfg.MODEL.FPN.NORM,
        top_block=top_block,
        fuse_type=cfg.MODEL.FPN.FUSE_TYPE,
    )
