"""Hardware-dependent precision and allocator settings. Does not import Detectron2."""

import ctypes
import platform
from functools import cache

import torch

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
PRECISIONS = ("auto", *_DTYPES)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def get_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Return the dtype for ``precision``, one of ``PRECISIONS``, on ``device``.

    ``auto`` selects bfloat16 only with native support, since emulation is slower than fp32.
    """
    if precision != "auto":
        return _DTYPES[precision]
    if device.type == "cuda":
        has_native_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if has_native_bf16 else torch.float16
    # A private function: torch 2.9 has no public check for this instruction set.
    has_native_bf16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bf16 else torch.float32


@cache
def configure_malloc() -> None:
    """Make glibc's malloc reuse large blocks, instead of mapping and zeroing each feature map."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**28)
        mallopt(_M_TRIM_THRESHOLD, 2**30)
