"""Training, evaluation and prediction on a synthetic dataset, for ``uw-d2 demo``."""

from pathlib import Path
from typing import Any

from uw_d2.generate.synthetic.seabed import write_seabed_dataset
from uw_d2.utils.locking import lock_directory
from uw_d2.utils.logger import log_info
from uw_d2.utils.paths import require_empty_directory
from uw_d2.workflows.predict import predict_files
from uw_d2.workflows.train import train_model


def run_demo_pipeline(output: Path, minutes: float) -> dict[str, Any]:
    """Generate a dataset, train and predict on it, and return the metrics on its ``val`` split.

    Args:
        output: A new or empty directory for ``seabed/``, ``run/`` and ``predictions/``.
        minutes: The time budget for training.
    """
    with lock_directory(output):
        require_empty_directory(output)
        data, run_directory = output / "seabed", output / "run"
        log_info(f"Generating a synthetic seabed dataset in {data}.")
        write_seabed_dataset(data, {"train": 96, "val": 16})
        results = train_model(data, run_directory, minutes=minutes)
        predict_files(run_directory, [data / "val"], output / "predictions")
        return results
