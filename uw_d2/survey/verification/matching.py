"""Matching the tracks and boxes of earlier runs to the current detections, by time and overlap."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from uw_d2.survey.verification.decisions import TrackAnchor
from uw_d2.survey.verification.detection_table import DetectionTable

_MIN_IOU = 0.4
_MIN_MATCHED_FRACTION = 0.5
"""Of the times at which both tracks exist."""
_SAME_LABEL_BONUS = 0.05
"""Added to an IoU, to separate two detections of one animal as different classes."""

type _Path = NDArray[np.float64]
"""``(T, 5)`` positions on the time axis, and XYXY boxes."""


def match_tracks(
    anchors: Sequence[TrackAnchor], table: DetectionTable, track_labels: dict[int, str]
) -> list[list[int]]:
    """Return, for each of ``anchors``, the IDs of the individuals that are the same animal.

    Tracks are compared at the sampled times of the run with the lower rate, so that only the
    denser track is interpolated. An anchor matches several individuals if the current run
    fragments its track.

    Args:
        anchors: Tracks of one earlier run of the footage of ``table``.
        table: The current detections.
        track_labels: The model's class of each individual, by ID.
    """
    old_paths = list(map(table.convert_to_path, anchors))
    individual_ids = list(table.tracks)
    rows = np.column_stack([table.positions[table.index.frame_indices], table.index.boxes])
    new_paths = [rows[indices] for indices in table.tracks.values()]
    times, margin = table.positions, 0.0
    if (old_rate := anchors[0].rate) and table.sample_rate:
        margin = 0.5 / max(old_rate, table.sample_rate)
        if old_rate <= table.sample_rate:
            times = np.unique(np.concatenate([path[:, 0] for path in old_paths]))
    old_spans, old_samples = _sample_paths(old_paths, times, margin)
    new_spans, new_samples = _sample_paths(new_paths, times, margin)

    match_counts = Counter[tuple[int, int]]()
    for time_index in old_samples.keys() & new_samples.keys():
        old_indices, old_boxes = zip(*old_samples[time_index], strict=True)
        new_indices, new_boxes = zip(*new_samples[time_index], strict=True)
        similarities = _compute_similarities(
            old_boxes,
            [anchors[index].label for index in old_indices],
            new_boxes,
            [track_labels[individual_ids[index]] for index in new_indices],
        )
        for row, column in enumerate(similarities.argmax(1)):
            if similarities[row, column]:
                match_counts[old_indices[row], new_indices[column]] += 1
    matches: list[list[int]] = [[] for _ in anchors]
    for (old_index, new_index), match_count in sorted(match_counts.items()):
        starts, ends = zip(old_spans[old_index], new_spans[new_index], strict=True)
        if match_count >= _MIN_MATCHED_FRACTION * (min(ends) - max(starts)):
            matches[old_index].append(individual_ids[new_index])
    return matches


def match_boxes(
    old_boxes: Any, old_labels: Sequence[str], new_boxes: Any, new_labels: Sequence[str]
) -> dict[int, int]:
    """Greedily match two lists of XYXY boxes in one frame. Returns new indices by old index."""
    matches: dict[int, int] = {}
    if len(old_boxes) and len(new_boxes):
        similarities = _compute_similarities(old_boxes, old_labels, new_boxes, new_labels)
        candidates, matched_columns = np.argwhere(similarities), set()
        order = np.argsort(-similarities[tuple(candidates.T)], kind="stable")
        for row, column in candidates[order].tolist():
            if row not in matches and column not in matched_columns:
                matches[row] = column
                matched_columns.add(column)
    return matches


def _sample_paths(
    paths: Sequence[_Path], times: NDArray[np.float64], margin: float
) -> tuple[list[tuple[int, int]], dict[int, list[tuple[int, Any]]]]:
    """Interpolate ``paths`` at the sorted ``times`` that are within ``margin`` of their span.

    Returns:
        Each path's half-open range of indices into ``times``, and by such an index, the index and
        the box of every path that exists then.
    """
    spans, samples = [], defaultdict(list)
    for path_index, path in enumerate(paths):
        start = int(times.searchsorted(path[0, 0] - margin))
        end = int(times.searchsorted(path[-1, 0] + margin, "right"))
        spans.append((start, end))
        columns = [np.interp(times[start:end], path[:, 0], column) for column in path.T[1:]]
        for time_index, box in enumerate(np.transpose(columns).tolist(), start):
            samples[time_index].append((path_index, box))
    return spans, samples


def _compute_similarities(
    old_boxes: Any, old_labels: Sequence[str], new_boxes: Any, new_labels: Sequence[str]
) -> NDArray[np.float64]:
    """Return the ``(M, N)`` IoUs with the class bonus, and 0 for those below ``_MIN_IOU``."""
    old_xywh, new_xywh = np.array(old_boxes, float), np.array(new_boxes, float)
    for boxes in (old_xywh, new_xywh):
        boxes[:, 2:] -= boxes[:, :2]
    ious = coco_mask.iou(old_xywh, new_xywh, [0] * len(new_xywh))
    is_same_label = np.array(old_labels, object)[:, None] == np.array(new_labels, object)
    return np.where(ious >= _MIN_IOU, ious + _SAME_LABEL_BONUS * is_same_label, 0)
