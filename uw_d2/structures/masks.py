"""Instance masks: cropped bitmaps in memory, and COCO's polygons and RLE on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from uw_d2.structures.types import PixelBox, Size

type Rle = dict[str, Any]
"""COCO's compressed run-length encoding (RLE), with ``counts`` as a string."""
type Polygons = list[list[float]]
"""The parts of one instance, each ``x0, y0, x1, y1, ...``. A pixel's center is at ``+0.5``."""
type Segmentation = Polygons | Rle


@dataclass(frozen=True)
class Mask:
    """A cropped 2D bitmap with its top left corner at ``(x, y)`` in the image.

    Its memory is proportional to the size of the instance, not of the image.
    """

    x: int
    y: int
    bitmap: NDArray[np.bool_]

    @classmethod
    def from_probabilities(
        cls, probabilities: NDArray[np.float32], box: Sequence[float], size: Size
    ) -> Self:
        """Paste a mask head's output into the image and threshold it at 0.5, as Detectron2 does.

        Args:
            probabilities: ``(S, S)`` foreground probabilities that span ``box``.
            box: XYXY in image pixels.
            size: The image's height and width.
        """
        left, top, right, bottom = box
        x, y = max(int(left) - 1, 0), max(int(top) - 1, 0)
        width, height = min(int(right) + 2, size[1]) - x, min(int(bottom) + 2, size[0]) - y
        if min(width, height, right - left, bottom - top) <= 0:
            return cls(0, 0, np.zeros((0, 0), bool))
        step_x, step_y = (
            probabilities.shape[1] / (right - left),
            probabilities.shape[0] / (bottom - top),
        )
        inverse_matrix = np.array(
            [
                [step_x, 0, (x + 0.5 - left) * step_x - 0.5],
                [0, step_y, (y + 0.5 - top) * step_y - 0.5],
            ]
        )
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        return cls(
            x, y, cv2.warpAffine(probabilities, inverse_matrix, (width, height), flags=flags) >= 0.5
        )

    @classmethod
    def from_segmentation(cls, segmentation: Segmentation, size: Size) -> Self:
        """Decode ``segmentation`` for an image of ``size`` (height, width).

        Only the bounding box is decoded, which on a mosaic is far smaller than the image.
        """
        rle = convert_to_rle(segmentation, size)
        x, y, width, height = coco_mask.toBbox(rle).astype(int).tolist()
        runs = decode_run_lengths(rle)
        columns, rows = np.divmod(np.cumsum(runs[: len(runs) // 2 * 2], dtype=int), size[0])
        transitions = (columns - x) * height + (rows - y).clip(0, height)
        lengths = np.diff(transitions, prepend=0, append=width * height)
        bitmap = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        return cls(x, y, bitmap.reshape(width, height).T)

    @classmethod
    def union(cls, masks: Sequence["Mask"]) -> Self:
        """Return the union of one or more ``masks``."""
        x, y = min(mask.x for mask in masks), min(mask.y for mask in masks)
        mask_slices = [mask.translate(-x, -y).slices for mask in masks]
        bitmap = np.zeros(
            [max(slices[axis].stop for slices in mask_slices) for axis in (0, 1)], bool
        )
        for mask, slices in zip(masks, mask_slices, strict=True):
            bitmap[slices] |= mask.bitmap
        return cls(x, y, bitmap)

    def translate(self, x: int, y: int) -> Self:
        """Return this mask shifted right by ``x`` and down by ``y`` pixels."""
        return type(self)(self.x + x, self.y + y, self.bitmap)

    def resize(self, scale: float, size: Size) -> Self:
        """Return this mask for the image resized by ``scale`` to ``size`` (height, width)."""
        x, y = min(round(self.x * scale), size[1] - 1), min(round(self.y * scale), size[0] - 1)
        new_shape = [max(round(length * scale), 1) for length in self.bitmap.shape]
        rows, columns = (
            ((np.arange(new_length) + 0.5) * old_length / new_length).astype(int)
            for old_length, new_length in zip(self.bitmap.shape, new_shape, strict=True)
        )
        return type(self)(x, y, self.bitmap[np.ix_(rows[: size[0] - y], columns[: size[1] - x])])

    def crop(self, left: int, top: int, right: int, bottom: int) -> Self:
        """Return the part of this mask inside an XYXY box, still in image coordinates."""
        x, y = max(left, self.x), max(top, self.y)
        bitmap = self.bitmap[y - self.y :, x - self.x :]
        return type(self)(x, y, bitmap[: max(bottom - y, 0), : max(right - x, 0)])

    def count_intersection(self, other: "Mask") -> int:
        """Return the number of pixels that are in both this mask and ``other``."""
        first, second = self.crop(*other.box).bitmap, other.crop(*self.box).bitmap
        return int(np.count_nonzero(first & second)) if first.size and second.size else 0

    @property
    def box(self) -> PixelBox:
        """The XYXY box of the image that the bitmap covers."""
        height, width = self.bitmap.shape
        return self.x, self.y, self.x + width, self.y + height

    @property
    def area(self) -> int:
        """The number of foreground pixels."""
        return int(np.count_nonzero(self.bitmap))

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and columns of the image that the bitmap covers."""
        height, width = self.bitmap.shape
        return slice(self.y, self.y + height), slice(self.x, self.x + width)

    def to_array(self, size: Size) -> NDArray[np.bool_]:
        """Return a boolean ``(H, W)`` array for an image of ``size`` (height, width)."""
        full_mask = np.zeros(size, bool)
        full_mask[self.slices] = self.bitmap
        return full_mask

    def to_rle(self, size: Size) -> Rle:
        """Return the compressed RLE for an image of ``size`` (height, width)."""
        edges = np.diff(self.bitmap.T, axis=1, prepend=False, append=False)
        columns, rows = np.nonzero(edges)
        transitions, repeat_counts = np.unique(
            (columns + self.x) * size[0] + rows + self.y, return_counts=True
        )
        # A run that ends a column continues in one that starts the next, so drop both transitions.
        return _build_rle_from_transitions(transitions[repeat_counts == 1], size)


def convert_to_rle(segmentation: Segmentation, size: Size) -> Rle:
    """Return ``segmentation`` as compressed RLE of ``size``, rasterized as COCO evaluation does."""
    if isinstance(segmentation, list):
        parts = coco_mask.frPyObjects(segmentation, *size)
        return merge_rles(parts) if len(parts) > 1 else _convert_counts_to_str(parts[0])
    if isinstance(segmentation["counts"], list):
        return _convert_counts_to_str(coco_mask.frPyObjects(segmentation, *size))
    return _convert_counts_to_str(segmentation)


def decode_run_lengths(rle: Rle) -> list[int]:
    """Return the column-major run lengths of ``rle``. The first run is background."""
    if isinstance(rle["counts"], list):
        return rle["counts"]
    runs: list[int] = []
    value = shift = 0
    # Five bits per character, least significant first. Bit 5 is the continuation flag, and bit 4
    # of a value's last character is its sign.
    for code in (byte - 48 for byte in _convert_counts_to_str(rle)["counts"].encode()):
        value |= (code & 31) << shift
        shift += 5
        if not code & 32:
            value -= (code >> 4 & 1) << shift
            runs.append(value + (runs[-2] if len(runs) > 2 else 0))
            value = shift = 0
    return runs


def split_map_by_value(values: NDArray[Any]) -> dict[int, Rle]:
    """Return the RLE of each distinct value in the ``(H, W)`` map ``values``, in one pass."""
    flat_values = values.ravel(order="F")
    starts = find_run_starts(flat_values)
    runs = np.column_stack((starts, np.append(starts[1:], flat_values.size)))
    order = np.argsort(flat_values[starts], kind="stable")
    unique_values, first_indices = np.unique(flat_values[starts][order], return_index=True)
    groups = zip(unique_values.tolist(), np.split(runs[order], first_indices[1:]), strict=True)
    return {
        value: _build_rle_from_transitions(value_runs.ravel(), values.shape)
        for value, value_runs in groups
    }


def find_run_starts(flat_values: NDArray[Any]) -> NDArray[np.intp]:
    """Return the index at which each run of equal elements starts in the 1D ``flat_values``."""
    return np.flatnonzero(np.append(True, flat_values[1:] != flat_values[:-1]))


def merge_rles(parts: list[Rle]) -> Rle:
    """Return the union of ``parts``."""
    return _convert_counts_to_str(coco_mask.merge(parts))


def subtract_rle(rle: Rle, subtrahend: Rle) -> Rle:
    """Return the pixels of ``rle`` that are not in ``subtrahend``."""
    runs = decode_run_lengths(subtrahend)
    complement = {"size": subtrahend["size"], "counts": [0, *runs] if runs[0] else runs[1:]}
    return _convert_counts_to_str(
        coco_mask.merge([rle, convert_to_rle(complement, subtrahend["size"])], intersect=True)
    )


def rasterize_segmentation(segmentation: Segmentation, size: Size) -> NDArray[np.uint8]:
    """Return ``segmentation`` as zeros and ones in an array of ``size`` (height, width)."""
    return np.ascontiguousarray(coco_mask.decode(convert_to_rle(segmentation, size)))


def build_rectangle_polygon(x0: float, y0: float, x1: float, y1: float) -> list[float]:
    """Return the COCO polygon with the opposite corners ``(x0, y0)`` and ``(x1, y1)``."""
    return [x0, y0, x1, y0, x1, y1, x0, y1]


def _build_rle_from_transitions(transitions: NDArray[Any], size: Size) -> Rle:
    counts = np.diff(transitions, prepend=0, append=size[0] * size[1])
    return convert_to_rle({"size": list(size), "counts": np.trim_zeros(counts, "b").tolist()}, size)


def _convert_counts_to_str(rle: Rle) -> Rle:
    counts = rle["counts"]
    return {"size": rle["size"], "counts": counts if isinstance(counts, str) else counts.decode()}
