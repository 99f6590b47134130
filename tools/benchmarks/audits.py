"""Coverage and width of the audit's intervals, by simulated audits of labelled frames."""

import csv
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from benchmarks.timing import Table
from uw_d2 import load_model, read_image
from uw_d2.annotations.label_maps import build_class_map
from uw_d2.annotations.reader import read_dataset
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.semantic_predictor import SemanticPredictor
from uw_d2.structures.types import IGNORE_INDEX
from uw_d2.survey.estimation import (
    COVER_UNIT,
    POINTS_PER_FRAME,
    MeanEstimate,
    compute_draw_priorities,
    estimate_mean,
)
from uw_d2.utils.numeric import compute_t_margin

type Values = NDArray[np.float64]

_REPEAT_COUNT = 20
"""A long survey is the validation frames this many times over; a rare class is in one repeat."""


def measure_audits(data_directory: Path, sample_size: int, audit_count: int) -> Table:
    """Simulate ``audit_count`` audits of ``sample_size`` frames for each class and model.

    Args:
        data_directory: Holds ``urpc``, ``suim`` and ``deepfish-clips``.
        sample_size: Frames per audit.
        audit_count: Audits per row.
    """
    generator = np.random.default_rng(0)
    table = []
    for name, truth, models, lengths in _iterate_count_cases(data_directory, generator):
        samples = draw_samples(lengths, sample_size, audit_count, generator)
        for model, predicted in models.items():
            estimates = simulate_count_audits(truth, predicted, samples)
            random_samples = [
                generator.choice(truth, sample_size, replace=False) for _ in range(audit_count)
            ]
            plain_width = _compute_plain_width(random_samples, sample_size / len(truth))
            table.append(_build_row(name, model, truth.mean(), estimates, plain_width))
    return table + _simulate_cover_audits(data_directory, sample_size, audit_count, generator)


def draw_samples(
    lengths: Sequence[int], sample_size: int, audit_count: int, generator: np.random.Generator
) -> list[NDArray[np.intp]]:
    """Return each audit's sorted frame indices, for deployments of ``lengths`` frames."""
    samples = []
    for seeds in generator.integers(2**63, size=(audit_count, len(lengths))).tolist():
        priorities = map(compute_draw_priorities, seeds, map(np.arange, lengths))
        samples.append(np.sort(np.concatenate(list(priorities)).argsort()[:sample_size]))
    return samples


def simulate_count_audits(
    truth: Values, predicted: Values, samples: Sequence[NDArray[np.intp]]
) -> list[MeanEstimate]:
    """Return the estimate of the mean of ``truth`` from each of ``samples``."""
    return [
        estimate_mean(
            truth[indices], predicted[indices], predicted.mean(), len(indices) / len(truth)
        )
        for indices in samples
    ]


def compute_coverage(true_mean: float, estimates: Sequence[MeanEstimate]) -> float:
    """Return the fraction of ``estimates`` whose interval contains ``true_mean``."""
    return float(np.mean([estimate.low <= true_mean <= estimate.high for estimate in estimates]))


def _iterate_count_cases(
    data_directory: Path, generator: np.random.Generator
) -> Iterator[tuple[str, Values, dict[str, Values], list[int]]]:
    """Yield a name, the true counts, the counts of each model, and the deployments' lengths."""

    def drop_half(counts: Values) -> Values:
        return generator.binomial(counts.astype(int), 0.5).astype(float)

    predictor = load_model("urpc")
    assert isinstance(predictor, InstancePredictor)
    samples = read_dataset(data_directory / "urpc").splits["val"]
    predictions = [predictor(read_image(sample.image)).counts() for sample in samples]
    labels = [Counter(instance.label for instance in sample.instances) for sample in samples]
    for name in predictor.classes:
        truth, shipped = (
            np.array([counts[name] for counts in rows], float) for rows in (labels, predictions)
        )
        models = {
            "shipped": shipped,
            "misses half": drop_half(shipped),
            "useless": generator.permutation(shipped),
        }
        yield f"urpc {name}", truth, models, [len(truth)]
        length = len(truth) * _REPEAT_COUNT
        repeated = {model: np.resize(counts, length) for model, counts in models.items()}
        yield f"urpc {name}, long", np.resize(truth, length), repeated, [length]
        order = generator.permutation(length)
        rare = {
            model: np.pad(counts, (0, length - len(truth)))[order]
            for model, counts in models.items()
        }
        yield f"urpc {name}, rare", np.pad(truth, (0, length - len(truth)))[order], rare, [length]

    with (data_directory / "deepfish-clips/clips.csv").open() as file:
        lengths = {row["video"]: int(row["frames"]) for row in csv.DictReader(file)}
    with (data_directory / "deepfish-clips/boxes.csv").open() as file:
        boxes = Counter((row["video"], int(row["frame"])) for row in csv.DictReader(file))
    truth = np.array(
        [boxes[video, frame] for video in lengths for frame in range(lengths[video])], float
    )
    models = {"misses half": drop_half(truth), "useless": generator.permutation(truth)}
    yield "deepfish-clips fish", truth, models, list(lengths.values())


def _simulate_cover_audits(
    data_directory: Path, sample_size: int, audit_count: int, generator: np.random.Generator
) -> Table:
    predictor = load_model("suim", scale=0)
    assert isinstance(predictor, SemanticPredictor)
    class_count, confusions = len(predictor.classes), []
    for sample in read_dataset(data_directory / "suim").splits["val"]:
        true_map = build_class_map(sample, predictor.classes).astype(int)
        pairs = true_map * class_count + predictor(read_image(sample.image)).indices
        pair_counts = np.bincount(pairs[true_map != IGNORE_INDEX], minlength=class_count**2)
        confusions.append(pair_counts / pair_counts.sum())
    frames = np.tile(confusions, (_REPEAT_COUNT, 1))
    samples = np.array(draw_samples([len(frames)], sample_size, audit_count, generator))
    # Axes: audit, frame, true class, predicted class.
    points = generator.multinomial(POINTS_PER_FRAME, frames[samples]) * 100 / POINTS_PER_FRAME
    points = points.reshape(audit_count, sample_size, class_count, class_count)
    means = 100 * frames.mean(0).reshape(class_count, class_count)
    table = []
    for index, name in enumerate(predictor.classes):
        verified, shipped = points[:, :, index].sum(-1), points[..., index].sum(-1)
        useless = generator.permuted(shipped, axis=0)
        for model, predicted in {"shipped": shipped, "useless": useless}.items():
            estimates = [
                estimate_mean(*pair, means[:, index].sum(), 0, COVER_UNIT, 100)
                for pair in zip(verified, predicted, strict=True)
            ]
            plain_width = _compute_plain_width(list(verified), 0)
            table.append(
                _build_row(f"suim {name}", model, means[index].sum(), estimates, plain_width)
            )
    return table


def _compute_plain_width(samples: Sequence[Values], sampled_fraction: float) -> float:
    """Return the mean width of the t-interval without a model."""
    size, deviation = len(samples[0]), np.std(samples, axis=1, ddof=1).mean()
    return 2 * compute_t_margin(deviation * np.sqrt((1 - sampled_fraction) / size), size - 1)


def _build_row(
    name: str, model: str, true_mean: float, estimates: Sequence[MeanEstimate], plain_width: float
) -> dict[str, str]:
    width = np.mean([estimate.high - estimate.low for estimate in estimates])
    return {
        "Frames": name,
        "Model": model,
        "True mean": f"{true_mean:.3g}",
        "Mean estimate": f"{np.mean([estimate.value for estimate in estimates]):.3g}",
        "Coverage": f"{100 * compute_coverage(true_mean, estimates):.1f}%",
        "Width": f"{width:.3g}",
        "Fewer frames": f"{(plain_width / width) ** 2:.1f}x",
    }
