"""Pascal VOC: boxes in XML, with masks in ``SegmentationObject`` and ``SegmentationClass``."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np
from pycocotools import mask as coco_mask

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.file_index import FileIndex, require_single_image
from uw_d2.annotations.formats.label_encoding import BACKGROUND_CLASS
from uw_d2.annotations.formats.mask_codec import IGNORE_COLOR, encode_indices, read_mask_codes
from uw_d2.annotations.formats.mask_directory import (
    build_class_masks,
    get_voc_mask_kind,
    is_voc_mask,
    require_mask_size,
)
from uw_d2.annotations.formats.mask_layouts import get_stem_key
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_mask_instance,
    decode_instance_mask,
    describe_declared_score,
    parse_coordinates,
    read_checked_image_size,
    require_valid_rle,
    rotate_box,
)
from uw_d2.annotations.label_maps import build_class_map, collect_semantic_classes, paint_layers
from uw_d2.errors import UserError
from uw_d2.structures.dataset import ClassMask, Instance, Sample, SplitSample
from uw_d2.structures.masks import Mask, Rle, merge_rles, split_map_by_value
from uw_d2.structures.types import IGNORE_INDEX, Size
from uw_d2.utils.file_io import write_bytes

MAX_OBJECTS = 65_535
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_OCCLUDED_RLE_TAG = "covered"
"""Our extension: the pixels of an object that another one occludes in ``SegmentationObject``."""


@dataclass
class _AnnotationFiles:
    """The files that annotate one image."""

    xml: tuple[Path, Element] | None = None
    instance_mask: Path | None = None
    class_mask: ClassMask | None = None


def read_voc(
    file_index: FileIndex, documents: Mapping[Path, Element], diagnostics: Diagnostics
) -> Iterator[SplitSample]:
    """Yield the Pascal VOC samples in ``file_index``. Errors go to ``diagnostics``.

    Args:
        documents: The ``annotation`` element of each XML file.
    """
    files_by_image: dict[Path, _AnnotationFiles] = defaultdict(_AnnotationFiles)
    names = {
        file: Path(PureWindowsPath(_get_text(root, "filename")).name)
        for file, root in documents.items()
    }
    images_by_file = file_index.match_images(documents)
    renamed_files = [file for file, images in images_by_file.items() if not images]
    images_by_file |= file_index.match_images(renamed_files, lambda x: get_stem_key(names[x]))
    for file, images in images_by_file.items():
        with diagnostics.catch_parse_errors(file):
            exact_matches = [image for image in images if image.name == names[file].name]
            files = files_by_image[require_single_image(exact_matches or images)]
            if files.xml:
                raise UserError(f"annotates the same image as {files.xml[0]}. Keep one of them.")
            files.xml = file, documents[file]

    mask_files = [file for file in file_index.masks if is_voc_mask(file)]
    class_mask_files = [file for file in mask_files if get_voc_mask_kind(file) == "class"]
    class_masks = build_class_masks(file_index, class_mask_files, diagnostics)
    class_mask_file_set = set(class_mask_files)
    for file, images in file_index.match_images(mask_files).items():
        with diagnostics.catch_parse_errors(file):
            files = files_by_image[require_single_image(images)]
            if file in class_mask_file_set:
                files.class_mask = class_masks.get(file)
            else:
                files.instance_mask = file

    for image, files in files_by_image.items():
        label_file = files.xml[0] if files.xml else files.instance_mask or image
        with diagnostics.catch_parse_errors(label_file):
            sample = _parse_sample(image, files, diagnostics)
            yield file_index.find_split(label_file, image), sample


def _parse_sample(image: Path, files: _AnnotationFiles, diagnostics: Diagnostics) -> Sample:
    source, root = files.xml or (image, Element("annotation"))
    if root.find("imagesize") is not None:
        raise UserError("is LabelMe 3.0 XML, which is not read. Export it as COCO.")
    height, width = _get_text(root, "size/height"), _get_text(root, "size/width")
    size = read_checked_image_size(image, height, width)
    for mask in (files.instance_mask, files.class_mask and files.class_mask.path):
        if mask:
            require_mask_size(mask, size)
    sample = Sample(image, size, (), image, files.class_mask)
    elements = root.findall("object")
    boxes = [_parse_box(element, size) for element in elements]
    masks = _read_instance_masks(files.instance_mask) if files.instance_mask else {}
    mask_ids = _match_masks_to_boxes(masks, boxes)

    instances = []
    for index, (element, box) in enumerate(zip(elements, boxes, strict=True)):
        label = element.findtext("name")
        if not diagnostics.is_instance_label(label, source):
            continue
        parts = [masks.pop(mask_ids[index])] if index in mask_ids else []
        if occluded_counts := _get_text(element, _OCCLUDED_RLE_TAG):
            parts.append({"size": list(size), "counts": occluded_counts})
            require_valid_rle(parts[-1], size, label)
        instance = box
        if segmentation := merge_rles(parts) if parts else _parse_polygon(element):
            instance = build_mask_instance(label, segmentation, size, *_parse_attributes(element))
        instances += diagnostics.keep_or_warn(instance, source, f"a box of {label!r}")
    return replace(sample, instances=(*instances, *_classify_unmatched_masks(masks, sample)))


def _get_text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _parse_attributes(element: Element) -> tuple[bool, str]:
    """Return the crowd flag and the description of an ``object`` element."""
    score = _get_text(element, "score") or _get_text(element, "confidence")
    description = _get_text(element, "description") or describe_declared_score(score)
    return _get_text(element, "iscrowd") == "1", description


def _parse_box(element: Element, size: Size) -> Instance | None:
    if element.find("robndbox") is not None:  # From roLabelImg.
        tags = ("cx", "cy", "w", "h", "angle")
        x, y, width, height, radians = (float(_get_text(element, f"robndbox/{x}")) for x in tags)
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        corners = rotate_box(box, math.degrees(radians))
    elif element.find("bndbox") is not None:
        texts = (_get_text(element, f"bndbox/{tag}") for tag in _CORNER_TAGS)
        x0, y0, x1, y1 = parse_coordinates(texts)
        # VOC coordinates are 1-based and inclusive.
        corners = [min(x0, x1) - 1, min(y0, y1) - 1, max(x0, x1), max(y0, y1)]
        for attribute in element.findall("attributes/attribute"):  # From CVAT.
            if _get_text(attribute, "name") == "rotation":
                corners = rotate_box(corners, float(_get_text(attribute, "value") or 0))
    else:
        return None
    return build_box_instance(element.findtext("name"), corners, size, *_parse_attributes(element))


def _parse_polygon(element: Element) -> list[list[float]]:
    """Parse Roboflow's extension: ``x1``, ``y1``, ``x2`` and so on in a ``polygon`` element."""
    children = element.findall("polygon/*")
    coordinates = parse_coordinates(child.text for child in children if not len(child))
    return [coordinates] if len(coordinates) >= 6 else []


def _read_instance_masks(file: Path) -> dict[int, Rle]:
    """Return the masks in a ``SegmentationObject`` file by pixel value."""
    codes = read_mask_codes(file)
    values = codes.values
    if len(np.unique(values[::2, ::2])) > MAX_OBJECTS:
        raise UserError(f"{file} has over {MAX_OBJECTS:,} distinct values; expected a mask.")
    is_binary = not codes.palette and not ((values > 0) & (values != IGNORE_INDEX)).any()
    ignore_value = IGNORE_COLOR if codes.is_color else IGNORE_INDEX if values.itemsize == 1 else 0
    return {
        value: rle
        for value, rle in split_map_by_value(values).items()
        if value and (value != ignore_value or is_binary)
    }


def _match_masks_to_boxes(masks: dict[int, Rle], boxes: list[Instance | None]) -> dict[int, int]:
    """Map box indices to keys of ``masks``: in order, as in VOC, or else greedily by IoU."""
    if not masks or not boxes:
        return {}
    xywh_boxes = np.array([box.box if box else (0, 0, 0, 0) for box in boxes], float)
    xywh_boxes[:, 2:] -= xywh_boxes[:, :2]
    mask_ids, mask_boxes = list(masks), coco_mask.toBbox(list(masks.values()))
    # With iscrowd set, pycocotools divides the intersection by the area of the first box.
    coverages = coco_mask.iou(mask_boxes, xywh_boxes, [1] * len(boxes))
    if all(
        mask_id <= len(boxes) and coverages[row, mask_id - 1] > 0.7
        for row, mask_id in enumerate(mask_ids)
    ):
        return {mask_id - 1: mask_id for mask_id in mask_ids}
    ious, matches = coco_mask.iou(mask_boxes, xywh_boxes, [0] * len(boxes)), {}
    while ious.max() > 0.5:
        row, column = np.unravel_index(ious.argmax(), ious.shape)
        matches[int(column)] = mask_ids[row]
        ious[row], ious[:, column] = 0, 0
    return matches


def _classify_unmatched_masks(masks: dict[int, Rle], sample: Sample) -> Iterator[Instance]:
    """Label the ``masks`` that have no XML element with their majority class in the class mask."""
    if not masks:
        return
    if not sample.class_mask:
        raise UserError(
            f"SegmentationObject has an object with the value {min(masks)}, but no box or "
            "SegmentationClass mask gives its class. Export the labels again."
        )
    classes = collect_semantic_classes([sample])
    class_map = build_class_map(sample, classes)
    for rle in masks.values():
        mask = Mask.from_segmentation(rle, sample.size)
        index = int(np.bincount(class_map[mask.slices][mask.bitmap]).argmax())
        if index != IGNORE_INDEX and classes[index] != BACKGROUND_CLASS:
            yield from filter(None, [build_mask_instance(classes[index], rle, sample.size)])


def write_voc(directory: Path, name: Path, sample: Sample, classes: Sequence[str] | None) -> int:
    """Write the XML and masks of ``sample`` under the dataset root ``directory``.

    Args:
        name: The file name of the image in ``JPEGImages``.
        classes: The semantic classes, or ``None`` to write no masks.

    Returns:
        The number of instances that others partly occlude.
    """
    masks = {
        instance_id: mask
        for instance_id, instance in enumerate(sample.instances, 1)
        if (mask := decode_instance_mask(instance, sample.size))
    }
    dtype = np.uint8 if len(sample.instances) < IGNORE_INDEX else np.uint16
    instance_map = np.zeros(sample.size, dtype)
    paint_layers(instance_map, [(mask, instance_id) for instance_id, mask in masks.items()])
    if classes:
        mask_name, class_map = name.with_suffix(".png"), build_class_map(sample, classes)
        write_bytes(directory / "SegmentationClass" / mask_name, encode_indices(class_map))
        if sample.instances or not sample.class_mask:
            write_bytes(directory / "SegmentationObject" / mask_name, encode_indices(instance_map))

    root, (height, width) = Element("annotation"), sample.size
    _add_children(
        root, {"folder": "JPEGImages", "filename": name.name, "segmented": int(bool(classes))}
    )
    _add_children(SubElement(root, "size"), {"width": width, "height": height, "depth": 3})
    occluded_count = 0
    for instance_id, instance in enumerate(sample.instances, 1):
        element = _add_object(root, instance)
        if mask := masks.get(instance_id):
            is_occluded = mask.bitmap & (instance_map[mask.slices] != instance_id)
            occluded = Mask(mask.x, mask.y, is_occluded)
            if occluded.area:
                _add_children(element, {_OCCLUDED_RLE_TAG: occluded.to_rle(sample.size)["counts"]})
                occluded_count += 1
    indent(root)
    write_bytes(directory / "Annotations" / name.with_suffix(".xml"), tostring(root, "utf-8"))
    return occluded_count


def write_image_set(directory: Path, split: str, names: Sequence[Path], has_masks: bool) -> None:
    """List the image ``names`` of ``split`` in ``ImageSets`` under ``directory``.

    Args:
        has_masks: Whether to write the list for ``Segmentation`` as well as ``Main``.
    """
    content = "".join(f"{name.stem}\n" for name in names).encode(errors="surrogateescape")
    for task in ("Main", "Segmentation")[: 1 + has_masks]:
        write_bytes(directory / "ImageSets" / task / f"{split}.txt", content)


def _add_object(root: Element, instance: Instance) -> Element:
    element = SubElement(root, "object")
    crowd = int(instance.is_crowd)
    _add_children(
        element, {"name": instance.label, "pose": "Unspecified", "truncated": 0, "difficult": crowd}
    )
    extensions: dict[str, object] = {"iscrowd": crowd, "description": instance.description}
    _add_children(element, {tag: value for tag, value in extensions.items() if value})
    # 1-based integers, since most tools parse them with int().
    x0, y0, x1, y1 = map(round, instance.box)
    corners = x0 + 1, y0 + 1, max(x1, x0 + 1), max(y1, y0 + 1)
    _add_children(SubElement(element, "bndbox"), dict(zip(_CORNER_TAGS, corners, strict=True)))
    return element


def _add_children(parent: Element, children: Mapping[str, object]) -> None:
    for tag, value in children.items():
        # XML cannot represent control characters.
        text = "".join(character if character.isprintable() else " " for character in str(value))
        SubElement(parent, tag).text = text
