"""The base class of uw_d2's meta-architectures."""

from typing import Any

import torch
from torch import Tensor, nn

from uw_d2.errors import UserError
from uw_d2.modeling.meta_arch.enhancement import EnhancesInputs
from uw_d2.structures.types import Record
from uw_d2.utils.hardware import get_compute_dtype

FULL_SIZE_MASKS = "full_size_masks"
"""If an input holds ``False`` under this key, its masks keep the resolution of the mask head."""


class UnderwaterModel(EnhancesInputs, nn.Module):
    """A model that applies its enhancer and autocast itself, whichever loop calls it."""

    pixel_mean: Tensor
    pixel_std: Tensor

    def finalize_model(self, enhancer: str, precision: str) -> None:
        """Store ``INPUT.ENHANCER`` and ``MODEL.PRECISION``. Call this once all layers exist."""
        self.enhancer, self.precision = enhancer, precision
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._missing_keys: list[str] = []
        self.register_load_state_dict_post_hook(_record_missing_keys)

    def get_class_layers(self) -> dict[nn.Module, int]:
        """Return the layers that depend on the classes, each with its output rows per class.

        Rows past the classes, such as the background logit, come last. 0 marks a layer that
        cannot be split by class.
        """
        return {}

    def enter_autocast(self) -> torch.autocast:
        """Return the autocast context for any pass through the network."""
        if self.training:
            self._missing_keys = []
        # Detectron2's checkpointer only logs missing weights. Counting FLOPs does not need them.
        if self._missing_keys and not torch.jit.is_tracing():
            raise UserError(
                f"The checkpoint had no matching {self._missing_keys[0]}, so predictions would be "
                "random. Build the model from the config.yaml of its run."
            )
        device = self.pixel_mean.device
        dtype = get_compute_dtype(self.precision, device)
        return torch.autocast(device.type, dtype, enabled=dtype != torch.float32)


class LowResolutionMasks(nn.Module):
    """Calls ``model`` with ``FULL_SIZE_MASKS`` turned off in each input."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, model.training

    def forward(self, batched_inputs: list[Record]) -> Any:
        """Return the model's outputs for ``batched_inputs``, in Detectron2's input format."""
        return self.model([record | {FULL_SIZE_MASKS: False} for record in batched_inputs])


def _record_missing_keys(model: UnderwaterModel, incompatible: Any) -> None:
    model._missing_keys = list(incompatible.missing_keys)
