"""The Muon optimizer (Jordan et al., 2024), for convolutions."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.9


class Muon(torch.optim.AdamW):
    """Muon for dense convolution kernels, and AdamW for the other parameters.

    Updates are scaled to AdamW's usual size, so that one learning rate serves both. PyTorch's own
    Muon takes neither convolutions nor a mix of the two.

    Args:
        dtype: The precision of the orthogonalization.
    """

    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype, **options: Any) -> None:
        super().__init__(groups, **options)
        self._dtype = dtype
        # Otherwise fp16's loss scaler expects the optimizer to skip a step that overflowed.
        self._step_supports_amp_scaling = False

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            weights = [
                weight
                for weight in group["params"]
                if weight.grad is not None and weight.ndim == 4 and weight.shape[1] > 3
            ]
            if weights:
                self._update_kernels(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update_kernels(
        self, weights: list[nn.Parameter], learning_rate: float, weight_decay: float
    ) -> None:
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None  # So that AdamW skips it.
            if not self.state[weight]:
                self.state[weight].update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight))
        momenta = [self.state[weight]["exp_avg"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, _MOMENTUM)
        torch._foreach_mul_(list(weights), 1 - learning_rate * weight_decay)

        # These are views, since the kernels are channels-last.
        by_shape = defaultdict(list)
        for weight, gradient in zip(weights, gradients, strict=True):
            by_shape[weight.shape].append((weight, gradient.permute(0, 2, 3, 1).flatten(1)))
        for (outputs, inputs, *kernel_size), pairs in by_shape.items():
            kernels, matrices = zip(*pairs, strict=True)
            updates = _orthogonalize_matrices(torch.stack(matrices), self._dtype)
            scale = 0.2 * max(updates.shape[1:]) ** 0.5 * learning_rate
            updates = updates.to(kernels[0].dtype, memory_format=torch.contiguous_format)
            updates = updates.reshape(-1, outputs, *kernel_size, inputs).permute(0, 1, 4, 2, 3)
            torch._foreach_sub_(kernels, updates.unbind(), alpha=scale)


def _orthogonalize_matrices(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz iterations, which bring all singular values of ``(N, R, C)`` near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = (x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)).to(dtype)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(
            x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445
        )
    return x.mT if is_tall else x
