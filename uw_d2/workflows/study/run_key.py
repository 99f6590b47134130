"""The key of a study's runs, which changes whenever their metrics could."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from uw_d2 import __version__
from uw_d2.annotations.reader import read_dataset
from uw_d2.checkpoint.model_paths import find_model
from uw_d2.config.loading import config_to_dict, get_config
from uw_d2.structures.dataset import Sample
from uw_d2.utils.file_io import hash_bytes, hash_file
from uw_d2.utils.paths import get_relative_names
from uw_d2.utils.plugins import get_plugin_sources


@dataclass(frozen=True)
class HashedDataset:
    """A dataset's directory or annotation file, whose content is hashed on first use."""

    path: Path

    @cached_property
    def content_hash(self) -> str:
        """The hash of the images, labels and splits, independent of the dataset's location."""
        dataset = read_dataset(self.path, derive_validation=False)
        # File names determine a derived split.
        names = iter(get_relative_names([sample.source for sample in dataset.samples]))
        hasher = hashlib.sha256()
        for split, samples in dataset.splits.items():
            for sample in samples:
                hasher.update(repr((split, next(names).as_posix(), _get_content(sample))).encode())
        return hash_bytes(hasher.digest())


def compute_run_key(
    config: str, overrides: Sequence[Any], datasets: Sequence[HashedDataset]
) -> str:
    """Hash the version, ``datasets``, the resolved config, and the weights and code that it uses.

    Args:
        config: A config's name or path.
        overrides: Alternating config keys and values.
        datasets: The main dataset, then any additional training datasets.
    """
    cfg = get_config(config, overrides)
    weights = cfg.MODEL.WEIGHTS, cfg.MODEL.TEACHER, cfg.MODEL.DINO.WEIGHTS
    files = [find_model(source) for source in weights if source and "://" not in source]
    files += filter(None, map(_find_plugin_file, get_plugin_sources()))
    values = config_to_dict(cfg)
    del values["OUTPUT_DIR"]
    hashes = [*(dataset.content_hash for dataset in datasets), *map(hash_file, files)]
    return hash_bytes(json.dumps([__version__, values, hashes], sort_keys=True).encode())[:10]


def _get_content(sample: Sample) -> tuple[object, ...]:
    mask = sample.class_mask
    return (
        hash_file(sample.image),
        [(instance, instance.declared_geometry) for instance in sample.instances],
        mask and (hash_file(mask.path), mask.encoding),
    )


def _find_plugin_file(source: str) -> Path | None:
    if Path(source).is_file():
        return Path(source)
    spec = find_spec(source)
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None
