"""Running uw_d2's configs in Detectron2's own scripts, such as ``plain_train_net.py``.

Importing this module registers uw_d2's components, datasets and ``get_cfg()`` keys.
"""

from pathlib import Path

from detectron2.config import CfgNode

from uw_d2.checkpoint.backbone_weights import is_backbone_source
from uw_d2.checkpoint.loading import (
    INFERENCE_KEYS,
    build_checked_model,
    load_backbone_weights,
    require_same_config,
)
from uw_d2.checkpoint.metadata import METADATA_KEY, ModelMetadata
from uw_d2.checkpoint.model_paths import find_model, is_exported
from uw_d2.checkpoint.serialization import read_checkpoint, write_checkpoint
from uw_d2.config.defaults import add_uw_config
from uw_d2.config.loading import build_default_config, clone_unfrozen, flatten_config, is_semantic
from uw_d2.data.catalog import cache_samples, collect_samples, get_dataset_classes
from uw_d2.engine.auto_config import count_steps_per_epoch
from uw_d2.engine.data_preparation import fit_config_to_data
from uw_d2.engine.evaluation_setup import apply_stored_input_size
from uw_d2.errors import UserError
from uw_d2.solver.lr_scheduler import get_warmup_steps, resolve_schedule
from uw_d2.utils.compat import get_global_default_config, make_tracing_adapter_importable
from uw_d2.utils.file_io import get_cache_directory, hash_bytes
from uw_d2.utils.logger import log_info

_TRAINER_KEYS = (
    "INPUT.CLASS_MIX",
    "INPUT.COLOUR_JITTER",
    "INPUT.ROTATION.PROBABILITY",
    "INPUT.WINDOW.SIZE",
    "MODEL.TEACHER",
    "SOLVER.AVERAGE_SPAN",
    "SOLVER.BACKBONE_MULTIPLIER",
    "SOLVER.MINUTES",
    "SOLVER.OPTIMIZER",
    "TEST.EVAL_AT",
)
"""Keys that only uw_d2's mapper and trainer read."""

add_uw_config(get_global_default_config())
make_tracing_adapter_importable()


def resolve_config(cfg: CfgNode) -> None:
    """Rewrite ``cfg`` in the keys that Detectron2 reads. Call it just before ``cfg.freeze()``.

    The classes come from the data, epochs become iterations, and ``MODEL.WEIGHTS`` becomes a file
    that ``DetectionCheckpointer`` loads. Keys that need uw_d2's trainer are logged and reset.
    """
    values, defaults = flatten_config(cfg), flatten_config(build_default_config())
    if keys := [key for key in _TRAINER_KEYS if values[key] != defaults[key]]:
        log_info(f"Detectron2's own mapper and trainer do not use {', '.join(keys)}.")
        cfg.merge_from_list([item for key in keys for item in (key, defaults[key])])
    if cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE == "full_model":
        log_info(
            "SOLVER.CLIP_GRADIENTS.CLIP_TYPE becomes norm, which clips each parameter on its own."
        )
        cfg.SOLVER.CLIP_GRADIENTS.CLIP_TYPE = "norm"
    with cache_samples({}):
        fit_config_to_data(cfg)
        resolve_schedule(cfg, count_steps_per_epoch(cfg, collect_samples(cfg.DATASETS.TRAIN)))
        _require_same_class_order(cfg)
    cfg.SOLVER.WARMUP_ITERS = get_warmup_steps(cfg)
    cfg.DATALOADER.FILTER_EMPTY_ANNOTATIONS &= not is_semantic(cfg)
    if is_backbone_source(cfg.MODEL.WEIGHTS):
        cfg.MODEL.WEIGHTS = str(_convert_backbone_weights(cfg))
    elif cfg.MODEL.WEIGHTS and "://" not in cfg.MODEL.WEIGHTS:
        _apply_checkpoint(cfg, find_model(cfg.MODEL.WEIGHTS))


def _require_same_class_order(cfg: CfgNode) -> None:
    for name in (*cfg.DATASETS.TRAIN, *cfg.DATASETS.TEST):
        classes = get_dataset_classes(name, is_semantic(cfg))
        if classes != cfg.MODEL.CLASS_NAMES:
            raise UserError(
                f"{name} has the classes {classes}, and the model {cfg.MODEL.CLASS_NAMES}. "
                "Detectron2 matches classes by index; uw_d2's train_net.py matches by name."
            )


def _convert_backbone_weights(cfg: CfgNode) -> Path:
    cpu_cfg = clone_unfrozen(cfg)
    cpu_cfg.MODEL.DEVICE = "cpu"
    model = build_checked_model(cpu_cfg)
    loaded = load_backbone_weights(model, cpu_cfg, cfg.MODEL.WEIGHTS)
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if module in loaded)
    state = {key: value for key, value in model.state_dict().items() if key.startswith(prefixes)}
    key = repr((cfg.MODEL.WEIGHTS, cfg.MODEL.DINO.WEIGHTS, cfg.MODEL.DINO.NAME, list(state)))
    path = get_cache_directory() / "weights" / f"{hash_bytes(key.encode())}.pth"
    write_checkpoint(path, {"model": state})
    return path


def _apply_checkpoint(cfg: CfgNode, path: Path) -> None:
    if is_exported(path):
        raise UserError(f"MODEL.WEIGHTS is {path}, but Detectron2 cannot load an ONNX file.")
    cfg.MODEL.WEIGHTS, checkpoint = str(path), read_checkpoint(path)
    if METADATA_KEY in checkpoint:
        metadata = ModelMetadata.from_checkpoint(checkpoint, path)
        require_same_config((*INFERENCE_KEYS, "MODEL.CLASS_NAMES"), metadata, cfg, path)
        apply_stored_input_size(cfg, metadata)
