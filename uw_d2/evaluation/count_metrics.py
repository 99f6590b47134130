"""Precision, recall and count error at a model's thresholds."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from uw_d2.checkpoint.metadata import Thresholds
from uw_d2.evaluation.intervals import compute_proportion_interval, compute_ratio_interval
from uw_d2.evaluation.matching import ImageMatches
from uw_d2.evaluation.threshold_calibration import get_held_out_thresholds
from uw_d2.evaluation.visualization import MAX_FIGURES

type LabelPair = tuple[str | None, str | None]
"""The ground-truth label and the predicted one."""


def compute_count_metrics(images: Sequence[ImageMatches], thresholds: Thresholds) -> dict[str, Any]:
    """Return the ``counts`` of a result dictionary for ``images`` at ``thresholds``.

    Rates are percentages, as AP is, and each ``*_interval`` has the limits of a 95% interval.
    The confusion matrix's last row and column mean "nothing".
    """
    confusions = _count_label_pairs(images, thresholds)
    total = sum(confusions, Counter[LabelPair]())
    labels = [*thresholds.by_class, None]
    calibration_hashes = {image for fold in thresholds.folds for image in fold.images}
    return {
        "cross_validated_images": sum(image.image_hash in calibration_hashes for image in images),
        "classes": {
            name: {"threshold": threshold} | _compute_class_metrics(name, confusions)
            for name, threshold in thresholds.by_class.items()
        },
        "confusion": [[total[true, predicted] for predicted in labels] for true in labels],
        "worst_images": [
            {"image": str(image.sample.source), **errors}
            for image, errors in _rank_by_errors(images, confusions)
        ],
    }


def find_worst_images(images: Sequence[ImageMatches], thresholds: Thresholds) -> list[ImageMatches]:
    """Return those of ``images`` with the most errors at ``thresholds``, worst first."""
    return [image for image, _ in _rank_by_errors(images, _count_label_pairs(images, thresholds))]


def _rank_by_errors(
    images: Sequence[ImageMatches], confusions: list[Counter[LabelPair]]
) -> list[tuple[ImageMatches, dict[str, int]]]:
    entries = zip(images, map(_count_errors, confusions), strict=True)
    ranked = sorted(entries, key=lambda entry: -sum(entry[1].values()))
    return [(image, errors) for image, errors in ranked[:MAX_FIGURES] if any(errors.values())]


def _count_label_pairs(
    images: Sequence[ImageMatches], thresholds: Thresholds
) -> list[Counter[LabelPair]]:
    return [
        Counter(
            (instance.label if instance else None, detection.label if detection else None)
            for instance, detection in pairs
        )
        for pairs in map(
            ImageMatches.get_pairs, images, get_held_out_thresholds(thresholds, images)
        )
    ]


def _compute_class_metrics(name: str, confusions: list[Counter[LabelPair]]) -> dict[str, Any]:
    true, predicted = (
        [sum(n for pair, n in image.items() if pair[axis] == name) for image in confusions]
        for axis in (0, 1)
    )
    matched = [image[name, name] for image in confusions]
    errors = [abs(a - b) for a, b in zip(true, predicted, strict=True)]
    return {
        "true": sum(true),
        "found": sum(predicted),
        "precision": _compute_percentage(sum(matched), sum(predicted)),
        "recall": _compute_percentage(sum(matched), sum(true)),
        "count_error": _compute_percentage(sum(predicted) - sum(true), sum(true)),
        "error_per_image": sum(errors) / len(errors),
        "precision_interval": [100 * x for x in compute_proportion_interval(matched, predicted)],
        "recall_interval": [100 * x for x in compute_proportion_interval(matched, true)],
        "count_error_interval": [100 * (x - 1) for x in compute_ratio_interval(predicted, true)],
    }


def _count_errors(confusion: Counter[LabelPair]) -> dict[str, int]:
    errors = dict.fromkeys(("missed", "false", "confused"), 0)
    for (true, predicted), count in confusion.items():
        if true != predicted:
            kind = "missed" if predicted is None else "false" if true is None else "confused"
            errors[kind] += count
    return errors


def _compute_percentage(numerator: int, denominator: int) -> float:
    return 100 * numerator / denominator if denominator else math.nan
