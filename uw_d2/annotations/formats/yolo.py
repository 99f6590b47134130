"""YOLO: one text file per image, with a box or polygon per line in normalized coordinates."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from uw_d2.annotations.dataset_yaml import YAML_SUFFIXES, DatasetYaml, join_path, read_dataset_yaml
from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.file_index import FileIndex, require_single_image
from uw_d2.annotations.formats.class_lists import CLASS_NAME_FILES, is_class_file, read_class_list
from uw_d2.annotations.formats.label_encoding import BACKGROUND_CLASS
from uw_d2.annotations.formats.yolo_rows import Row, are_oriented_boxes, infer_layout, read_rows
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_mask_instance,
    describe_declared_score,
    parse_coordinates,
)
from uw_d2.errors import UserError, format_count
from uw_d2.media.image_io import read_image_size
from uw_d2.structures.dataset import IGNORE_LABEL, Instance, Sample, SplitSample
from uw_d2.structures.types import Size

MAX_CLASSES = 100_000
_CLASS_NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
_OBB_WORD = re.compile(r"(?<![a-z])obb(?![a-z])", re.IGNORECASE)
_LABEL_ROW = re.compile(r"\s*\d+(\.0*)?([ \t]+[-+.,\de]+){4}", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class _DatasetConfig:
    """What a YAML file or a class list defines."""

    file: Path | None = None
    names: dict[int, str] = field(default_factory=dict)
    keypoint_value_count: int = 0
    task: str = ""

    @property
    def is_yaml(self) -> bool:
        return bool(self.file and self.file.suffix.lower() in YAML_SUFFIXES)

    @property
    def is_named_obb(self) -> bool:
        """Whether the file or its directory is named like Roboflow's ``reef.v1i.yolov8-obb``."""
        return bool(self.file and any(map(_OBB_WORD.search, self.file.parts[-2:])))


@dataclass(frozen=True, slots=True)
class _Shape:
    line_number: int
    label: str
    coordinates: list[float]
    score: float | None


def read_yolo(file_index: FileIndex, diagnostics: Diagnostics) -> Iterator[SplitSample]:
    """Yield the YOLO samples in ``file_index``. Errors go to ``diagnostics``."""
    images_by_file = file_index.match_images(file_index.get_files(".txt"))
    label_directories = {
        file.parent
        for file, images in images_by_file.items()
        if images and ("labels" in file.parts[-3:] or _starts_with_label_row(file))
    }
    if not label_directories:
        return
    configs = _find_configs(file_index, label_directories, diagnostics)
    files = [
        file
        for file, images in images_by_file.items()
        if file.parent in configs and (images or _starts_with_label_row(file))
    ]
    shapes_by_file = _read_shapes(files, configs, diagnostics)
    oriented_configs = _find_oriented_configs(shapes_by_file, configs, diagnostics)
    for file, shapes in shapes_by_file.items():
        with diagnostics.catch_parse_errors(file):
            image = require_single_image(images_by_file[file])
            size, instances = read_image_size(image), []
            for shape in shapes:
                if diagnostics.is_instance_label(shape.label, file):
                    instance = _build_instance(
                        shape, size, configs[file.parent] in oriented_configs
                    )
                    instances += diagnostics.keep_or_warn(
                        instance, file, f"line {shape.line_number}"
                    )
            yield file_index.find_split(file, image), Sample(image, size, tuple(instances), image)

    # A YAML file implies Ultralytics, which writes no label file for an image without objects.
    annotated_images = {image for file in files for image in images_by_file[file]}
    directories = {
        image.parent
        for file in files
        if configs[file.parent].is_yaml
        for image in images_by_file[file]
    }
    empty_count = 0
    for image in file_index.images:
        if image not in annotated_images and image.parent in directories:
            with diagnostics.catch_parse_errors(image):
                yield file_index.find_split(image), Sample(image, read_image_size(image), (), image)
                empty_count += 1
    if empty_count:
        diagnostics.warnings.append(
            f"Found no label file for {format_count(empty_count, 'image')}, which in YOLO means "
            "no objects."
        )


def _starts_with_label_row(file: Path) -> bool:
    with file.open(encoding="utf-8-sig", errors="replace") as stream:
        return bool(_LABEL_ROW.match(stream.read(400).replace("\0", "").lstrip("\ufffd")))


def _read_shapes(
    files: list[Path], configs: dict[Path, _DatasetConfig], diagnostics: Diagnostics
) -> dict[Path, list[_Shape]]:
    """Return the shapes in each valid one of the label ``files``."""
    rows_by_directory: dict[Path, dict[Path, list[Row]]] = defaultdict(dict)
    for file in files:
        with diagnostics.catch_parse_errors(file):
            rows_by_directory[file.parent][file] = list(read_rows(file))
    shapes_by_file = {}
    for directory, rows_by_file in rows_by_directory.items():
        config = configs[directory]
        all_rows = [row for rows in rows_by_file.values() for row in rows]
        layout = infer_layout(all_rows, config.keypoint_value_count)
        if layout.has_score_and_track_id:
            diagnostics.warnings.append(
                f"{directory}: the last two numbers of its rows are read as a score and a track id."
            )
        for file, rows in rows_by_file.items():
            with diagnostics.catch_parse_errors(file):
                shapes_by_file[file] = [
                    _Shape(row.line_number, _get_label(row, config), *layout.split_row(row))
                    for row in rows
                ]
    return shapes_by_file


def _get_label(row: Row, config: _DatasetConfig) -> str:
    if config.file and row.class_index not in config.names:
        raise UserError(f"line {row.line_number}: class {row.class_index} is not in {config.file}.")
    return config.names.get(row.class_index, f"class {row.class_index}")


def _find_oriented_configs(
    shapes_by_file: dict[Path, list[_Shape]],
    configs: dict[Path, _DatasetConfig],
    diagnostics: Diagnostics,
) -> set[_DatasetConfig]:
    """Return the configs whose four-point rows are oriented boxes, and not polygons."""
    polygons_by_config: dict[_DatasetConfig, list[list[float]]] = defaultdict(list)
    for file, shapes in shapes_by_file.items():
        polygons_by_config[configs[file.parent]] += (shape.coordinates for shape in shapes)
    oriented_configs = set()
    for config, polygons in polygons_by_config.items():
        if config.task == "obb":
            oriented_configs.add(config)
        elif config.task != "segment" and are_oriented_boxes(polygons, config.is_named_obb):
            oriented_configs.add(config)
            diagnostics.warnings.append(
                f"The {len(polygons):,} YOLO rows of four corners are read as oriented boxes, "
                "without masks. If they are masks, add `task: segment` to the YAML file."
            )
    return oriented_configs


def _build_instance(shape: _Shape, size: Size, is_oriented_box: bool) -> Instance | None:
    description = describe_declared_score(shape.score)
    coordinates = parse_coordinates(
        value * size[1 - index % 2] for index, value in enumerate(shape.coordinates)
    )
    if len(coordinates) == 4:
        x, y, width, height = coordinates
        if min(width, height) <= 0:
            return None
        coordinates = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
    elif not (is_oriented_box and len(coordinates) == 8):
        return build_mask_instance(shape.label, [coordinates], size, description=description)
    return build_box_instance(shape.label, coordinates, size, description=description)


def _find_configs(
    file_index: FileIndex, label_directories: set[Path], diagnostics: Diagnostics
) -> dict[Path, _DatasetConfig]:
    """Map ``label_directories`` to the nearest YAML file above, or else the nearest class list."""
    yaml_configs = _read_yaml_configs(file_index, diagnostics)
    configs, default_config = {}, _DatasetConfig()
    for directory in sorted(label_directories):
        candidates = map(yaml_configs.get, (directory, *directory.parents))
        if config := next(filter(None, candidates), None):
            configs[directory] = config
        elif class_file := _find_class_file(file_index, directory):
            with diagnostics.catch_parse_errors(class_file):
                if class_file not in yaml_configs:
                    yaml_configs[class_file] = _DatasetConfig(class_file, _read_names(class_file))
                configs[directory] = yaml_configs[class_file]
        else:
            configs[directory] = default_config
            diagnostics.warnings.append(
                f"{directory}: with no data.yaml or classes.txt, classes are named by their index."
            )
    return configs


def _read_yaml_configs(
    file_index: FileIndex, diagnostics: Diagnostics
) -> dict[Path, _DatasetConfig]:
    """Return the configs of the YAML files by the directory that they apply to."""
    files = file_index.get_files(*YAML_SUFFIXES)
    boundary = file_index.root if files and file_index.is_directory else None
    if not files:  # The requested directory may be one split of a dataset.
        ancestors = file_index.iterate_ancestors(file_index.root)
        files = [file for ancestor in ancestors for file in sorted(ancestor.glob("*.y*ml"))]
    configs: dict[Path, _DatasetConfig] = {}
    for file in files:
        with diagnostics.catch_parse_errors(file):
            dataset_yaml = read_dataset_yaml(file, boundary)
            # A model's YAML file has `nc` too.
            if (
                not (dataset_yaml and dataset_yaml.has_classes)
                or "backbone" in dataset_yaml.document
            ):
                continue
            scope = dataset_yaml.scope if boundary else file.parent
            config = _parse_yaml_config(dataset_yaml, file_index, diagnostics)
            first_config = configs.setdefault(
                file_index.root if file == file_index.path else scope, config
            )
            if first_config.names != config.names:
                raise UserError(
                    f"its `names` differ from those in {first_config.file}. "
                    "Pass one of the two files as DATA."
                )
    return configs


def _parse_yaml_config(
    dataset_yaml: DatasetYaml, file_index: FileIndex, diagnostics: Diagnostics
) -> _DatasetConfig:
    file, document = dataset_yaml.file, dataset_yaml.document
    if "names" in document:
        names = document["names"]
        if isinstance(names, str) and os.path.isfile(path := join_path(file.parent, names)):
            names = _read_names(path)  # As in YOLOv3.
        names = dict(enumerate(names)) if isinstance(names, list) else names
    elif class_file := _find_class_file(file_index, dataset_yaml.root):
        names = _read_names(class_file)
    elif 0 < (class_count := int(document["nc"])) <= MAX_CLASSES:
        names = {index: f"class {index}" for index in range(class_count)}
        diagnostics.warnings.append(f"{file}: with no `names`, classes are named by their index.")
    else:
        raise UserError(f"`nc` is {class_count}, expected 1 to {MAX_CLASSES:,} classes.")
    if not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise UserError("`names` must list the classes, as in `names: [fish, crab]`.")
    return _DatasetConfig(
        file,
        {int(index): name for index, name in names.items()},
        math.prod(map(int, document.get("kpt_shape") or [0])),
        str(document.get("task", "")),
    )


def _find_class_file(file_index: FileIndex, directory: Path) -> Path | None:
    if file := file_index.find_nearest_file(directory, _CLASS_NAME_FILES):
        return file
    files = [x for path in file_index.iterate_ancestors(directory) for x in path.glob("*.names")]
    if len(files) == 1:
        return files[0]
    if not file_index.masks and (file := file_index.find_nearest_file(directory, CLASS_NAME_FILES)):
        # A list with a background class, or from 1, has other indices than YOLO's rows.
        with suppress(UserError, ValueError):
            if _read_names(file).get(0, BACKGROUND_CLASS) not in (BACKGROUND_CLASS, IGNORE_LABEL):
                return file
    return None


def _read_names(class_file: Path) -> dict[int, str]:
    if is_class_file(class_file) and class_file.name.lower() not in _CLASS_NAME_FILES:
        entries = enumerate(read_class_list(class_file))
        return {row if x.index is None else x.index: x.name for row, x in entries}
    return dict(enumerate(class_file.read_text("utf-8-sig").splitlines()))
