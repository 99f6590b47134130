"""The fields with which exporters change the meaning of a COCO annotation."""

import math
from typing import Any

import cv2
import numpy as np

from uw_d2.annotations.instance_builders import require_valid_rle, rotate_box
from uw_d2.errors import UserError, format_count
from uw_d2.structures.masks import Mask

type _Entry = dict[str, Any]

_XYXY_ABS, _XYWH_ABS, _XYWHA_ABS = 0, 1, 4
"""Values of Detectron2's ``BoxMode``."""


def normalize_dialect(document: _Entry) -> list[str]:
    """Rewrite the annotations of ``document`` in place as standard COCO, and return warnings."""
    annotations = document["annotations"]
    for annotation in annotations:
        if "attributes" in annotation or "bbox_mode" in annotation or "rotation" in annotation:
            _normalize_box(annotation)
    return [
        *_restore_crowd_instances(document),
        *_check_box_format(document),
        *_check_open_lines(annotations),
    ]


def _normalize_box(annotation: _Entry) -> None:
    """Make ``bbox`` an axis-aligned XYWH box, given Detectron2's mode or CVAT's rotation."""
    if not annotation.get("bbox"):
        return
    x, y, width, height, *angle = map(float, annotation["bbox"])
    mode, attributes = annotation.get("bbox_mode", _XYWH_ABS), annotation.get("attributes")
    attributes = attributes if isinstance(attributes, dict) else {}
    degrees = attributes.get("rotation") or annotation.get("rotation")
    degrees = degrees if isinstance(degrees, int | float) else 0
    if mode == _XYXY_ABS:
        width, height = width - x, height - y
    elif mode == _XYWHA_ABS and angle:
        x, y, degrees = x - width / 2, y - height / 2, -angle[0]
    elif mode != _XYWH_ABS:
        raise UserError(f"bbox_mode is {mode!r}, expected 0 (XYXY), 1 (XYWH) or 4 (XYWHA).")
    elif not degrees:
        return
    # A mask is exported as it was drawn, unless it only repeats the unrotated box.
    if degrees and _is_box_polygon(annotation.get("segmentation"), width * height):
        annotation["segmentation"] = []
    if degrees and not annotation.get("segmentation") and min(width, height) > 0:
        corners = np.reshape(rotate_box([x, y, x + width, y + height], degrees), (-1, 2))
        x, y, width, height = np.append(corners.min(0), np.ptp(corners, 0)).tolist()
    annotation["bbox"] = [x, y, width, height]


def _is_box_polygon(segmentation: Any, box_area: float) -> bool:
    if not (isinstance(segmentation, list) and len(segmentation) == 1):
        return False
    xs, ys = set(segmentation[0][::2]), set(segmentation[0][1::2])
    is_rectangle = len(segmentation[0]) == 8 and len(xs) == len(ys) == 2
    return is_rectangle and math.isclose(np.ptp([*xs]) * np.ptp([*ys]), box_area, rel_tol=0.01)


def _restore_crowd_instances(document: _Entry) -> list[str]:
    """supervision sets ``iscrowd`` on each mask that is not one polygon, only to store an RLE.

    It is recognized by its supercategory, or by the JSON boolean that older versions write.
    """
    categories = document["categories"]
    is_supervision = all(entry.get("supercategory") == "common-objects" for entry in categories)
    restored_count = 0
    for annotation in document["annotations"]:
        crowd, rle = annotation.get("iscrowd"), annotation.get("segmentation")
        if (crowd is True or (crowd and is_supervision)) and isinstance(rle, dict):
            height, width = rle["size"]
            require_valid_rle(rle, (height, width), annotation["category_id"])
            if not _is_single_polygon(Mask.from_segmentation(rle, (height, width))):
                annotation["iscrowd"] = 0
                restored_count += 1
    message = (
        f"ignored iscrowd on {format_count(restored_count, 'mask')} with holes or several parts, "
        "since supervision sets it on all such masks. Each is read as one instance."
    )
    return [message] if restored_count else []


def _is_single_polygon(mask: Mask) -> bool:
    padded = np.pad(mask.bitmap, 1)
    # Each count includes the label of the other value's pixels.
    counts = [
        cv2.connectedComponents(x.astype(np.uint8), connectivity=4)[0] for x in (padded, ~padded)
    ]
    return counts == [2, 2] and min(mask.bitmap.shape) > 1


def _check_box_format(document: _Entry) -> list[str]:
    """Detect box-only annotations that are normalized, or XYXY and not XYWH."""
    annotations = [
        annotation
        for annotation in document["annotations"]
        if not annotation.get("segmentation") and len(annotation.get("bbox") or ()) == 4
    ]
    if not annotations:
        return []
    boxes = np.array([annotation["bbox"] for annotation in annotations], float)
    if 0 < boxes.max() <= 1 and (boxes % 1).any():
        raise UserError("every bbox is within [0, 1], expected pixels. Multiply by the image size.")
    sizes_by_id = {
        str(entry["id"]): [entry.get(key) or math.inf for key in ("width", "height")]
        for entry in document["images"]
    }
    sizes = np.array(
        [sizes_by_id.get(str(x["image_id"]), [math.inf] * 2) for x in annotations], float
    )
    is_outside = (boxes[:, :2] + boxes[:, 2:] > 1.05 * sizes + 2).any(1)
    is_valid_xyxy = ((boxes[:, :2] < boxes[:, 2:]) & (boxes[:, 2:] <= sizes + 2)).all(1)
    if not is_outside.any():
        return []
    example = annotations[is_outside.argmax()]["bbox"]
    hint = " They may be x1,y1,x2,y2, but COCO expects x,y,width,height."
    return [
        f"{is_outside.sum():,} of {len(boxes):,} boxes run far outside the image and are clipped, "
        f"such as {example}.{hint if is_valid_xyxy.mean() > 0.9 else ''}"
    ]


def _check_open_lines(annotations: list[_Entry]) -> list[str]:
    """BIIGLE exports a line string like a polygon, but unclosed and with the area of its box."""
    closed_count, candidates = 0, []
    for annotation in annotations:
        match annotation.get("segmentation"), annotation.get("bbox"):
            case [list() as ring], [_, _, int() | float() as width, int() | float() as height]:
                if ring[:2] == ring[-2:]:
                    closed_count += 1
                elif len(ring) >= 6 and annotation.get("area") == width * height:
                    candidates.append(annotation)
    # Many exporters close no ring and declare the box's area, but few polygons are triangles.
    if not closed_count and any(len(x["segmentation"][0]) > 6 for x in candidates):
        return []
    lines = [x for x in candidates if not _is_box_polygon(x["segmentation"], x["area"])]
    if not lines:
        return []
    return [
        f"{format_count(len(lines), 'unclosed polygon')} with the area of the box may be open "
        f"lines, as BIIGLE exports them, such as annotation {lines[0].get('id')}. They are read "
        "as filled masks; redraw any line as a polygon."
    ]
