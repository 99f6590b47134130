"""The ids under which COCO files near the input images list those images and their classes."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from uw_d2.annotations.documents import read_json
from uw_d2.annotations.formats.coco import is_coco, is_prediction_file
from uw_d2.annotations.reader import inspect_dataset
from uw_d2.errors import format_list
from uw_d2.media.image_io import IMAGE_SUFFIXES
from uw_d2.structures.dataset import normalize_class_name
from uw_d2.utils.logger import log_info

type CocoId = int | str

_MAX_PARENT_LEVELS = 2
"""As from ``images/val/`` to the directory that has ``annotations/``."""
_MAX_FILE_BYTES = 2**30
_MAX_FILES_PER_DIRECTORY = 100


@dataclass(frozen=True)
class GroundTruthIds:
    """The ids in the COCO file at ``path``."""

    path: Path
    image_ids: dict[Path, CocoId]
    """By the path of each input image that the file lists."""
    category_ids: Mapping[str, CocoId]
    """By normalized class name."""
    unused_category_id: int
    """Above every id in the file."""

    def map_classes(self, classes: Sequence[str]) -> list[CocoId]:
        """Return the category id of each of ``classes``. One that the file lacks gets a new id."""
        return [
            self.category_ids.get(normalize_class_name(name), new_id)
            for new_id, name in enumerate(classes, self.unused_category_id)
        ]


def find_ground_truth(image_paths: Sequence[Path]) -> list[GroundTruthIds]:
    """Return the COCO files that list any of ``image_paths``, nearest first.

    They are searched for in the images' directories, in their parents, and in any subdirectory of
    those with ``annotation`` in its name. An invalid file is only logged, since it is no input.
    """
    if not (candidates := _find_json_files(image_paths)):
        return []
    paths_by_real_path = {os.path.realpath(path): path for path in image_paths}
    names, matches = {path.name.lower() for path in image_paths}, []
    for path in candidates:
        try:
            if match := _read_ids(path, names, paths_by_real_path):
                matches.append(match)
        except (OSError, ValueError, KeyError, TypeError) as error:
            log_info(f"Skipped {path} in the search for COCO ids: {error}")
    return matches


def _find_json_files(image_paths: Sequence[Path]) -> list[Path]:
    parents = list(dict.fromkeys(path.parent for path in image_paths))
    directories = dict.fromkeys(parents)
    for _ in range(_MAX_PARENT_LEVELS):
        directories |= dict.fromkeys(path.parent for path in directories)
    paths: list[Path] = []
    for directory in directories:
        for pattern in ("[!.]*", "*annotation*/[!.]*"):
            entries = sorted(directory.glob(pattern, case_sensitive=False))
            stems = {path.stem for path in entries if path.suffix.lower() in IMAGE_SUFFIXES}
            # A file with the stem of an image, or one of very many, has the labels of one image.
            matches = [x for x in entries if x.suffix.lower() == ".json" and x.stem not in stems]
            paths += matches if len(matches) <= _MAX_FILES_PER_DIRECTORY else []
    return [path for path in dict.fromkeys(paths) if path.is_file()]


def _read_ids(
    path: Path, names: set[str], paths_by_real_path: Mapping[str, Path]
) -> GroundTruthIds | None:
    document: Any = read_json(path) if path.stat().st_size <= _MAX_FILE_BYTES else None
    if not is_coco(document) or is_prediction_file(document):
        return None
    declared_names = (PureWindowsPath(entry["file_name"]).name for entry in document["images"])
    if names.isdisjoint(name.lower() for name in declared_names):
        return None
    # The dataset reader tells `train/1.jpg` from `val/1.jpg` where the file lists only `1.jpg`.
    dataset, diagnostics = inspect_dataset(path)
    if diagnostics.errors:
        log_info(f"Some ids of {path} cannot be used:{format_list(diagnostics.errors, 3)}")
    ids_by_path = {
        image_path: sample.coco_ids
        for sample in dataset.samples
        if sample.coco_ids
        and (image_path := paths_by_real_path.get(os.path.realpath(sample.image)))
    }
    if not ids_by_path:
        return None
    ids = (str(category["id"]) for category in document["categories"])
    return GroundTruthIds(
        path,
        {image_path: coco_ids.image_id for image_path, coco_ids in ids_by_path.items()},
        next(iter(ids_by_path.values())).category_ids,
        max(map(int, filter(str.isdecimal, ids)), default=0) + 1,
    )
