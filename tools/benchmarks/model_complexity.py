"""Parameters, multiply-adds and latency of semantic models at 512x512."""

import io
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import Table, time_interleaved
from uw_d2.checkpoint.loading import build_checked_model
from uw_d2.checkpoint.metadata import ModelMetadata, Thresholds
from uw_d2.config.loading import config_to_dict, get_config, set_classes
from uw_d2.export.onnx_export import convert_to_onnx
from uw_d2.inference.onnx_backend import open_onnx, start_session
from uw_d2.inference.torch_backend import TorchNetwork
from uw_d2.utils.cpu import get_cpu_count

_IMAGE_SIZE, _CLASS_COUNT = 512, 8
_IMAGE = np.random.default_rng(0).integers(256, size=(_IMAGE_SIZE, _IMAGE_SIZE, 3), dtype=np.uint8)


def measure_complexity(config: str, seconds: float) -> dict[str, float]:
    """Measure the model of ``config`` in PyTorch, timing it for ``seconds``.

    Returns:
        ``parameters`` in millions, multiply-adds in billions as ``work``, and images per second as
        ``rate``. These keys are written to the CSV file of ``p2-table5``.
    """
    network, _ = _build_untrained_network(config)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        network(_IMAGE)
    return {
        "parameters": sum(parameter.numel() for parameter in network.graph.parameters()) / 1e6,
        "work": counter.get_total_flops() / 2e9,
        "rate": 1 / time_interleaved([lambda: network(_IMAGE)], seconds)[0],
    }


def measure_against_segformer(seconds: float) -> Table:
    """Time both forward passes for ``seconds`` in ONNX Runtime, in fp32 with random weights."""
    network, metadata = _build_untrained_network(
        "semantic_realtime", "MODEL.PRECISION", "fp32", "MODEL.DEVICE", "cpu"
    )
    onnx_models = convert_to_onnx(network.graph, metadata), _export_segformer_b0()
    table = []
    for threads in sorted({1, get_cpu_count()}):
        latency, peer_latency = time_interleaved(_build_calls(*onnx_models, threads), seconds)
        times = {"`semantic_realtime`": latency, "SegFormer-B0": peer_latency}
        row = {name: f"{1000 * duration:.1f} ms" for name, duration in times.items()}
        table.append({"threads": str(threads), **row, "ratio": f"{peer_latency / latency:.1f}x"})
    return table


def _build_calls(model: bytes, peer_model: bytes, threads: int) -> list[Callable[[], object]]:
    network, session = open_onnx(model, Path(), threads)[0], start_session(peer_model, threads)
    feed = {"image": _IMAGE.transpose(2, 0, 1)[None].astype(np.float32)}
    return [lambda: network(_IMAGE), lambda: session.run(None, feed)]


def _build_untrained_network(config: str, *overrides: str) -> tuple[TorchNetwork, ModelMetadata]:
    cfg = get_config(config, overrides)
    set_classes(cfg, list(map(str, range(_CLASS_COUNT))))
    model: Any = build_checked_model(cfg)
    return TorchNetwork(model.eval()), ModelMetadata(
        config_to_dict(cfg), frozenset(), Thresholds({})
    )


def _export_segformer_b0() -> bytes:
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=_CLASS_COUNT))
    file = io.BytesIO()
    example = (torch.zeros(1, 3, _IMAGE_SIZE, _IMAGE_SIZE),)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model.eval(), example, file, input_names=["image"], dynamo=False)  # type: ignore[arg-type]
    return file.getvalue()
