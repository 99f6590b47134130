"""Running an exported model in ONNX Runtime."""

import json
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from uw_d2.checkpoint.metadata import METADATA_KEY, ModelMetadata
from uw_d2.errors import UserError
from uw_d2.structures.types import ImageArray
from uw_d2.utils.cpu import get_cpu_count
from uw_d2.utils.logger import log_info

INPUT_DTYPES = {"image": np.uint8, "thresholds": np.float32, "limit": np.int64}
_CUDA_PROVIDER, _CPU_PROVIDER = "CUDAExecutionProvider", "CPUExecutionProvider"


class OnnxNetwork:
    """Runs an ONNX Runtime ``session`` on NumPy arrays."""

    def __init__(self, session: onnxruntime.InferenceSession) -> None:
        self.session = session

    @property
    def device(self) -> str:
        """``"cuda"`` or ``"cpu"``: where the session runs, after any fallback."""
        return "cuda" if _CUDA_PROVIDER in self.session.get_providers() else "cpu"

    def __call__(self, rgb: ImageArray, *parameters: Any) -> Sequence[NDArray[Any]]:
        """Take ``(H, W, 3)`` uint8 ``rgb`` and, for instances, the thresholds and the limit."""
        inputs = zip(INPUT_DTYPES.items(), (rgb, *parameters), strict=False)
        feed = {name: np.asarray(value, dtype) for (name, dtype), value in inputs}
        outputs: list[NDArray[Any]] = self.session.run(None, feed)
        return outputs


def open_onnx(
    content: bytes, path: Path, threads: int | None = None
) -> tuple[OnnxNetwork, ModelMetadata]:
    """Load an exported model and its metadata.

    Args:
        content: The serialized ONNX model.
        path: Names the file in error messages.
        threads: The number of intra-op threads. By default, one per available core.
    """
    try:
        session = start_session(content, threads)
        stored = json.loads(session.get_modelmeta().custom_metadata_map.get(METADATA_KEY, "null"))
    except Exception as error:  # The runtime's exceptions have no common base class.
        raise UserError(f"{path} is damaged, or not an ONNX file: {error}") from None
    return OnnxNetwork(session), ModelMetadata.from_checkpoint({METADATA_KEY: stored}, path)


def start_session(content: bytes, threads: int | None = None) -> onnxruntime.InferenceSession:
    """Create an inference session, on a GPU if ``onnxruntime-gpu`` finds one. A fallback is logged.

    Args:
        content: The serialized ONNX model.
        threads: The number of intra-op threads. By default, one per available core.
    """
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = _get_intra_op_thread_count(threads or get_cpu_count())
    # Idle threads would spin, and compete with decoding and enhancement.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if _CUDA_PROVIDER not in onnxruntime.get_available_providers():
        return onnxruntime.InferenceSession(content, options, [_CPU_PROVIDER])
    with redirect_stdout(sys.stderr):  # ONNX Runtime prints its diagnostics among our results.
        onnxruntime.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
        session = onnxruntime.InferenceSession(content, options, [_CUDA_PROVIDER, _CPU_PROVIDER])
    if _CUDA_PROVIDER not in session.get_providers():
        _log_cuda_fallback()
    return session


def _get_intra_op_thread_count(thread_count: int) -> int:
    """Return 0, which pins a thread to each core and is faster, if all cores may be used."""
    # Unlike os.cpu_count(), sysconf is not overridden by PYTHON_CPU_COUNT.
    is_linux = sys.platform == "linux"
    return 0 if is_linux and thread_count == os.sysconf("SC_NPROCESSORS_ONLN") else thread_count


@cache
def _log_cuda_fallback() -> None:
    log_info(
        "onnxruntime-gpu could not start CUDA, so the model runs on the CPU. Check the driver with "
        '`nvidia-smi`, and install the libraries with `pip install "onnxruntime-gpu[cuda,cudnn]"`.'
    )
