"""Recognition of training images, grouping of augmented copies, and coverage of intervals."""

import itertools
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageEnhance

from uw_d2.annotations.reader import read_dataset
from uw_d2.annotations.splits import group_copies
from uw_d2.data.fingerprints import compute_fingerprints, match_fingerprints
from uw_d2.evaluation.intervals import compute_proportion_interval, compute_ratio_interval
from uw_d2.structures.dataset import Sample

type Edit = tuple[Callable[[Image.Image], Image.Image], int]
"""A transformation, and the JPEG quality at which its result is saved."""

RE_ENCODINGS: dict[str, Edit] = {
    "JPEG 75": (Image.Image.copy, 75),
    "JPEG 30": (Image.Image.copy, 30),
    "JPEG 15": (Image.Image.copy, 15),
    "half size": (lambda image: image.resize((image.width // 2, image.height // 2)), 75),
    "quarter size": (lambda image: image.resize((image.width // 4, image.height // 4)), 75),
    "stretched": (lambda image: image.resize((416, 416), Image.Resampling.BILINEAR), 75),
    "upscaled": (lambda image: image.resize((image.width * 3 // 2, image.height * 3 // 2)), 75),
}


def _crop_image(image: Image.Image, fraction: float) -> Image.Image:
    margins = np.multiply(image.size, fraction)
    return image.crop((*(0.8 * margins), *(image.size - 0.2 * margins)))


def _augment_image(image: Image.Image) -> Image.Image:
    flipped = _crop_image(image, 0.15).transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return ImageEnhance.Brightness(flipped.rotate(-11, Image.Resampling.BILINEAR)).enhance(0.8)


AUGMENTATIONS: dict[str, Edit] = {
    "flip": (lambda image: image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), 75),
    "90 degrees": (lambda image: image.transpose(Image.Transpose.ROTATE_90), 75),
    "15 degrees": (lambda image: image.rotate(15, Image.Resampling.BILINEAR), 75),
    "45 degrees": (lambda image: image.rotate(45, Image.Resampling.BILINEAR, expand=True), 75),
    "crop 20%": (lambda image: _crop_image(image, 0.2), 75),
    "crop 40%": (lambda image: _crop_image(image, 0.4), 75),
    "crop, flip, rotation, brightness": (_augment_image, 75),
}


def write_copies(
    samples: Sequence[Sample], edits: Mapping[str, Edit], directory: Path
) -> list[tuple[str, Sample]]:
    """Write a copy of each of ``samples`` into ``directory``, cycling through ``edits``."""
    copies = []
    for index, (sample, name) in enumerate(zip(samples, itertools.cycle(edits))):
        (transform, quality), path = edits[name], directory / f"{index}.jpg"
        with Image.open(sample.image) as image:
            copy = transform(image.convert("RGB"))
        copy.save(path, quality=quality)
        copies.append((name, Sample(path, (copy.height, copy.width), (), path)))
    return copies


def measure_copy_detection(data: Path) -> list[dict[str, str]]:
    """Count the errors of fingerprints, and the augmented copies that derived splits would miss."""
    samples = read_dataset(data, derive_validation=False).samples
    # Neighboring frames have indices of different parity.
    false_count = sum(
        sum(match_fingerprints(samples[1 - start :: 2], compute_fingerprints(samples[start::2])))
        for start in (0, 1)
    )
    results = {"distinct images that match": f"{false_count} of {len(samples)}"}
    with tempfile.TemporaryDirectory() as directory:
        names, copies = zip(*write_copies(samples, RE_ENCODINGS, Path(directory)), strict=True)
        results |= _count_misses(names, match_fingerprints(copies, compute_fingerprints(samples)))
    with tempfile.TemporaryDirectory() as directory:
        names, copies = zip(*write_copies(samples, AUGMENTATIONS, Path(directory)), strict=True)
        start_time = time.process_time()
        groups = group_copies([*samples, *copies])
        seconds = time.process_time() - start_time
    is_grouped = np.equal(groups[: len(samples)], groups[len(samples) :]).tolist()
    results |= _count_misses(names, is_grouped)
    results["groups"] = str(len(set(groups)))
    results["grouping, CPU ms per image"] = f"{1000 * seconds / len(groups):.0f}"
    return [{"Measure": name, data.name: value} for name, value in results.items()]


def _count_misses(names: Sequence[str], is_found: Sequence[bool]) -> dict[str, str]:
    misses = [name for name, found in zip(names, is_found, strict=True) if not found]
    return {
        f"missed: {name}": f"{misses.count(name)} of {names.count(name)}"
        for name in dict.fromkeys(names)
    }


def simulate_coverage(
    image_count: int, mean_count: float, recall: float, concentration: float, trial_count: int
) -> dict[str, float]:
    """Return, by metric, the fraction of simulated intervals that contain the population's value.

    Args:
        image_count: Images per evaluation.
        mean_count: Instances per image, which follow a geometric distribution.
        recall: The mean of the beta distribution of each image's recall.
        concentration: That distribution's concentration. Low values correlate an image's errors.
        trial_count: The number of evaluations.
    """
    random, shape = np.random.default_rng(0), (trial_count, image_count)
    true = random.geometric(1 / (1 + mean_count), shape) - 1
    recalls = random.beta(recall * concentration, (1 - recall) * concentration, shape)
    matched = random.binomial(true, recalls)
    # An image that causes misses also causes false positives, at half the rate.
    predicted = matched + random.poisson((1 - recalls) * mean_count / 2)
    ratio = recall + (1 - recall) / 2
    metrics = {
        "precision": (map(compute_proportion_interval, matched, predicted), recall / ratio),
        "recall": (map(compute_proportion_interval, matched, true), recall),
        "count_error": (map(compute_ratio_interval, predicted, true), ratio),
    }
    return {
        name: float(np.mean([low <= value <= high for low, high in limits if not np.isnan(low)]))
        for name, (limits, value) in metrics.items()
    }


def measure_interval_coverage() -> list[dict[str, str]]:
    """Return the range of the coverage over 18 populations, for each number of images."""
    populations, rows = list(itertools.product((0.5, 6), (0.3, 0.7, 0.97), (0.5, 3, 100))), []
    for image_count in (2, 10, 50, 200):
        results = [simulate_coverage(image_count, *values, 1000) for values in populations]
        by_metric = {name: [result[name] for result in results] for name in results[0]}
        ranges = {name: f"{min(x):.1%} to {max(x):.1%}" for name, x in by_metric.items()}
        rows.append({"Images": str(image_count)} | ranges)
    return rows
