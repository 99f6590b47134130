from pathlib import Path

import pytest
import torch

from uw_d2.utils.hardware import get_compute_dtype

CPUINFO = Path("/proc/cpuinfo")


@pytest.mark.skipif(not CPUINFO.exists(), reason="needs /proc/cpuinfo")
def test_private_is_avx512_bf16_supported_matches_cpuinfo():
    """``torch.cpu._is_avx512_bf16_supported`` is private, and has no public equivalent."""
    has_cpu_flag = "avx512_bf16" in CPUINFO.read_text().split()
    assert torch.cpu._is_avx512_bf16_supported() == has_cpu_flag
    expected = torch.bfloat16 if has_cpu_flag else torch.float32
    assert get_compute_dtype("auto", torch.device("cpu")) == expected
