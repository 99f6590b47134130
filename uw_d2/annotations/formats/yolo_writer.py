"""Writing YOLO label files and the dataset YAML file, in Ultralytics' layout."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from uw_d2.structures.dataset import Instance, Sample
from uw_d2.structures.masks import Mask, Polygons, Segmentation, convert_to_rle
from uw_d2.structures.polygons import trace_polygons
from uw_d2.structures.types import Size
from uw_d2.utils.file_io import write_bytes

_MAX_AREA_ERROR = 0.01
_DECIMAL_COUNT = 7


def write_yolo_labels(path: Path, sample: Sample, class_indices: Mapping[str, int]) -> None:
    """Write a row for each non-crowd instance of ``sample``. A negative gets an empty file."""
    rows = (
        _format_row(class_indices[instance.label], instance, sample.size)
        for instance in sample.instances
        if not instance.is_crowd
    )
    write_bytes(path, "".join(rows).encode())


def write_yolo_config(
    directory: Path, splits: Collection[str], classes: Sequence[str], has_masks: bool
) -> None:
    """Write ``data.yaml`` for the images in ``directory/images/SPLIT``.

    It has no ``path``, so the dataset can be moved.

    Args:
        has_masks: Whether rows are polygons. Those with four points resemble oriented boxes.
    """
    document = {
        **dict.fromkeys(["train", "val"]),  # Ultralytics requires both keys.
        **{split: f"images/{split}" for split in splits},
        "task": "segment" if has_masks else "detect",
        "names": dict(enumerate(classes)),
    }
    content = yaml.safe_dump(document, allow_unicode=True, sort_keys=False)
    write_bytes(directory / "data.yaml", content.encode())


def _format_row(class_index: int, instance: Instance, size: Size) -> str:
    if instance.segmentation:
        points = _convert_to_single_polygon(instance.segmentation, instance.area, size)
    else:
        corners = np.reshape(instance.box, (2, 2))
        points = np.array([corners.mean(0), corners[1] - corners[0]])
    values = (points / size[::-1]).clip(0, 1).ravel()
    if instance.segmentation:
        # COCO's rasterizer rounds ties up, so a vertex on a half pixel must not move down.
        values = np.ceil(values * 10**_DECIMAL_COUNT) / 10**_DECIMAL_COUNT
    return f"{class_index} {' '.join(f'{value:.{_DECIMAL_COUNT}f}' for value in values)}\n"


def _convert_to_single_polygon(segmentation: Segmentation, area: float, size: Size) -> NDArray[Any]:
    """Return ``(N, 2)`` XY points in the image. ``area`` is that of the mask, in pixels."""
    if isinstance(segmentation, list):
        points = _join_parts(segmentation).clip(0, size[::-1])
        # Overlapping parts cancel each other, and clipping a vertex moves its edges.
        joined_area = coco_mask.area(convert_to_rle([points.ravel().tolist()], size))
        if abs(joined_area - area) <= _MAX_AREA_ERROR * area:
            return points
    return _join_parts(trace_polygons(Mask.from_segmentation(segmentation, size)))


def _join_parts(polygons: Polygons) -> NDArray[Any]:
    """Join ``polygons`` with zero-width bridges between their nearest vertices."""
    joined, *parts = (np.reshape(polygon, (-1, 2)).astype(float) for polygon in polygons)
    if not parts:
        return joined
    from scipy.spatial import KDTree  # Slow to import.

    centers = np.array([part.mean(0) for part in parts])
    for index in np.argsort(KDTree(joined).query(centers)[0]):
        part = parts[index]
        distances, nearest_indices = KDTree(part).query(joined)
        start = int(distances.argmin())
        ring = np.roll(part, -nearest_indices[start], axis=0)
        joined = np.concatenate([joined[: start + 1], ring, ring[:1], joined[start:]])
    return joined
