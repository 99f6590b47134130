"""Calibrating each class's score threshold so that counts are unbiased."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from uw_d2.checkpoint.metadata import DEFAULT_THRESHOLD, Fold, Thresholds
from uw_d2.evaluation.matching import ImageMatches

_MIN_THRESHOLD, _MAX_THRESHOLD = 0.05, 0.99
_FOLD_COUNT = 5
_MIN_INSTANCES_PER_CLASS = 10


def calibrate_thresholds(images: Sequence[ImageMatches], classes: Sequence[str]) -> Thresholds:
    """Calibrate ``classes`` on all ``images``, and again without each of up to five folds."""
    bounds = {len(images) * index // _FOLD_COUNT for index in range(_FOLD_COUNT + 1)}
    folds = []
    for start, stop in pairwise(sorted(bounds)):
        hashes = {image.image_hash for image in images[start:stop]}
        others = [image for image in images if image.image_hash not in hashes]
        folds.append(Fold(sorted(hashes), _calibrate_classes(others, classes)))
    return Thresholds(_calibrate_classes(images, classes), folds)


def get_held_out_thresholds(
    thresholds: Thresholds, images: Sequence[ImageMatches]
) -> list[Mapping[str, float]]:
    """Return, for each of ``images``, the class thresholds calibrated without its fold."""
    held_out = {image: fold.by_class for fold in thresholds.folds for image in fold.images}
    return [held_out.get(image.image_hash, thresholds.by_class) for image in images]


def _calibrate_classes(images: Sequence[ImageMatches], classes: Sequence[str]) -> dict[str, float]:
    """A rare class takes the threshold of all classes together."""
    detections = [detection for image in images for detection in image.detections]
    labels = [instance.label for image in images for instance in image.ground_truth]
    shared = _find_break_even_score([detection.score for detection in detections], len(labels))
    return {
        name: _find_break_even_score([x.score for x in detections if x.label == name], count)
        if (count := labels.count(name)) >= _MIN_INSTANCES_PER_CLASS
        else shared
        for name in classes
    }


def _find_break_even_score(scores: list[float], instance_count: int) -> float:
    """Keep ``instance_count`` detections, so that false positives and negatives cancel."""
    if not instance_count:
        return DEFAULT_THRESHOLD
    descending = np.pad(np.sort(scores)[::-1], (0, instance_count + 1))
    midpoint = descending[instance_count - 1 : instance_count + 1].mean()
    return round(float(np.clip(midpoint, _MIN_THRESHOLD, _MAX_THRESHOLD)), 4)
