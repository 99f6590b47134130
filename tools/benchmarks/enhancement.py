"""The enhancers' speed against their reference implementations, and their PSNR and SSIM."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch

from benchmarks.timing import Table, time_interleaved
from reference.enhancers import REFERENCE_ENHANCERS, run_aod_net
from uw_d2.enhance import enhance, get_method_names
from uw_d2.enhance.aod import load_weights
from uw_d2.enhance.metrics import psnr, ssim
from uw_d2.media.image_io import IMAGE_SUFFIXES, read_image
from uw_d2.media.resize import resize_image
from uw_d2.utils.paths import find_named_inputs
from uw_d2.utils.progress import track_progress
from uw_d2.workflows.quality import ReferenceImages

_SIZES = {"640x480": (480, 640), "1080p": (1080, 1920), "4K": (2160, 3840)}


def measure_enhancers(image_path: Path, thread_count: int, seconds: float) -> Table:
    """Tabulate each enhancer's latency, and its speedup over the reference implementation.

    Args:
        image_path: The image, which is resized to each of three resolutions.
        thread_count: The number of OpenCV and PyTorch threads.
        seconds: The minimum total time of each function's timed calls.
    """
    _set_thread_count(thread_count)
    frames = {name: resize_image(read_image(image_path), size) for name, size in _SIZES.items()}
    table = []
    for method in track_progress(["clear", *REFERENCE_ENHANCERS], "Timing"):
        row = {"method": f"`{method}`"}
        for name, rgb in frames.items():
            functions = [partial(enhance, rgb, method)]
            if method in REFERENCE_ENHANCERS:
                functions.append(partial(REFERENCE_ENHANCERS[method], rgb))
            duration, *reference_durations = time_interleaved(functions, seconds)
            row[name] = f"{1000 * duration:.1f} ms" + "".join(
                f", {reference_duration / duration:.1f}x"
                for reference_duration in reference_durations
            )
        table.append(row)
    return table


def measure_peak_throughput(seconds: float) -> Table:
    """Tabulate AOD-Net's single-core GFLOP/s against a dense convolution's, over ``seconds``."""
    _set_thread_count(1)
    rgb = np.full((1080, 1920, 3), 100, np.uint8)
    features, kernels = (
        torch.rand(count, 256, size, size).to(memory_format=torch.channels_last)
        for count, size in ((8, 32), (256, 3))
    )
    network_flops = 2 * sum(kernel.size for kernel in load_weights()[::2]) * rgb.size // 3
    workloads: dict[str, tuple[Callable[[], object], int]] = {
        "The peak: a 256-channel convolution": (
            partial(torch.conv2d, features, kernels, padding=1),
            2 * features.numel() * kernels[0].numel(),
        ),
        "AOD-Net, ours": (partial(enhance, rgb, "aod"), network_flops),
        "AOD-Net, PyTorch": (partial(run_aod_net, rgb), network_flops),
    }
    calls, flop_counts = zip(*workloads.values(), strict=True)
    throughputs = np.divide(flop_counts, time_interleaved(calls, seconds)) / 1e9
    return [
        {
            "work": name,
            "GFLOP/s": f"{throughput:.0f}",
            "of the peak": f"{throughput / throughputs[0]:.0%}",
        }
        for name, throughput in zip(workloads, throughputs, strict=True)
    ]


def measure_restoration(input_directory: Path, reference_directory: Path) -> Table:
    """Tabulate each enhancer's mean PSNR and SSIM.

    The held-out pairs, which ``clear`` was not tuned on, have odd indices when sorted by name.

    Args:
        input_directory: Underwater images.
        reference_directory: Their ground truth images, under the same names.
    """
    references = ReferenceImages(reference_directory)
    files = find_named_inputs([input_directory], IMAGE_SUFFIXES)
    pairs = [(read_image(path), references.read_reference(name)) for name, path in files.items()]
    table = []
    for method in track_progress(get_method_names(), "Evaluating"):
        results = ((enhance(rgb, method), target) for rgb, target in pairs if target is not None)
        metrics = np.array([(psnr(*pair), ssim(*pair)) for pair in results])
        row = {"method": f"`{method}`"}
        for subset_name, subset_metrics in {"all": metrics, "held out": metrics[1::2]}.items():
            row |= {
                f"PSNR, {subset_name}": f"{subset_metrics[:, 0].mean():.1f}",
                f"SSIM, {subset_name}": f"{subset_metrics[:, 1].mean():.3f}",
            }
        table.append(row)
    return sorted(table, key=lambda row: -float(row["PSNR, held out"]))


def _set_thread_count(count: int) -> None:
    cv2.setNumThreads(count)
    torch.set_num_threads(count)
