"""DCHAC, CASPP and a decoder in series, each of which the config can switch."""

from typing import Any

from detectron2.config import CfgNode, configurable
from detectron2.layers import ShapeSpec
from detectron2.modeling import SEM_SEG_HEADS_REGISTRY
from torch import Tensor, nn

from uw_d2.errors import UserError
from uw_d2.modeling.sem_seg_heads.caspp import CASPP
from uw_d2.modeling.sem_seg_heads.dchac import DCHAC, Projections
from uw_d2.modeling.sem_seg_heads.decoders import CIAD, DeepLabDecoder

DECODERS = {"CIAD": CIAD, "DeepLabV3+": DeepLabDecoder}


@SEM_SEG_HEADS_REGISTRY.register()
class UnderwaterSemSegHead(nn.Module):
    """Applies ``encoder``, ``pyramid``, ``decoder`` and ``predictor`` to ``in_features``."""

    @configurable
    def __init__(
        self,
        *,
        in_features: list[str],
        encoder: nn.Module,
        pyramid: nn.Module | None,
        decoder: nn.Module,
        predictor: nn.Module,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.encoder, self.pyramid, self.decoder = encoder, pyramid, decoder
        self.predictor = predictor

    @classmethod
    def from_config(cls, cfg: CfgNode, input_shape: dict[str, ShapeSpec]) -> dict[str, Any]:
        head = cfg.MODEL.SEM_SEG_HEAD
        if len(head.IN_FEATURES) != 3:
            raise UserError("MODEL.SEM_SEG_HEAD.IN_FEATURES must name three maps, finest first.")
        if head.DECODER not in DECODERS:
            raise UserError(
                f"MODEL.SEM_SEG_HEAD.DECODER is {head.DECODER!r}. "
                f"Choose from {', '.join(DECODERS)}."
            )
        stages, channels = [input_shape[name] for name in head.IN_FEATURES], head.CONVS_DIM
        predictor = nn.Conv2d(channels, head.NUM_CLASSES, 1)
        nn.init.normal_(predictor.weight, std=0.01)
        return {
            "in_features": head.IN_FEATURES,
            "encoder": DCHAC(stages, channels, head.RESIDUAL)
            if head.DCHAC
            else Projections(stages, channels),
            "pyramid": CASPP(channels, head.ASPP_CHANNELS) if head.CASPP else None,
            "decoder": DECODERS[head.DECODER](channels, head.RESIDUAL),
            "predictor": predictor,
        }

    def layers(self, features: dict[str, Tensor]) -> Tensor:
        """Map ``features`` to ``(B, classes, H, W)`` logits, at the stride of the finest one."""
        levels = self.encoder([features[name] for name in self.in_features])
        f4 = self.pyramid(levels[-1]) if self.pyramid else None
        return self.predictor(self.decoder(levels, f4))
