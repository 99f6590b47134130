"""The base class of our evaluators, and what is done with their results."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from detectron2.config import CfgNode
from detectron2.evaluation import DatasetEvaluator
from detectron2.utils import comm

from uw_d2.annotations.formats.coco import ImageId
from uw_d2.errors import UserError, format_list
from uw_d2.media.image_io import write_image
from uw_d2.structures.dataset import Sample
from uw_d2.structures.types import ImageArray

type Figure = tuple[Sample, ImageArray]


class Evaluator(DatasetEvaluator):
    """A ``DatasetEvaluator`` that also has details and figures, once ``evaluate`` has run."""

    def add_prediction(self, image_id: ImageId, prediction: Any) -> None:
        """Take a predictor's ``prediction`` for ``image_id``, in place of ``process``."""
        raise NotImplementedError

    def get_details(self) -> dict[str, Any]:
        """Return the results that are not scalars, which Detectron2's logging cannot take."""
        raise NotImplementedError

    def draw_overlays(self) -> Iterator[Figure]:
        """Draw the predictions on evenly spaced images."""
        raise NotImplementedError

    def draw_worst_images(self) -> Iterator[Figure]:
        """Draw the images with the most errors, whose cause is often a wrong label."""
        raise NotImplementedError


def add_details(results: dict[str, Any], evaluators: Sequence[DatasetEvaluator]) -> None:
    """Add the details of ``evaluators`` to ``results``, which are nested if there are several."""
    if not comm.is_main_process():
        return
    by_dataset = list(results.values()) if len(evaluators) > 1 else [results]
    for dataset_results, evaluator in zip(by_dataset, evaluators, strict=False):
        if isinstance(evaluator, Evaluator):
            dataset_results.update(evaluator.get_details())


def write_figures(figures: Iterable[Figure], directory: Path) -> None:
    """Write ``figures`` into ``directory`` as numbered JPEG files."""
    for number, (sample, figure) in enumerate(figures, 1):
        write_image(directory / f"{number}-{sample.source.stem}.jpg", figure)


def verify_expected_results(cfg: CfgNode, results: Mapping[str, Any]) -> None:
    """Raise ``UserError`` unless ``results`` meet ``TEST.EXPECTED_RESULTS``."""
    errors = []
    for task, metric, expected, tolerance in cfg.TEST.EXPECTED_RESULTS:
        actual = results.get(task, {}).get(metric)
        if actual is None:
            errors.append(f"{task} {metric} is not among the results")
        elif not abs(actual - expected) <= tolerance:
            errors.append(f"{task} {metric} is {actual:.2f}, expected {expected} +/- {tolerance}")
    if errors and comm.is_main_process():
        raise UserError(f"The results do not meet TEST.EXPECTED_RESULTS:{format_list(errors)}")
