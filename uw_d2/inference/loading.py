"""Loading a model of either task and file format, from its stored metadata."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from uw_d2.checkpoint.model_paths import find_model, is_exported
from uw_d2.errors import UserError, require_detectron2
from uw_d2.inference.base_predictor import Network
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.semantic_predictor import SemanticPredictor

type AnyPredictor = InstancePredictor | SemanticPredictor

_TRAINER_ONLY_KEYS = ("TEST.AUG.", "TEST.PRECISE_BN.")


def load_model(
    model: Path | str,
    threshold: float | None = None,
    overrides: Sequence[Any] = (),
    scale: float | None = None,
    threads: int | None = None,
) -> AnyPredictor:
    """Load a trained model for inference. Nothing is downloaded.

    An ONNX model needs neither torch nor Detectron2; a checkpoint needs both.

    Args:
        model: A run directory, a checkpoint, an ONNX file, or a shipped model's name (``"urpc"``
            or ``"suim"``).
        threshold: Minimum score for all classes, from 0 to 1. By default, each class has its
            calibrated threshold. Only for instance models.
        overrides: ``[KEY, VALUE, ...]`` overrides of the stored config. Only for checkpoints.
        scale: Input pixels per image pixel, from 0 to 4. An image that then exceeds the network's
            input size is tiled. With 0, an image is resized as in training and never tiled. By
            default, an image with the size of a training image or of a camera's image gets 0, and
            any other raises ``UserError``, because it may be a mosaic.
        threads: The number of ONNX Runtime threads. By default, one per available core.

    Returns:
        A ``Predictor`` for an instance model, or a ``SemanticPredictor``. Call it with a uint8
            ``(H, W, 3)`` RGB image.

    Raises:
        UserError: The model is missing, damaged or not written by uw_d2, or an argument is out of
            range or does not apply to it.

    Example:
        ```python
        model = load_model("urpc", threshold=0.5)
        for detection in model(read_image("reef.jpg")):
            print(detection.label, detection.score, detection.box)
        ```
    """
    path = find_model(model)
    if keys := [key for key in overrides[::2] if str(key).startswith(_TRAINER_ONLY_KEYS)]:
        raise UserError(f"{keys[0]} applies only to training and to `train_net.py --eval-only`.")
    network: Network
    if not is_exported(path):
        require_detectron2()
        from uw_d2.inference.torch_backend import open_checkpoint

        network, metadata = open_checkpoint(path, overrides)
    elif overrides:
        raise UserError(
            f"Cannot override {overrides[0]}: {model} is exported, so its config is fixed. "
            "Pass overrides to `uw-d2 export`."
        )
    else:
        from uw_d2.inference.onnx_backend import open_onnx

        network, metadata = open_onnx(path.read_bytes(), path, threads)
    if not metadata.is_semantic:
        return InstancePredictor(network, metadata, threshold, scale)
    if threshold is not None:
        raise UserError(
            f"threshold is {threshold}, but {model} is a semantic model, which takes no threshold."
        )
    return SemanticPredictor(network, metadata, scale)
