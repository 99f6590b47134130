"""``predictions.json``, and lists of results for pycocotools' ``loadRes``."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from uw_d2.annotations.formats.coco import PREDICTION_DESCRIPTION
from uw_d2.errors import format_count
from uw_d2.utils.json_stream import write_json_stream
from uw_d2.utils.logger import log_info
from uw_d2.utils.paths import make_names_distinct
from uw_d2.workflows.predict.ground_truth import CocoId, GroundTruthIds, find_ground_truth
from uw_d2.workflows.predict.job import PredictionJob
from uw_d2.workflows.predict.journal import Journal
from uw_d2.workflows.predict.records import ImageResult, InputFile

_RESULTS_FILE = "coco_instances_results.json"
_RESULT_KEYS = "image_id", "category_id", "bbox", "score", "segmentation"


class CocoOutputs:
    """The COCO files of the results of ``job`` in ``journal``.

    If a ground-truth file lists every image, ``predictions.json`` adopts its ids, so that one list
    of results is valid for both. Any other ground-truth file gets a list of its own.
    """

    def __init__(self, job: PredictionJob, journal: Journal) -> None:
        self._classes, self._journal = job.predictor.classes, journal
        self._files = [file for file in job.files if file.name in journal.fingerprints]
        matches = find_ground_truth([file.path for file in self._files if file.kind != "video"])
        complete = (match for match in matches if len(match.image_ids) == len(self._files))
        self._primary = next(complete, None)
        self._others = [match for match in matches if match is not self._primary]

    def get_writers(self) -> dict[Path, Callable[[Path], None]]:
        """Return a function that writes each file, by the file's relative name."""
        names = make_names_distinct([Path("coco_results", x.path.name) for x in self._others])
        matches = {Path(_RESULTS_FILE): self._primary} | dict(zip(names, self._others, strict=True))
        return {Path("predictions.json"): self._write_dataset} | {
            name: partial(self._write_results, match) for name, match in matches.items()
        }

    def _write_dataset(self, path: Path) -> None:
        images = (
            {
                "id": image_id,
                "file_name": (
                    file.get_output_name(result.frame_number).as_posix()
                    if file.kind == "video"
                    else file.name
                ),
                "height": result.size[0],
                "width": result.size[1],
                "scale": round(result.scale, 3),
                "scale_reason": file.scale.reason,
            }
            for image_id, file, result in self._iterate_images(self._primary)
        )
        categories = zip(self._get_category_ids(self._primary), self._classes, strict=True)
        annotations = enumerate(self._iterate_annotations(self._primary), 1)
        document = {
            "info": {"description": PREDICTION_DESCRIPTION},
            "images": images,
            "categories": [{"id": category_id, "name": name} for category_id, name in categories],
            "annotations": ({"id": index, **annotation} for index, annotation in annotations),
        }
        write_json_stream(path, document)

    def _write_results(self, match: GroundTruthIds | None, path: Path) -> None:
        annotations = self._iterate_annotations(match)
        write_json_stream(path, ({key: x[key] for key in _RESULT_KEYS} for x in annotations))
        if match:
            images = format_count(len(match.image_ids), "image")
            log_info(f"{path} has the ids of {match.path}, for {images}.")

    def _get_category_ids(self, match: GroundTruthIds | None) -> Sequence[CocoId]:
        return match.map_classes(self._classes) if match else range(1, len(self._classes) + 1)

    def _iterate_images(
        self, match: GroundTruthIds | None
    ) -> Iterator[tuple[CocoId, InputFile, ImageResult]]:
        """Yield the images that ``match`` lists with its ids, or else all with ids from 1."""
        new_ids = count(1)
        for file in self._files:
            if not match or file.path in match.image_ids:
                for result in self._journal.iterate_results(file.name):
                    yield match.image_ids[file.path] if match else next(new_ids), file, result

    def _iterate_annotations(self, match: GroundTruthIds | None) -> Iterator[dict[str, Any]]:
        category_ids = self._get_category_ids(match)
        for image_id, _, result in self._iterate_images(match):
            for annotation in result.annotations:
                category_id = category_ids[annotation["category_id"] - 1]
                yield annotation | {"image_id": image_id, "category_id": category_id}
