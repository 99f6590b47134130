"""Matching an image's detections with its ground-truth instances."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from uw_d2.annotations.formats.coco import CocoEntry
from uw_d2.structures.dataset import IGNORE_LABEL, Instance, Sample
from uw_d2.structures.masks import Mask, Rle, convert_to_rle
from uw_d2.structures.prediction import Detection, Prediction
from uw_d2.utils.file_io import hash_file

_MIN_IOU = 0.5


@dataclass(frozen=True, slots=True)
class MatchedDetection:
    """A detection, with the ground-truth instances that it overlaps and the one it matched."""

    label: str
    score: float
    box: tuple[float, float, float, float]
    segmentation: Rle
    ious: dict[int, float]
    """By the index of each ground-truth instance, of any class, that it could match."""
    matched_index: int | None


@dataclass(frozen=True)
class ImageMatches:
    """An image's ground truth and all its detections, except those in regions to ignore."""

    sample: Sample
    image_hash: str
    ground_truth: list[Instance]
    detections: list[MatchedDetection]

    @classmethod
    def from_results(
        cls, sample: Sample, results: Sequence[CocoEntry], classes: Sequence[str]
    ) -> Self:
        """Match as COCO does at IoU 0.5: by class, in order of descending score.

        Args:
            results: COCO results for ``sample``, whose ``category_id`` indexes ``classes``.
        """
        instances = sorted(sample.instances, key=lambda instance: instance.is_crowd)
        ground_truth = [instance for instance in instances if not instance.is_crowd]
        results = sorted(results, key=lambda result: -result["score"])
        detections, matched = [], set[int | None]()
        for result, row in zip(results, _compute_ious(results, instances, sample), strict=True):
            label, (x, y, width, height) = classes[result["category_id"]], result["bbox"]
            overlapping = np.flatnonzero(row >= _MIN_IOU).tolist()
            ious = {n: float(row[n]) for n in overlapping if n < len(ground_truth)}
            candidates = {n for n in ious if ground_truth[n].label == label} - matched
            index = _find_best_match(ious, candidates)
            matched.add(index)
            is_ignored = any(
                instances[n].is_crowd and instances[n].label in (label, IGNORE_LABEL)
                for n in overlapping
            )
            if index is not None or not is_ignored:
                box, rle = (x, y, x + width, y + height), result["segmentation"]
                detections.append(MatchedDetection(label, result["score"], box, rle, ious, index))
        return cls(sample, hash_file(sample.image), ground_truth, detections)

    def get_pairs(
        self, thresholds: Mapping[str, float]
    ) -> list[tuple[Instance | None, MatchedDetection | None]]:
        """Pair the ground truth with the detections that reach their class's ``thresholds``.

        A false negative lacks the detection, and a false positive the instance. A detection that
        matches nothing of its class may be paired with an instance of another.
        """
        detections = self._filter_detections(thresholds)
        unmatched = set(range(len(self.ground_truth))) - {x.matched_index for x in detections}
        pairs: list[tuple[Instance | None, MatchedDetection | None]] = []
        for detection in detections:
            index = detection.matched_index
            if index is None:
                index = _find_best_match(detection.ious, unmatched)
            unmatched -= {index}
            pairs.append((None if index is None else self.ground_truth[index], detection))
        return pairs + [(self.ground_truth[index], None) for index in unmatched]

    def build_prediction(self, thresholds: Mapping[str, float]) -> Prediction:
        """Return the detections that reach their class's ``thresholds``."""
        size = self.sample.size
        detections = (
            Detection(x.label, x.score, x.box, Mask.from_segmentation(x.segmentation, size))
            for x in self._filter_detections(thresholds)
        )
        return Prediction(tuple(detections), size, tuple(thresholds))

    def _filter_detections(self, thresholds: Mapping[str, float]) -> list[MatchedDetection]:
        return [x for x in self.detections if x.score >= thresholds[x.label]]


def _find_best_match(ious: Mapping[int, float], candidates: set[int]) -> int | None:
    return max((index for index in ious if index in candidates), key=ious.__getitem__, default=None)


def _compute_ious(
    results: Sequence[CocoEntry], instances: Sequence[Instance], sample: Sample
) -> NDArray[np.float64]:
    """IoU of masks, or of boxes for an instance without one. For a crowd, the fraction inside."""
    if not (results and instances):
        return np.zeros((len(results), len(instances)))
    is_crowd = [instance.is_crowd for instance in instances]
    boxes = np.array([instance.box for instance in instances], float)
    boxes[:, 2:] -= boxes[:, :2]
    ious = coco_mask.iou(np.array([result["bbox"] for result in results], float), boxes, is_crowd)
    masks = {
        index: convert_to_rle(instance.segmentation, sample.size)
        for index, instance in enumerate(instances)
        if instance.segmentation
    }
    if masks:
        predicted = [result["segmentation"] for result in results]
        ious[:, [*masks]] = coco_mask.iou(
            predicted, [*masks.values()], [is_crowd[n] for n in masks]
        )
    return ious
