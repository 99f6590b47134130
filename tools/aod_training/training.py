"""Train AOD-Net on synthetic haze, and evaluate the trained weights."""

from collections.abc import Callable, Sequence
from pathlib import Path

import cv2
import numpy as np
import torch

from aod_training.haze import add_haze, build_clear_image
from aod_training.model import AODNet, crop_center
from uw_d2.errors import UserError
from uw_d2.media.image_io import IMAGE_SUFFIXES, read_image
from uw_d2.structures.types import ImageArray
from uw_d2.utils.file_io import atomic_write
from uw_d2.utils.paths import find_files
from uw_d2.utils.progress import map_with_progress, track_progress

type Dehazer = Callable[[ImageArray], ImageArray]

_IMAGE_SIZE, _PATCH_SIZE = 192, 30
_HAZY_PATCH_COUNT, _UNDERWATER_PATCH_COUNT = 32, 12
_HAZE_SAMPLES_PER_IMAGE = 6
_IDENTITY_LOSS_WEIGHT, _VARIANCE_WEIGHT = 4, 20


def train_aod(image_directories: Sequence[Path], output: Path, steps: int, seed: int = 0) -> None:
    """Train AOD-Net on underwater images, and write its weights.

    The network is trained to restore the sharpest third of the images after synthetic haze. Haze
    is bright, so that loss alone would make it darken every input; an identity loss on images
    without synthetic haze prevents this.

    Args:
        image_directories: Directories of underwater images.
        output: The ``.npz`` file to write.
        steps: The number of optimizer steps.
        seed: Seeds NumPy's generator and PyTorch.
    """
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    paths = [path for directory in image_directories for path in find_images(directory)]
    images = sorted(
        map_with_progress(_read_thumbnail, paths, "Reading"), key=_compute_sharpness, reverse=True
    )
    targets = (
        image if sample_index == 0 else build_clear_image(image, rng)
        for image in images[: len(images) // 3 + 1]
        for sample_index in range(_HAZE_SAMPLES_PER_IMAGE)
    )
    pairs = [np.dstack([add_haze(target, rng), target]) for target in targets]

    network = AODNet()
    optimizer = torch.optim.Adam(network.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, steps, pct_start=0.1)
    for _ in track_progress(range(steps), "Training AOD-Net"):
        hazy, clear = _sample_patches(pairs, _HAZY_PATCH_COUNT, rng).chunk(2, 1)
        underwater = _sample_patches(images, _UNDERWATER_PATCH_COUNT, rng)
        dehazed, underwater_output = network(torch.cat([hazy, underwater])).split(
            [len(hazy), len(underwater)]
        )
        dehazing_errors = _compute_patch_errors(dehazed - crop_center(clear, dehazed))
        identity_residual = underwater_output - crop_center(underwater, underwater_output)
        identity_loss = _compute_patch_errors(identity_residual).mean()
        # Logarithmic, as PSNR is: otherwise dense haze would dominate the loss over thin haze.
        loss = (dehazing_errors + 0.003).log().mean() + _IDENTITY_LOSS_WEIGHT * identity_loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.1)
        optimizer.step()
        scheduler.step()
    with atomic_write(output) as file:
        np.savez(file, **{name: value.numpy() for name, value in network.state_dict().items()})


def measure_dehazing_gain(
    dehaze: Dehazer, image_paths: Sequence[Path], samples_per_image: int = 3
) -> float:
    """Return the mean PSNR gain of a dehazing function on synthetic haze, in decibels.

    Args:
        dehaze: Maps a uint8 RGB image to its dehazed version.
        image_paths: The images to add haze to.
        samples_per_image: The number of random hazy versions of each image.
    """
    rng = np.random.default_rng(0)
    pairs = (
        (image, add_haze(image, rng))
        for image in map(read_image, image_paths)
        for _ in range(samples_per_image)
    )
    gains = [cv2.PSNR(dehaze(hazy), clear) - cv2.PSNR(hazy, clear) for clear, hazy in pairs]
    return float(np.mean(gains))


def measure_brightness_ratios(dehaze: Dehazer, image_paths: Sequence[Path]) -> list[float]:
    """Return the ratio of mean gray levels after and before ``dehaze``, for ``image_paths``."""
    return [
        _compute_mean_gray(dehaze(image)) / _compute_mean_gray(image)
        for image in map(read_image, image_paths)
    ]


def find_images(directory: Path) -> list[Path]:
    """Return the image files under ``directory``; raise ``UserError`` if there are none."""
    image_paths = find_files(directory, IMAGE_SUFFIXES)
    if not image_paths:
        raise UserError(f"{directory} contains no images.")
    return image_paths


def _compute_patch_errors(residual: torch.Tensor) -> torch.Tensor:
    """Return the ``(N,)`` squared errors of the ``(N, 3, H, W)`` ``residual``.

    The variance, which includes halos and false contours, is upweighted since CLAHE amplifies it.
    """
    variance, mean = torch.var_mean(residual, (2, 3))
    return (mean.square() + _VARIANCE_WEIGHT * variance).mean(1)


def _compute_mean_gray(image: ImageArray) -> float:
    return float(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY).mean())


def _read_thumbnail(path: Path) -> ImageArray:
    size = _IMAGE_SIZE, _IMAGE_SIZE
    return np.asarray(cv2.resize(read_image(path), size, interpolation=cv2.INTER_AREA))


def _compute_sharpness(image: ImageArray) -> float:
    return float(cv2.Laplacian(image, cv2.CV_32F).std())


def _sample_patches(
    images: Sequence[ImageArray], count: int, rng: np.random.Generator
) -> torch.Tensor:
    origins = rng.integers(_IMAGE_SIZE - _PATCH_SIZE + 1, size=(count, 2))
    patches = [
        images[int(rng.integers(len(images)))][y : y + _PATCH_SIZE, x : x + _PATCH_SIZE]
        for y, x in origins
    ]
    return torch.from_numpy(np.stack(patches)).permute(0, 3, 1, 2) / 255
