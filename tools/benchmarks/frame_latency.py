"""End-to-end latency per video frame against a peer's forward pass, both in ONNX Runtime."""

from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import cv2
import numpy as np

from aod_training.training import find_images
from benchmarks.timing import Table, time_interleaved
from uw_d2.checkpoint.model_paths import find_model
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.onnx_backend import open_onnx, start_session
from uw_d2.media.image_io import read_image
from uw_d2.media.resize import resize_image
from uw_d2.structures.types import ImageArray
from uw_d2.utils.cpu import get_cpu_count


def measure_frame_latency(model: Path, peer: Path, directory: Path, seconds: float) -> Table:
    """Time both models on one thread and on all cores.

    Args:
        model: An exported instance model, timed from a 640x360 frame to masks.
        peer: An ONNX file, timed without preprocessing or postprocessing at its own input size.
        directory: The images to use as frames.
        seconds: How long to time each model, per thread count.
    """
    frames = [resize_image(read_image(path), (360, 640)) for path in find_images(directory)[:100]]
    table = []
    for threads in sorted({1, get_cpu_count()}):
        cv2.setNumThreads(threads)
        functions = [
            _build_predictor_call(find_model(model), frames, threads),
            _build_peer_call(peer, threads),
        ]
        latency, peer_latency = time_interleaved(functions, seconds)
        times = {"uw_d2, frame to masks": latency, "peer, forward pass": peer_latency}
        row = {name: f"{1000 * duration:.1f} ms" for name, duration in times.items()}
        table.append({"threads": str(threads), **row, "ratio": f"{peer_latency / latency:.2f}x"})
    return table


def _build_predictor_call(
    path: Path, frames: list[ImageArray], threads: int
) -> Callable[[], object]:
    predictor, inputs = (
        InstancePredictor(*open_onnx(path.read_bytes(), path, threads)),
        cycle(frames),
    )
    return lambda: predictor(next(inputs))


def _build_peer_call(path: Path, threads: int) -> Callable[[], object]:
    session = start_session(path.read_bytes(), threads)
    (image,) = session.get_inputs()
    feed = {image.name: np.random.default_rng(0).random(image.shape, np.float32)}
    return lambda: session.run(None, feed)
