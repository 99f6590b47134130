"""Resolving a run directory or a shipped model's name to a model file."""

from pathlib import Path

from uw_d2.errors import UserError

FINAL_FILE, BEST_FILE, LAST_FILE = "model_final.pth", "model_best.pth", "model_last.pth"
SHIPPED_MODELS = {
    path.stem: path for path in (Path(__file__).parents[1] / "shipped").glob("*.onnx")
}


def find_model(source: Path | str) -> Path:
    """Return the file of ``source``: a file, a run directory, or a shipped model's name.

    A run directory takes precedence over a shipped model of the same name; a dataset does not.
    """
    path = Path(source)
    if path.is_file():
        return path
    if (path / FINAL_FILE).is_file():
        return path / FINAL_FILE
    if (path / LAST_FILE).exists():
        raise UserError(
            f"{path} has not finished. Continue it with --resume, or use {path / LAST_FILE}."
        )
    if str(source) in SHIPPED_MODELS:
        return SHIPPED_MODELS[str(source)]
    raise UserError(
        f"No model at {path}. Give a run directory, a checkpoint, an ONNX file or a shipped "
        f"model's name: {', '.join(SHIPPED_MODELS)}."
    )


def get_portable_name(path: Path) -> str:
    """Return a name that finds ``path`` from any directory, and a shipped model anywhere."""
    return path.stem if path in SHIPPED_MODELS.values() else str(path.absolute())


def is_exported(path: Path) -> bool:
    """Return whether ``path`` names an ONNX file."""
    return path.suffix.lower() == ".onnx"
