"""Loading the dataset dicts that a user registered with Detectron2, as validated samples."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import BoxMode
from detectron2.utils.file_io import PathManager

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.formats.coco import ImageId, build_coco_sample
from uw_d2.annotations.formats.mask_codec import read_mask_codes
from uw_d2.annotations.formats.mask_directory import require_mask_size
from uw_d2.errors import UserError, format_list
from uw_d2.structures.dataset import (
    IGNORE_LABEL,
    ClassMask,
    LabelEncoding,
    Sample,
    normalize_class_name,
)
from uw_d2.structures.types import IGNORE_INDEX, Record

_STANDARD_FIELDS = {"file_name", "height", "width", "image_id", "annotations", "sem_seg_file_name"}


def load_dataset_dicts(name: str) -> list[Record]:
    """Return the dataset dicts of the registered dataset ``name``, or raise ``UserError``."""
    try:
        return list(DatasetCatalog.get(name))
    except (OSError, ValueError, KeyError, AssertionError) as error:
        raise UserError(f"The dataset {name!r} failed to load: {error}") from None


def convert_dataset_dicts(
    name: str, records: Sequence[Record], classes: Sequence[str]
) -> dict[ImageId, Sample]:
    """Validate dataset dicts, and return them as samples by image id.

    Args:
        name: The registered dataset, whose metadata is read.
        records: Its dataset dicts.
        classes: The class name of each ``category_id``.
    """
    diagnostics = Diagnostics()
    encoding = _build_metadata_encoding(name, records)
    samples, areas_by_image = {}, _read_declared_areas(name)
    for index, record in enumerate(records):
        with diagnostics.catch_parse_errors(record["file_name"]):
            annotations = record.get("annotations", ())
            declared_areas = areas_by_image.get(record.get("image_id"), [])
            if len(declared_areas) != len(annotations):
                declared_areas = [{}] * len(annotations)
            labeled_annotations = [
                (
                    classes[annotation["category_id"]],
                    area | annotation | {"bbox": _get_xywh_box(annotation)},
                )
                for annotation, area in zip(annotations, declared_areas, strict=True)
            ]
            sample = build_coco_sample(
                Path(record["file_name"]).absolute(), record, labeled_annotations, diagnostics
            )
            extra_fields = {key: record[key] for key in record if key not in _STANDARD_FIELDS}
            sample = replace(sample, extra_fields=extra_fields)
            if encoding:
                mask = ClassMask(Path(record["sem_seg_file_name"]).absolute(), encoding)
                require_mask_size(mask.path, sample.size)
                sample = replace(sample, class_mask=mask)
            samples[record.get("image_id", index)] = sample
    if diagnostics.errors:
        raise UserError(
            f"The dataset {name!r} has invalid records:{format_list(diagnostics.errors)}"
        )
    if len(samples) < len(records):
        raise UserError(
            f"The dataset {name!r} has {len(records)} images but {len(samples)} distinct values of "
            "image_id. Expected a unique image_id for each image."
        )
    return samples


def _read_declared_areas(name: str) -> dict[Any, list[Record]]:
    """Return the annotations' ``area`` by image id, which Detectron2's COCO loader drops."""
    areas = defaultdict(list)
    if json_file := MetadataCatalog.get(name).get("json_file"):
        document = json.loads(Path(PathManager.get_local_path(json_file)).read_bytes())
        for annotation in document.get("annotations", ()):
            areas[annotation["image_id"]].append({"area": annotation.get("area")})
    return areas


def _get_xywh_box(annotation: Record) -> Any:
    return BoxMode.convert(list(annotation["bbox"]), annotation["bbox_mode"], BoxMode.XYWH_ABS)


def _build_metadata_encoding(name: str, records: Sequence[Record]) -> LabelEncoding | None:
    """Return the encoding of the ``sem_seg_file_name`` masks, or ``None`` if there are none."""
    metadata = MetadataCatalog.get(name)
    classes = metadata.get("stuff_classes")
    if not classes or not any("sem_seg_file_name" in record for record in records):
        return None
    ignore_index = metadata.get("ignore_label", IGNORE_INDEX)
    masks = (read_mask_codes(Path(record["sem_seg_file_name"])).values for record in records)
    if all(np.isin(mask, (0, IGNORE_INDEX)).all() for mask in masks):
        raise UserError(
            f"The masks of {name!r} contain only 0 and 255, and 255 is the ignore index, so they "
            "have one class. Number the classes from 0, or load the directory with "
            "register_dataset."
        )
    names = dict(enumerate(map(normalize_class_name, classes))) | {ignore_index: IGNORE_LABEL}
    return LabelEncoding(tuple(names.values()), tuple(names), "index")
