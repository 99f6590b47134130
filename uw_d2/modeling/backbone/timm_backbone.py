"""Any of timm's convolutional networks as a Detectron2 backbone."""

from typing import Any, Self

import torch
from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import BACKBONE_REGISTRY, Backbone
from torch import Tensor, nn

from uw_d2.errors import UserError
from uw_d2.layers.batch_norm_folding import fold_timm_norms
from uw_d2.layers.depthwise_conv import speed_up_depthwise


@BACKBONE_REGISTRY.register()
def build_timm_backbone(cfg: CfgNode, input_shape: ShapeSpec) -> Backbone:
    """Build ``MODEL.TIMM`` of ``cfg`` without a neck."""
    return TimmBackbone(cfg)


class TimmBackbone(Backbone):
    """Gives ``res2`` to ``res5`` at strides 4 to 32, named as Detectron2's ResNet names them.

    ``freeze_at`` counts as it does there: 1 freezes all up to stride 2, and 2 up to ``res2``.
    Frozen batch norms stay in evaluation mode. They are not swapped for Detectron2's, which
    would drop the activation that timm keeps inside them.
    """

    @configurable
    def __init__(self, *, name: str, freeze_at: int, freeze_norms: bool) -> None:
        super().__init__()
        self.name = name
        self.network = create_network(name, features_only=True)
        info = self.network.feature_info
        self._index = {f"res{s.bit_length() - 1}": n for n, s in enumerate(info.reduction())}
        self._out_features = [stage for stage in self._index if stage != "res1"]
        self._out_feature_strides = {s: info.reduction(n) for s, n in self._index.items()}
        self._out_feature_channels = {s: info.channels(n) for s, n in self._index.items()}

        self._freeze_up_to(2**freeze_at)
        for norm in self._get_batch_norms():
            if freeze_norms:
                norm.requires_grad_(False)
        fold_timm_norms(self.network)
        speed_up_depthwise(self.network)
        self.train()

    @classmethod
    def from_config(cls, cfg: CfgNode) -> dict[str, Any]:
        return {
            "name": cfg.MODEL.TIMM.NAME,
            "freeze_at": cfg.MODEL.BACKBONE.FREEZE_AT,
            "freeze_norms": cfg.MODEL.TIMM.NORM == "FrozenBN",
        }

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        """Map normalized ``images`` ``(B, 3, H, W)`` to ``res2`` to ``res5``."""
        features = self.network(images)
        return {stage: features[self._index[stage]] for stage in self._out_features}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for norm in self._get_batch_norms():
            if not norm.weight.requires_grad:
                norm.eval()
        return self

    def _get_batch_norms(self) -> list[nn.BatchNorm2d]:
        return [module for module in self.modules() if isinstance(module, nn.BatchNorm2d)]

    def _freeze_up_to(self, stride: int) -> None:
        """Freeze what the features up to ``stride`` depend on, as autograd reports it."""
        stages = sum(reduction <= stride for reduction in self.network.feature_info.reduction())
        if not stages:
            return
        parameters = list(self.parameters())
        with torch.enable_grad():
            feature = self.network.eval()(torch.zeros(1, 3, 64, 64))[stages - 1]
            gradients = torch.autograd.grad(feature.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)


def create_network(name: str, **options: Any) -> Any:
    """Call ``timm.create_model`` with ``name`` and ``options``, for built-in models only."""
    # Importing timm takes a second, which ResNet models need not pay.
    import timm

    # Also keeps a stored config from naming a hub repository to fetch.
    if not timm.is_model(name):
        raise UserError(
            f"The config names {name!r}, but timm has no such model. See timm.list_models()."
        )
    return timm.create_model(name, **options)
