"""A study's training runs. Finished runs are skipped, and interrupted runs are resumed."""

import json
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from uw_d2.errors import UserError
from uw_d2.utils.cpu import get_cpu_count
from uw_d2.utils.file_io import write_bytes
from uw_d2.utils.locking import lock_directory
from uw_d2.utils.logger import log_info
from uw_d2.utils.paths import claim_directory
from uw_d2.utils.plugins import get_plugin_sources, import_plugins
from uw_d2.workflows.study.run_key import HashedDataset, compute_run_key

type Metrics = dict[str, float]

_METRICS_FILE = "scores.json"
_MAX_SEEDS = 100


@dataclass(frozen=True)
class Variant:
    """Everything that determines a run except its seed. Equal variants share their runs."""

    name: str
    config: str
    """A config's name or path."""
    data: HashedDataset
    overrides: tuple[Any, ...] = ()
    extra_datasets: tuple[HashedDataset, ...] = ()

    @cached_property
    def key(self) -> str:
        """The hash of the data's content, the resolved config and the version."""
        return compute_run_key(self.config, self.overrides, [self.data, *self.extra_datasets])

    def get_directory(self, output: Path) -> Path:
        """Return the parent of this variant's run directories, in the study at ``output``."""
        return output / "runs" / f"{self.name}-{self.key}"

    def require_unchanged(self) -> None:
        """Raise ``UserError`` if the files no longer give ``key``."""
        datasets = [HashedDataset(dataset.path) for dataset in (self.data, *self.extra_datasets)]
        if compute_run_key(self.config, self.overrides, datasets) != self.key:
            raise UserError(
                f"{self.data.path} or the config {self.config} changed during the study, so its "
                "runs would not be comparable. Repeat the command to use the current files."
            )

    def load_metrics(self, output: Path) -> list[Metrics]:
        """Return the metrics of every finished seed, in the study at ``output``."""
        paths = sorted(self.get_directory(output).glob(f"*/{_METRICS_FILE}"))
        return [json.loads(path.read_bytes()) for path in paths]


def build_length_overrides(steps: int) -> tuple[Any, ...]:
    """Return the config overrides that make a run last ``steps`` iterations.

    Runs get equal steps because equal time would penalize an enhancer for its cost.
    """
    if steps < 1:
        raise UserError(f"--steps is {steps}, but must be 1 or more.")
    return "SOLVER.MAX_ITER", steps


@contextmanager
def open_study_directory(output: Path) -> Iterator[None]:
    """Lock ``output``, which must be new, empty or an earlier study's, during the block."""
    with lock_directory(output):
        claim_directory(output, "study", "Pass -o a new directory, or that of an earlier study.")
        yield


def run_variants(variants: Sequence[Variant], seeds: int, output: Path, jobs: int = 1) -> None:
    """Train every unfinished run. Runs are ordered by seed, so a partial study is balanced.

    Args:
        variants: The variants to train.
        seeds: The number of runs per variant, with seeds 1 to ``seeds``.
        output: The study's directory.
        jobs: The number of concurrent runs, which divide the CPU threads equally.
    """
    if not 1 <= seeds <= _MAX_SEEDS:
        raise UserError(f"--seeds is {seeds}, but must be from 1 to {_MAX_SEEDS}.")
    if jobs < 1:
        raise UserError(f"--jobs is {jobs}, but must be 1 or more.")
    runs = {
        variant.get_directory(output) / f"seed-{seed}": (variant, seed)
        for seed in range(1, seeds + 1)
        for variant in variants
    }
    pending = [(path, *run) for path, run in runs.items() if not (path / _METRICS_FILE).exists()]
    if pending and set(output.glob("runs/*")) - {path.parent for path in runs}:
        log_info(f"{output} has runs with other data, configs or versions, which are not reused.")
    threads = max(1, int(os.environ.get("OMP_NUM_THREADS") or get_cpu_count()) // jobs)
    pool = ProcessPoolExecutor(
        jobs, get_context("spawn"), _initialize_worker, (threads, get_plugin_sources())
    )
    try:
        futures = [pool.submit(_train_variant, *run) for run in pending]
        for index, (path, variant, seed) in enumerate(pending):
            log_info(
                f"Run {index + 1} of {len(pending)}: {variant.name}, seed {seed}; see {path}.log"
            )
            futures[index].result()
    finally:
        pool.shutdown(cancel_futures=True)


def _initialize_worker(threads: int, plugins: list[str]) -> None:
    import torch

    torch.set_num_threads(threads)
    import_plugins(plugins)


def _train_variant(run_directory: Path, variant: Variant, seed: int) -> None:
    """Train or resume one run, write its metrics, and delete its checkpoints."""
    from detectron2.evaluation.testing import flatten_results_dict

    from uw_d2.workflows.train import train_model

    run_directory.parent.mkdir(parents=True, exist_ok=True)
    with run_directory.with_suffix(".log").open("a", encoding="utf-8") as log, redirect_stderr(log):
        variant.require_unchanged()
        results = train_model(
            variant.data.path,
            run_directory,
            config=variant.config,
            also=[dataset.path for dataset in variant.extra_datasets],
            resume=True,
            overrides=["TEST.EVAL_AT", [], *variant.overrides, "SEED", seed],
        )
    metrics = {task: results[task] for task in ("bbox", "segm", "sem_seg") if task in results}
    write_bytes(run_directory / _METRICS_FILE, json.dumps(flatten_results_dict(metrics)).encode())
    for checkpoint in run_directory.glob("*.pth"):
        checkpoint.unlink()
