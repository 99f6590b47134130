"""Merging the detections of overlapping tiles into one detection per instance."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from uw_d2.inference.tiling import Tile
from uw_d2.structures.duplicates import suppress_duplicates
from uw_d2.structures.masks import Mask
from uw_d2.structures.prediction import Detection
from uw_d2.structures.types import Size

type TileDetection = tuple[Tile, Detection]
type DetectionsByTile = Mapping[Tile, Sequence[Detection]]

_MIN_IOU = 0.4
"""Of two masks of the same instance, measured in the intersection of their tiles."""
_EDGE_MARGIN = 4
"""In input pixels. A box this close to a tile's edge may be truncated by it."""


def merge_tiles(detections_by_tile: DetectionsByTile, size: Size) -> list[Detection]:
    """Return one detection per instance, in order of descending score.

    Args:
        detections_by_tile: The detections of each tile, in image coordinates.
        size: ``(height, width)`` of the image.
    """
    if len(detections_by_tile) == 1:
        return list(*detections_by_tile.values())
    merged = (_merge_group(group, size) for group in _group_detections(detections_by_tile))
    return suppress_duplicates(filter(None, merged))


def _group_detections(detections_by_tile: DetectionsByTile) -> list[list[TileDetection]]:
    """Join matches in order of descending IoU. A group has at most one detection per tile."""
    groups = {
        (tile, index): {tile: index}
        for tile, detections in detections_by_tile.items()
        for index in range(len(detections))
    }
    for _, first, second in sorted(_find_matches(detections_by_tile), reverse=True):
        if groups[first].keys().isdisjoint(groups[second]):
            union = groups[first] | groups[second]
            groups.update(dict.fromkeys(union.items(), union))
    unique_groups = {id(group): group for group in groups.values()}.values()
    return [
        [(tile, detections_by_tile[tile][index]) for tile, index in group.items()]
        for group in unique_groups
    ]


def _find_matches(
    detections_by_tile: DetectionsByTile,
) -> Iterator[tuple[float, tuple[Tile, int], tuple[Tile, int]]]:
    """Yield the IoU and the two ``(tile, index)`` keys of each pair of matching detections."""
    boxes = {
        tile: [detection.box for detection in detections]
        for tile, detections in detections_by_tile.items()
        if detections
    }
    for first_tile, second_tile in _find_adjacent_tiles(list(boxes)):
        intersection = (
            *np.maximum(first_tile.box[:2], second_tile.box[:2]),
            *np.minimum(first_tile.box[2:], second_tile.box[2:]),
        )
        is_overlapping = _compute_overlap_matrix(boxes[first_tile], boxes[second_tile])
        for first_index, second_index in np.argwhere(is_overlapping).tolist():
            first = detections_by_tile[first_tile][first_index]
            second = detections_by_tile[second_tile][second_index]
            if (
                first.label == second.label
                and (iou := _compute_iou(first.mask, second.mask, intersection)) >= _MIN_IOU
            ):
                yield iou, (first_tile, first_index), (second_tile, second_index)


def _find_adjacent_tiles(tiles: Sequence[Tile]) -> set[tuple[Tile, Tile]]:
    """Return the pairs of ``tiles`` whose cores have a common corner."""
    tiles_by_corner = defaultdict(list)
    for tile in tiles:
        left, top, right, bottom = tile.core
        for corner in ((left, top), (right, top), (left, bottom), (right, bottom)):
            tiles_by_corner[corner].append(tile)
    return {pair for adjacent in tiles_by_corner.values() for pair in combinations(adjacent, 2)}


def _compute_overlap_matrix(
    first_boxes: Sequence[Any], second_boxes: Sequence[Any]
) -> NDArray[np.bool_]:
    """Return ``(M, N)``: whether each of M XYXY boxes intersects each of N others."""
    first, second = np.array(first_boxes)[:, None], np.array(second_boxes)
    return np.asarray(((first[..., :2] < second[:, 2:]) & (second[:, :2] < first[..., 2:])).all(2))


def _compute_iou(first: Mask, second: Mask, region: Sequence[int]) -> float:
    """Return the IoU of two masks inside the XYXY ``region``."""
    first, second = first.crop(*region), second.crop(*region)
    intersection = first.count_intersection(second)
    return intersection / max(first.area + second.area - intersection, 1)


def _merge_group(group: list[TileDetection], size: Size) -> Detection | None:
    """Merge ``group``, or drop it unless it was detected in the tile whose core has its center.

    If any tile sufficed, instances in overlaps would be detected more often, and counts would rise.
    """
    margins = [_compute_edge_margin(tile, detection, size) for tile, detection in group]
    if max(margins) > _EDGE_MARGIN:
        merged = group[np.argmax(margins)][1]
    else:
        parts = [detection for _, detection in group]
        boxes = np.array([part.box for part in parts])
        box = (*boxes[:, :2].min(0).tolist(), *boxes[:, 2:].max(0).tolist())
        merged = replace(parts[0], box=box, mask=Mask.union([part.mask for part in parts]))
    center_x, center_y = np.reshape(merged.box, (2, 2)).mean(0)
    for tile, detection in group:
        left, top, right, bottom = tile.core
        if left <= center_x < right and top <= center_y < bottom:
            return replace(merged, score=detection.score)
    return None


def _compute_edge_margin(tile: Tile, detection: Detection, size: Size) -> float:
    """Return the input pixels from the box to the nearest tile edge that is not an image edge."""
    edges = zip(tile.box, detection.box, (0, 0, size[1], size[0]), strict=True)
    return tile.scale * min(
        abs(tile_edge - box_edge)
        for tile_edge, box_edge, image_edge in edges
        if tile_edge != image_edge
    )
