"""Exporting a trained model to an ONNX file."""

from collections.abc import Sequence
from pathlib import Path

from uw_d2.checkpoint.model_paths import find_model, is_exported
from uw_d2.errors import UserError
from uw_d2.export.onnx_export import convert_to_onnx
from uw_d2.export.verification import verify_export
from uw_d2.inference.onnx_backend import open_onnx
from uw_d2.inference.torch_backend import open_checkpoint
from uw_d2.utils.file_io import write_bytes


def export_model(model: Path, output_path: Path, overrides: Sequence[str] = ()) -> int:
    """Convert a model to ONNX, verify it against PyTorch, and write it.

    Args:
        model: A run directory, a checkpoint, an ONNX file, or a shipped model's name.
        output_path: A new ``.onnx`` file.
        overrides: ``[KEY, VALUE, ...]`` overrides of the stored config.

    Returns:
        The number of verification cases that passed.
    """
    if output_path.exists() or not is_exported(output_path):
        cause = "already exists" if output_path.exists() else "does not end in .onnx"
        raise UserError(f"{output_path} {cause}. Name a new .onnx file.")
    export_overrides = ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"]
    network, metadata = open_checkpoint(find_model(model), [*overrides, *export_overrides])
    metadata.config["MODEL"]["PRECISION"] = "auto"  # For a run that starts from this file.
    content = convert_to_onnx(network.graph, metadata)
    case_count = verify_export(open_onnx(content, output_path)[0], network, metadata)
    write_bytes(output_path, content)
    return case_count
