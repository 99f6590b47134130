"""Figures of evaluated images."""

from collections.abc import Mapping, Sequence

from uw_d2.annotations.instance_builders import decode_instance_mask
from uw_d2.evaluation.matching import ImageMatches
from uw_d2.media.image_io import read_image
from uw_d2.media.visualizer import OverlayItem, draw_overlay_items, get_class_color
from uw_d2.structures.masks import Mask
from uw_d2.structures.types import ImageArray

MAX_FIGURES = 8
_FALSE_NEGATIVE_COLOR, _FALSE_POSITIVE_COLOR, _TRUE_POSITIVE_COLOR = map(get_class_color, range(3))


def select_evenly_spaced[T](items: Sequence[T]) -> Sequence[T]:
    """Return up to ``MAX_FIGURES`` of ``items``, regardless of how well they were predicted."""
    return items[:: max(1, len(items) // MAX_FIGURES)][:MAX_FIGURES]


def draw_errors(image: ImageMatches, thresholds: Mapping[str, float]) -> ImageArray:
    """Draw the true and false positives and the false negatives of ``image`` at ``thresholds``."""
    size, marks = image.sample.size, []
    for instance, detection in image.get_pairs(thresholds):
        if detection:
            mask, label = Mask.from_segmentation(detection.segmentation, size), detection.label
            if instance and instance.label == label:
                marks.append(OverlayItem("", _TRUE_POSITIVE_COLOR, detection.box, mask))
            else:
                caption = f"{instance.label} as {label}" if instance else f"false {label}"
                marks.append(OverlayItem(caption, _FALSE_POSITIVE_COLOR, detection.box, mask))
        elif instance:
            caption, gt_mask = f"missed {instance.label}", decode_instance_mask(instance, size)
            marks.append(OverlayItem(caption, _FALSE_NEGATIVE_COLOR, instance.box, gt_mask))
    return draw_overlay_items(read_image(image.sample.image), marks)
