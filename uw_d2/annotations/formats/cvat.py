"""CVAT for images 1.1: one XML file with the shapes of all images."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.image_resolver import ImageResolver
from uw_d2.annotations.instance_builders import (
    build_box_instance,
    build_ellipse_polygon,
    build_mask_instance,
    flatten_points,
    read_checked_image_size,
    rotate_box,
    rotate_points,
)
from uw_d2.annotations.split_names import parse_sibling_names, parse_split_name
from uw_d2.errors import UserError
from uw_d2.structures.dataset import MODEL_LABELLED, Instance, Sample, SplitSample
from uw_d2.structures.masks import Mask, Segmentation, convert_to_rle, merge_rles
from uw_d2.structures.types import Size


def is_cvat(root: Element) -> bool:
    """Return whether ``root`` is the document element of a CVAT export."""
    return root.tag == "annotations" and any(root.find(x) is not None for x in ("image", "track"))


def read_cvat(
    path: Path, root: Element, resolver: ImageResolver, diagnostics: Diagnostics
) -> Iterator[SplitSample]:
    """Yield the samples under ``root``, the document element of ``path``, with their subsets.

    Errors in one image go to ``diagnostics``. Errors in the whole file are raised.
    """
    if root.find("track") is not None:
        raise UserError('has video tracks. Export the task as "CVAT for images 1.1" or as COCO.')
    task_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
    elements_by_subset = defaultdict(list)
    for element in root.findall("image"):
        elements_by_subset[element.get("subset", "")].append(element)
    subset_names = parse_sibling_names(elements_by_subset)
    for subset, elements in elements_by_subset.items():
        # A project's images are in `images/SUBSET`, and their names may repeat between subsets.
        names = [(Path(subset) / element.attrib["name"]).as_posix() for element in elements]
        split = subset_names[subset].split if subset else parse_split_name(task_subset).split
        images = resolver.resolve_names(path, names, diagnostics)
        for element, name, image in zip(elements, names, images, strict=True):
            if image:
                with diagnostics.catch_parse_errors(f"{path}, image {name}"):
                    yield split, _parse_sample(image, element, diagnostics)


def _parse_sample(image: Path, element: Element, diagnostics: Diagnostics) -> Sample:
    size = read_checked_image_size(image, element.get("height"), element.get("width"))
    groups: dict[object, list[Element]] = defaultdict(list)
    for index, shape in enumerate(element):
        label, group_id = shape.get("label"), shape.get("group_id", "0")
        if shape.tag != "tag" and diagnostics.is_instance_label(label, image):
            groups[index if group_id == "0" else (label, group_id)].append(shape)
    instances = []
    for shapes in groups.values():
        description = f"a {shapes[0].tag} of {shapes[0].get('label')!r}"
        instances += diagnostics.keep_or_warn(_parse_instance(shapes, size), image, description)
    return Sample(image, size, tuple(instances), image)


def _parse_instance(shapes: list[Element], size: Size) -> Instance | None:
    first = shapes[0]
    label, description = first.get("label"), MODEL_LABELLED * (first.get("source") == "auto")
    crowd = first.findtext("attribute[@name='is_crowd']", "").strip().lower() in ("true", "1")
    parts = [part for shape in shapes if (part := _parse_segmentation(shape, size))]
    if len(parts) > 1:
        parts = [merge_rles([convert_to_rle(part, size) for part in parts])]
    if parts:
        return build_mask_instance(label, parts[0], size, crowd, description)
    corners = []
    for box in (shape for shape in shapes if shape.tag == "box"):
        coordinates = _get_numbers(box, "xtl", "ytl", "xbr", "ybr")
        corners += rotate_box(coordinates, float(box.get("rotation", 0)))
    return build_box_instance(label, corners, size, crowd, description)


def _parse_segmentation(shape: Element, size: Size) -> Segmentation | None:
    match shape.tag:
        case "polygon":
            polygon = flatten_points([x.split(",") for x in shape.attrib["points"].split(";")])
            return [polygon] if len(polygon) >= 6 else None
        case "ellipse":
            center, radii = _get_numbers(shape, "cx", "cy"), _get_numbers(shape, "rx", "ry")
            polygon = build_ellipse_polygon(center, radii)
            return [rotate_points(polygon, float(shape.get("rotation", 0)))]
        case "mask":
            x, y, width, height = map(int, _get_numbers(shape, "left", "top", "width", "height"))
            counts = list(map(int, shape.attrib["rle"].split(",")))
            if sum(counts) != width * height or width * height > 4 * size[0] * size[1]:
                raise UserError(
                    f"a mask of {width}x{height} pixels has run lengths that sum to {sum(counts)}, "
                    "or is larger than the image. Export the labels again."
                )
            bitmap = np.repeat(np.arange(len(counts)) % 2 == 1, counts).reshape(height, width)
            return Mask(x, y, bitmap).crop(0, 0, size[1], size[0]).to_rle(size)
    return None


def _get_numbers(shape: Element, *names: str) -> list[float]:
    return [float(shape.attrib[name]) for name in names]
