"""A moving average of the weights, which is more accurate and stable than the last step's."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import HookBase
from detectron2.utils import comm
from torch import Tensor, nn

_UPDATE_PERIOD = 4


class WeightAverage(HookBase):
    """Averages ``model`` over the last ``span`` of the steps so far, for any length of run.

    The class name is a key in checkpoints.
    """

    def __init__(self, model: nn.Module, span: float) -> None:
        self._span = span
        frozen = {name for name, p in model.named_parameters() if not p.requires_grad}
        self._current = {
            key: value
            for key, value in model.state_dict().items()
            if value.is_floating_point() and key not in frozen
        }
        self.averaged_weights: dict[str, Tensor] = {}
        """Empty until there is an average."""

    def after_step(self) -> None:
        step_count = self.trainer.iter + 1
        if step_count % _UPDATE_PERIOD or step_count * self._span <= _UPDATE_PERIOD:
            return
        self.averaged_weights = self.averaged_weights or _clone_tensors(self._current)
        torch._foreach_lerp_(
            list(self.averaged_weights.values()),
            list(self._current.values()),
            _UPDATE_PERIOD / (step_count * self._span),
        )

    @contextmanager
    def apply_temporarily(self) -> Iterator[None]:
        """Copy the average into the model. Changes within the context update the average."""
        current = _clone_tensors(self._current) if self.averaged_weights else {}
        self.apply()
        try:
            yield
            if current:
                self.averaged_weights = _clone_tensors(self._current)
        finally:
            _copy_tensors(current, self._current)

    def apply(self) -> None:
        """Copy the average into the model."""
        _copy_tensors(self.averaged_weights, self._current)
        # Batch statistics differ between processes, and only the main one's are saved.
        if comm.get_world_size() > 1:
            for value in self._current.values():
                if value.ndim == 1:
                    dist.broadcast(value, 0)

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint's ``model`` is the average, so resuming also needs the current weights."""
        return {key: self._current[key] for key in self.averaged_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.averaged_weights = _clone_tensors(self._current)
        _copy_tensors(state, self._current)


def _clone_tensors(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: value.clone() for key, value in tensors.items()}


def _copy_tensors(source: dict[str, Tensor], target: dict[str, Tensor]) -> None:
    for key, value in source.items():
        target[key].copy_(value)
