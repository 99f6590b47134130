"""Predictions on upscaled images and on mosaics, against those on the original images."""

import math
import time
from collections.abc import Iterator
from itertools import batched, cycle, islice
from pathlib import Path

import numpy as np

from aod_training.training import find_images
from benchmarks.timing import Table
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.loading import AnyPredictor, load_model
from uw_d2.inference.semantic_predictor import SemanticPredictor
from uw_d2.media.image_io import read_image
from uw_d2.media.resize import resize_image
from uw_d2.structures.types import ImageArray


def measure_tiling(model: Path, directory: Path) -> Table:
    """Compare detection counts, or the class maps of a semantic model, across image sizes.

    Args:
        model: The model to run. Upscaled images are resized as in training, and mosaics are tiled
            at the scale of the original images.
        directory: The original images.
    """
    predictor = load_model(model, scale=0)
    if not isinstance(predictor, InstancePredictor):
        return _measure_pixel_agreement(predictor, directory)
    images = [resize_image(read_image(path), (360, 640)) for path in find_images(directory)[:100]]
    counts = [len(predictor(image)) for image in images]
    table = []
    for description, grid_size, factor in [
        *((f"upscaled {n}x", 1, n) for n in (2, 3, 6)),
        *((f"mosaics of {n}x{n}", n, 1) for n in (2, 3, 5, 15)),
        ("mosaics of 5x5, upscaled 3x", 5, 3),
    ]:
        actual_count = expected_count = mosaic_count = 0
        seconds, scale = 0.0, _get_scale(predictor, images[0], grid_size, factor)
        for indices, mosaic in _build_mosaics(images, grid_size):
            rgb = resize_image(mosaic, (factor * mosaic.shape[0], factor * mosaic.shape[1]))
            start = time.perf_counter()
            actual_count += len(predictor.with_scale(scale)(rgb))
            seconds += time.perf_counter() - start
            expected_count += sum(counts[index] for index in indices)
            mosaic_count += 1
        table.append(
            {
                "images": description,
                "megapixels": f"{rgb.size / 3e6:.1f}",
                "detections": f"{actual_count:,}",
                "difference": f"{actual_count / expected_count - 1:+.0%}",
                "s per image": f"{seconds / mosaic_count:.3f}",
            }
        )
    return table


def _measure_pixel_agreement(predictor: SemanticPredictor, directory: Path) -> Table:
    images = [resize_image(read_image(path), (480, 640)) for path in find_images(directory)[:90]]
    class_maps, table = [predictor(image).indices for image in images], []
    for grid_size, factor in [(1, 3), (1, 6), (2, 1), (3, 1), (5, 1), (9, 1)]:
        agreement, start = [], time.perf_counter()
        scale = _get_scale(predictor, images[0], grid_size, factor)
        for (_, mosaic), (_, expected) in zip(
            _build_mosaics(images, grid_size), _build_mosaics(class_maps, grid_size), strict=True
        ):
            prediction = predictor.with_scale(scale)(
                resize_image(mosaic, (factor * mosaic.shape[0], factor * mosaic.shape[1]))
            )
            agreement.append(np.mean(prediction.indices[::factor, ::factor] == expected))
        table.append(
            {
                "images": f"upscaled {factor}x"
                if grid_size == 1
                else f"mosaics of {grid_size}x{grid_size}",
                "pixel agreement": f"{np.mean(agreement):.0%}",
                "s per image": f"{(time.perf_counter() - start) / len(agreement):.2f}",
            }
        )
    return table


def _get_scale(predictor: AnyPredictor, original: ImageArray, grid_size: int, factor: int) -> float:
    """Return the scale for a mosaic of ``grid_size`` squared images, upscaled by ``factor``."""
    height, width = original.shape[:2]
    return predictor.get_input_size((height, width))[0] / height / factor if grid_size > 1 else 0


def _build_mosaics(
    images: list[ImageArray], grid_size: int
) -> Iterator[tuple[tuple[int, ...], ImageArray]]:
    """Yield image indices and their square mosaic. The last mosaic wraps around ``images``."""
    total = grid_size**2 * math.ceil(len(images) / grid_size**2)
    for indices in batched(islice(cycle(range(len(images))), total), grid_size**2, strict=True):
        rows = batched((images[index] for index in indices), grid_size, strict=True)
        yield indices, np.vstack(list(map(np.hstack, rows)))
