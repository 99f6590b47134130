"""Checkpoint files: written atomically, and read without running their code."""

import json
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.utils.file_io import PathManager

from uw_d2.checkpoint.metadata import METADATA_KEY
from uw_d2.checkpoint.model_paths import find_model, is_exported
from uw_d2.errors import UserError
from uw_d2.utils.file_io import atomic_write

_ARRAY_GLOBALS = {
    ("collections", "OrderedDict"),
    ("_codecs", "encode"),
    ("numpy", "ndarray"),
    ("numpy", "dtype"),
    *((f"numpy.{core}.multiarray", "_reconstruct") for core in ("core", "_core")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
}
# Detectron2's trainer stores metrics and learning rates as NumPy scalars.
_NUMPY_SCALAR_GLOBALS: list[Any] = [
    np.float64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(name)) for name in ("float32", "float64", "int64")),
]


def write_checkpoint(path: Path, checkpoint: dict[str, Any]) -> None:
    """Save ``checkpoint`` to ``path`` atomically."""
    with atomic_write(path) as file:
        torch.save(checkpoint, file)


def read_checkpoint(source: Path | str) -> dict[str, Any]:
    """Open ``source``: a uw_d2 model, a Detectron2 checkpoint, or a model zoo file or URL."""
    path = _get_local_path(str(source))
    try:
        if is_exported(path):
            return _read_exported(path)
        if path.suffix == ".pkl":
            with path.open("rb") as file:
                content = _ArrayUnpickler(file, encoding="latin1").load()
        else:
            with torch.serialization.safe_globals(_NUMPY_SCALAR_GLOBALS):
                content = torch.load(path, map_location="cpu", weights_only=True)
        return dict(content) if "model" in content else {"model": dict(content)}
    except (PermissionError, MemoryError):
        raise
    except Exception:  # A damaged pickle can raise nearly anything.
        raise UserError(
            f"{path} is not a checkpoint that can be opened safely: it is damaged, of another "
            "kind, or holds code beside its weights."
        ) from None


def _get_local_path(source: str) -> Path:
    if "://" in source:
        try:
            return Path(PathManager.get_local_path(source))
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not download {source} ({error}). Check the connection, or set "
                "MODEL.WEIGHTS to a copy of the file."
            ) from None
    return find_model(source)


def _read_exported(path: Path) -> dict[str, Any]:
    import onnx

    model = onnx.load(path, load_external_data=False)
    weights = {
        entry.name.removeprefix("model."): torch.tensor(onnx.numpy_helper.to_array(entry))
        for entry in model.graph.initializer
        if not onnx.external_data_helper.uses_external_data(entry)
    }
    stored = {entry.key: entry.value for entry in model.metadata_props}
    return {"model": weights, METADATA_KEY: json.loads(stored[METADATA_KEY])}


class _ArrayUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ARRAY_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of an array")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)
