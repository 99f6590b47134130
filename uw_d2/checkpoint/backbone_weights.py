"""Backbone weights in safetensors files, as published on Hugging Face."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from detectron2.config import CfgNode
from detectron2.modeling import ResNet
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from uw_d2.errors import UserError
from uw_d2.modeling.backbone.dinov2 import Dinov2
from uw_d2.modeling.backbone.timm_backbone import TimmBackbone, create_network
from uw_d2.utils.model_hub import fetch_hub_file

HUB_PREFIX = "hf://"
_IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
# From the layout of timm and torchvision, alone or inside DETR, to Detectron2's.
_RESNET_KEY = re.compile(r"(?:model\.backbone\.conv_encoder\.model\.)?((?:conv1|bn1|layer\d)\..*)")
_RESNET_RENAMES = [
    (r"^(conv1|bn1)", r"stem.\1"),
    *((f"^layer{n}", f"res{n + 1}") for n in range(1, 5)),
    (r"bn(\d)", r"conv\1.norm"),
    (r"downsample\.0", "shortcut"),
    (r"downsample\.1", "shortcut.norm"),
]


def is_backbone_source(weights: str) -> bool:
    """Return whether ``weights``, a value of ``MODEL.WEIGHTS``, names a safetensors backbone."""
    return weights.startswith(HUB_PREFIX) or weights.endswith(".safetensors")


def read_backbone_weights(source: str, cfg: CfgNode, backbone: nn.Module) -> dict[str, Tensor]:
    """Return the weights in ``source`` under the keys of ``backbone``, if ``cfg`` suits them."""
    path = _download_weights(source) if source.startswith(HUB_PREFIX) else Path(source)
    try:
        if isinstance(backbone, TimmBackbone | Dinov2):
            # It would warn that a feature extractor has no use for the classifier's weights.
            logging.getLogger("timm.models._builder").setLevel(logging.ERROR)
            network = create_network(
                backbone.name,
                features_only=isinstance(backbone, TimmBackbone),
                pretrained=True,
                pretrained_cfg_overlay={"file": str(path)},
            )
            _require_input_format(source, cfg, network.pretrained_cfg)
            state = network.state_dict(prefix="network.")
            return {key: state[key] for key in backbone.state_dict()}
        state = load_file(path)
    except (OSError, RuntimeError, SafetensorError) as error:
        reason = str(error).splitlines()[0]
        raise UserError(f"{source} does not load into this config's backbone: {reason}") from None
    if not isinstance(backbone, ResNet):
        return state
    _require_input_format(source, cfg, _IMAGENET)
    if cfg.MODEL.RESNETS.STRIDE_IN_1X1:
        raise UserError(f"{source} needs MODEL.RESNETS.STRIDE_IN_1X1 False.")
    keys = (_RESNET_KEY.fullmatch(key) for key in state if "num_batches" not in key)
    renamed = {_convert_resnet_key(key[1]): state[key[0]] for key in keys if key}
    stages = ("stem", *backbone.stage_names)  # A ResNet ends at the last stage that is read.
    return {key: value for key, value in renamed.items() if key.startswith(stages)}


def _convert_resnet_key(key: str) -> str:
    for pattern, replacement in _RESNET_RENAMES:
        key = re.sub(pattern, replacement, key)
    return key


def _require_input_format(
    source: str, cfg: CfgNode, statistics: Mapping[str, tuple[float, ...]]
) -> None:
    """Check the normalization, since a mismatch would silently degrade the features."""
    mean, std = ([round(255 * value, 3) for value in statistics[key]] for key in ("mean", "std"))
    actual = [cfg.MODEL.PIXEL_MEAN, cfg.MODEL.PIXEL_STD]
    if cfg.INPUT.FORMAT != "RGB" or not np.allclose(actual, [mean, std], rtol=0.01):
        raise UserError(
            f"{source} needs INPUT.FORMAT RGB, MODEL.PIXEL_MEAN {mean} and MODEL.PIXEL_STD {std}."
        )


def _download_weights(source: str) -> Path:
    repository, file = source.removeprefix(HUB_PREFIX), "model.safetensors"
    try:
        return fetch_hub_file(repository, file)
    except OSError as error:
        raise UserError(
            f"Could not download {source} ({str(error).splitlines()[0]}). Check the name and the "
            f"connection, or give the path of a copy of its {file} in the config."
        ) from None
