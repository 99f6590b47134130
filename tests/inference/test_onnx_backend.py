import os
import sys

import onnxruntime
import pytest

from uw_d2 import load_model
from uw_d2.inference import onnx_backend


@pytest.mark.filterwarnings("ignore:Specified provider")
@pytest.mark.skipif(onnxruntime.get_device() != "CPU", reason="needs a build without CUDA")
def test_cuda_libraries_are_preloaded_and_cpu_fallback_is_reported(monkeypatch, capsys):
    providers = ["CUDAExecutionProvider", "CPUExecutionProvider"]
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: providers)
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: print("Failed to load libcudart"))
    onnx_backend._log_cuda_fallback.cache_clear()
    assert load_model("urpc").device == "cpu"
    stdout, stderr = capsys.readouterr()
    assert not stdout and "libcudart" in stderr and "runs on the CPU" in stderr


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="needs two CPUs")
def test_python_cpu_count_limits_threads(monkeypatch):
    for name in ("cpu_count", "process_cpu_count"):  # PYTHON_CPU_COUNT overrides both.
        monkeypatch.setattr(os, name, lambda: 1)
    assert load_model("urpc").network.session.get_session_options().intra_op_num_threads == 1
