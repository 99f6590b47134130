"""Frozen batch norms, folded into the convolutions before them.

Scaling the kernel in place of the feature map saves passes over memory in each direction, and
keeps half-precision maps in half precision. Parameter names stay as they are.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from detectron2.layers import Conv2d, FrozenBatchNorm2d
from torch import Tensor, nn


def fold_frozen_norms(module: nn.Module) -> None:
    """Fold the frozen norm of each of Detectron2's ``Conv2d`` layers in ``module``."""
    for conv in module.modules():
        if type(conv) is Conv2d and isinstance(conv.norm, FrozenBatchNorm2d):
            conv.forward = _Fold(conv, conv.norm).convolve_and_activate


def fold_timm_norms(module: nn.Module) -> None:
    """Fold timm's batch norms in ``module``, which may hold the activation too.

    These are folded only while they are not trained, which includes all of inference.
    """
    from timm.layers import BatchNormAct2d

    pairs = [
        (conv, norm)
        for parent in module.modules()
        for conv, norm in pairwise(parent.children())
        if type(conv) is nn.Conv2d and type(norm) in (BatchNormAct2d, nn.BatchNorm2d)
    ]
    # Adjacency is not enough: record which norms really take their convolution's output.
    tensors: dict[nn.Module, Tensor] = {}
    hooks = [
        conv.register_forward_hook(lambda m, _, y: tensors.update({m: y})) for conv, _ in pairs
    ]
    hooks += [
        norm.register_forward_pre_hook(lambda m, x: tensors.update({m: x[0]})) for _, norm in pairs
    ]
    with torch.no_grad():
        module.eval()(torch.zeros(1, 3, 64, 64))
    for hook in hooks:
        hook.remove()
    for conv, norm in pairs:
        if conv in tensors and tensors[conv] is tensors.get(norm):
            _Fold(conv, norm).replace_forward()


class _Fold:
    def __init__(self, conv: Any, norm: Any) -> None:
        self.conv, self.norm = conv, norm
        self._affine, self._kernel = _VersionedCache(), _VersionedCache()

    def convolve_and_activate(self, x: Tensor) -> Tensor:
        x = self._convolve(x)
        return x if self.conv.activation is None else self.conv.activation(x)

    def replace_forward(self) -> None:
        self.conv.forward, self.norm.forward = self._forward_conv, self._forward_norm

    def _forward_conv(self, x: Tensor) -> Tensor:
        if self.norm.training:
            self._affine.clear()
            self._kernel.clear()
            return nn.Conv2d.forward(self.conv, x)
        return self._convolve(x)

    def _forward_norm(self, x: Tensor) -> Tensor:
        norm = self.norm
        if norm.training:
            return type(norm).forward(norm, x)
        return norm.act(x) if hasattr(norm, "act") else x

    def _convolve(self, x: Tensor) -> Tensor:
        device = x.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        return self.conv._conv_forward(x, *self._get_kernel(dtype))

    def _get_kernel(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the folded weight and bias. Only what training changes is recomputed."""
        conv, norm = self.conv, self.norm
        sources = [norm.weight, norm.bias, norm.running_mean, norm.running_var]
        sources += [] if conv.bias is None else [conv.bias]
        scale, bias = self._affine.get(sources, dtype, lambda: self._compute_affine(dtype))
        weight = self._kernel.get(
            [conv.weight, *sources], dtype, lambda: (conv.weight * scale).to(dtype)
        )
        return weight, bias

    def _compute_affine(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        conv, norm = self.conv, self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        mean = norm.running_mean if conv.bias is None else norm.running_mean - conv.bias
        return scale.view(-1, 1, 1, 1), (norm.bias - mean * scale).to(dtype)


class _VersionedCache:
    """Holds one value for as long as the tensors that it was computed from are unchanged."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._key: object = None
        self._value: Any = None

    def get(self, sources: list[Tensor], dtype: torch.dtype, compute: Callable[[], Any]) -> Any:
        is_trained = torch.is_grad_enabled() and any(source.requires_grad for source in sources)
        if is_trained or torch.jit.is_tracing():
            self.clear()  # Fused optimizers write without raising the version.
            return compute()
        versions = [(source.data_ptr(), source._version) for source in sources]
        key = dtype, torch.is_inference_mode_enabled(), versions
        if key != self._key:
            self._key, self._value = key, compute()
        return self._value
