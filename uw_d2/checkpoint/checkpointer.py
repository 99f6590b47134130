"""``trainer.checkpointer``."""

from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import CfgNode
from torch import nn

from uw_d2.checkpoint.loading import (
    RESUME_KEYS,
    load_initial_weights,
    load_state_strictly,
    require_same_config,
)
from uw_d2.checkpoint.metadata import METADATA_KEY, ModelMetadata
from uw_d2.checkpoint.model_paths import BEST_FILE, FINAL_FILE, LAST_FILE
from uw_d2.checkpoint.serialization import read_checkpoint, write_checkpoint
from uw_d2.utils.file_io import write_bytes


class Checkpointer(DetectionCheckpointer):
    """A ``DetectionCheckpointer`` that writes atomically, with the model's metadata.

    Loading runs no code from the file, and refuses weights that do not fit.

    Args:
        cfg: The config that ``model`` was built from.
        metadata: What is stored with the weights. Loading and validation update it.
        get_snapshot: Returns the ``model`` weights to save, and their ``iteration``.
        checkpointables: As in Detectron2. The final and the best model are saved without them.
    """

    def __init__(
        self,
        model: nn.Module,
        save_dir: str,
        *,
        cfg: CfgNode,
        metadata: ModelMetadata,
        get_snapshot: Callable[[], dict[str, Any]],
        **checkpointables: Any,
    ) -> None:
        super().__init__(model, save_dir, **checkpointables)
        self.cfg, self.metadata, self._get_snapshot = cfg, metadata, get_snapshot

    def save(self, name: str, **kwargs: Any) -> None:
        """Write ``<name>.pth``, with ``kwargs`` as further entries."""
        if not self.save_to_disk:
            return
        path = Path(self.save_dir, f"{name}.pth")
        checkpoint = self._get_snapshot() | {METADATA_KEY: self.metadata.state_dict()}
        is_resumable = path.name not in (FINAL_FILE, BEST_FILE)
        if is_resumable:
            checkpoint |= {key: value.state_dict() for key, value in self.checkpointables.items()}
        write_checkpoint(path, checkpoint | kwargs)
        if is_resumable:
            self.tag_last_checkpoint(path.name)

    def load(
        self, path: Path | str, checkpointables: Collection[str] | None = None
    ) -> dict[str, Any]:
        """Restore the state in ``path``, and return its other entries.

        With empty ``checkpointables``, ``path`` is any value of ``MODEL.WEIGHTS``, and only gives
        the initial weights.
        """
        keys = self.checkpointables if checkpointables is None else checkpointables
        checkpoint = read_checkpoint(path) if keys else {}
        if METADATA_KEY not in checkpoint:
            if initial := load_initial_weights(self.model, self.cfg, str(path)):
                stages = (*initial.stages, *self.metadata.stages[-1:])
                self.metadata = replace(self.metadata.add_training_images(initial), stages=stages)
            return {}
        stored = ModelMetadata.from_checkpoint(checkpoint, path)
        require_same_config(RESUME_KEYS, stored, self.cfg, path)
        load_state_strictly(self.model, checkpoint.pop("model"), path)
        for key in checkpoint.keys() & keys:
            self.checkpointables[key].load_state_dict(checkpoint.pop(key))
        self._continue_history(stored)
        return checkpoint

    def has_checkpoint(self) -> bool:
        return Path(self.get_checkpoint_file()).is_file()

    def get_checkpoint_file(self) -> str:
        """Return the file that ``last_checkpoint`` names if it exists, else ``model_last.pth``."""
        tagged = Path(super().get_checkpoint_file())
        return str(tagged if tagged.is_file() else Path(self.save_dir, LAST_FILE))

    def tag_last_checkpoint(self, last_filename_basename: str) -> None:
        write_bytes(Path(self.save_dir, "last_checkpoint"), last_filename_basename.encode())

    def _continue_history(self, stored: ModelMetadata) -> None:
        """Resuming continues the last of the ``stored`` stages, possibly with more images."""
        metadata = self.metadata.add_training_images(stored)
        stages = stored.stages or metadata.stages
        if stored.stages and metadata.training_image_hashes != stored.training_image_hashes:
            if stages[-1].is_cumulative:
                last_stage = replace(stages[-1], image_count=len(metadata.training_image_hashes))
            else:
                last_stage = metadata.stages[-1]
            stages = (*stages[:-1], last_stage)
        self.metadata = replace(metadata, thresholds=stored.thresholds, stages=stages)
