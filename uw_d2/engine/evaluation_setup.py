"""``--eval-only``: choosing the checkpoint, and completing the config from it."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode

from uw_d2.checkpoint.backbone_weights import is_backbone_source
from uw_d2.checkpoint.loading import INFERENCE_KEYS, require_same_config
from uw_d2.checkpoint.metadata import METADATA_KEY, ModelMetadata, Thresholds
from uw_d2.checkpoint.model_paths import FINAL_FILE, LAST_FILE
from uw_d2.config.loading import config_to_dict, get_config, is_semantic, set_classes
from uw_d2.data.catalog import get_samples, get_source_name, is_registered, merge_dataset_classes
from uw_d2.engine.run_directory import CONFIG_FILE
from uw_d2.errors import UserError
from uw_d2.evaluation.coco_metrics import COCO_MAX_DETECTIONS
from uw_d2.structures.dataset import normalize_class_name
from uw_d2.utils.logger import log_info


def find_weights_to_evaluate(cfg: CfgNode, explicit_keys: Collection[str]) -> str:
    """Return ``MODEL.WEIGHTS``, or the run in ``OUTPUT_DIR`` if those are its initial weights."""
    weights, directory = str(cfg.MODEL.WEIGHTS), Path(cfg.OUTPUT_DIR)
    is_trained = weights and not is_backbone_source(weights)
    has_run = any((directory / name).exists() for name in (FINAL_FILE, LAST_FILE))
    if has_run and "MODEL.WEIGHTS" not in explicit_keys:
        run_config = directory / CONFIG_FILE
        if not is_trained or (
            run_config.exists() and weights == get_config(run_config).MODEL.WEIGHTS
        ):
            return str(directory)
        if not Path(weights).resolve().is_relative_to(directory.resolve()):
            raise UserError(
                f"OUTPUT_DIR {directory} holds a run, and the config's MODEL.WEIGHTS is {weights}. "
                "Give the one to evaluate as MODEL.WEIGHTS on the command line."
            )
    if not is_trained:
        raise UserError("--eval-only needs a trained model. Add MODEL.WEIGHTS RUN/model_final.pth.")
    return weights


def apply_checkpoint_config(
    cfg: CfgNode, checkpoint: dict[str, Any], source: str, explicit_keys: Collection[str]
) -> ModelMetadata:
    """Set in ``cfg`` the classes and the image size that ``checkpoint`` was trained with.

    Args:
        source: Names the checkpoint in messages.
        explicit_keys: Keys that may differ from the checkpoint's, since the user overrode them.

    Returns:
        The checkpoint's metadata, or defaults for one that Detectron2's own trainer wrote.
    """
    if METADATA_KEY not in checkpoint:
        classes = _infer_classes(cfg)
        set_classes(cfg, classes)
        return ModelMetadata(config_to_dict(cfg), frozenset(), Thresholds.from_value(classes))
    metadata = ModelMetadata.from_checkpoint(checkpoint, source)
    keys = [key for key in ("MODEL.TASK", *INFERENCE_KEYS) if key not in explicit_keys]
    require_same_config(keys, metadata, cfg, source)
    set_classes(cfg, metadata.classes)
    apply_stored_input_size(cfg, metadata)
    test, rpn = metadata.config["TEST"], metadata.config["MODEL"]["RPN"]
    if cfg.TEST.AUTO_DETECTIONS and cfg.TEST.DETECTIONS_PER_IMAGE == COCO_MAX_DETECTIONS:
        cfg.TEST.DETECTIONS_PER_IMAGE = test["DETECTIONS_PER_IMAGE"]
        cfg.TEST.AUTO_DETECTIONS = test.get("AUTO_DETECTIONS", True)
        if cfg.TEST.DETECTIONS_PER_IMAGE > COCO_MAX_DETECTIONS:
            for key in ("PRE_NMS_TOPK_TEST", "POST_NMS_TOPK_TEST"):
                if f"MODEL.RPN.{key}" not in explicit_keys:
                    cfg.MODEL.RPN[key] = rpn[key]
    return metadata


def apply_stored_input_size(cfg: CfgNode, metadata: ModelMetadata) -> None:
    """Copy the test size from ``metadata`` to ``cfg``, if ``INPUT.AUTO_SIZE`` is set."""
    stored = metadata.config["INPUT"]
    if cfg.INPUT.AUTO_SIZE:
        for key in ("MIN_SIZE_TEST", "MAX_SIZE_TEST"):
            cfg.INPUT[key] = stored[key]


def log_evaluation_source(cfg: CfgNode, source: object) -> None:
    """Log which model is evaluated on how many images of each of ``cfg.DATASETS.TEST``."""
    counts = (
        f"{len(get_samples(name))} images of {get_source_name(name).removesuffix('_all')}"
        for name in cfg.DATASETS.TEST
    )
    log_info(f"Evaluation of {source} on {', '.join(counts)}.")


def _infer_classes(cfg: CfgNode) -> list[str]:
    """Detectron2's trainer numbers the classes as the training dataset does."""
    if cfg.MODEL.CLASS_NAMES:
        return list(map(normalize_class_name, cfg.MODEL.CLASS_NAMES))
    test_classes = merge_dataset_classes(cfg.DATASETS.TEST, is_semantic(cfg))
    training_sets = list(filter(is_registered, cfg.DATASETS.TRAIN))
    training_classes = merge_dataset_classes(training_sets, is_semantic(cfg))
    return training_classes if set(test_classes) <= set(training_classes) else test_classes
