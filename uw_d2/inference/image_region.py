"""Reading network inputs from the valid pixels of an image, which need not be in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from uw_d2.errors import UserError
from uw_d2.inference.tiling import Tile, split_rows
from uw_d2.media.image_io import require_rgb
from uw_d2.media.resize import resize_image
from uw_d2.structures.types import ImageArray, PixelBox, Size
from uw_d2.structures.windowed_array import WindowedArray, read_window

_MAX_READ_PIXELS = 16_000_000
_MIN_COVERAGE = 128
"""Out of 255. An input pixel with a lower fraction of valid image pixels is filled."""


@dataclass(frozen=True)
class ImageRegion:
    """The bounding box of an image's valid pixels. Tiles are relative to its top left corner."""

    image: WindowedArray
    valid_mask: WindowedArray | None
    box: PixelBox
    """XYXY, in image pixels. It is empty if no pixel is valid."""

    @classmethod
    def from_image(cls, image: WindowedArray, valid_mask: WindowedArray | None = None) -> Self:
        """Validate ``(H, W, 3)`` ``image`` and ``(H, W)`` ``valid_mask``, and find the box."""
        is_lazy = hasattr(image, "shape") and not isinstance(image, np.ndarray)
        require_rgb(image[:1, :1] if is_lazy else image)
        height, width = image.shape[:2]
        if valid_mask is None:
            return cls(image, None, (0, 0, width, height))
        if (shape := tuple(getattr(valid_mask, "shape", ()))) != (height, width):
            raise UserError(f"valid_mask has shape {shape}, but the image is {(height, width)}.")
        rows, columns = np.zeros(height, bool), np.zeros(width, bool)
        for band in split_rows((0, 0, width, height), _MAX_READ_PIXELS):
            is_valid = read_window(valid_mask, band)
            rows[band[1] : band[3]] = is_valid.any(1)
            columns |= is_valid.any(0)
        if not rows.any():
            return cls(image, valid_mask, (0, 0, 0, 0))
        x, y = np.flatnonzero(columns), np.flatnonzero(rows)
        return cls(image, valid_mask, (int(x[0]), int(y[0]), int(x[-1]) + 1, int(y[-1]) + 1))

    @property
    def image_size(self) -> Size:
        """``(height, width)`` of the full image."""
        return self.image.shape[0], self.image.shape[1]

    @property
    def size(self) -> Size:
        """``(height, width)`` of the region."""
        return self.box[3] - self.box[1], self.box[2] - self.box[0]

    def get_image_box(self, box: PixelBox) -> PixelBox:
        """Convert the XYXY ``box`` from region coordinates to image coordinates."""
        x, y = self.box[:2]
        return box[0] + x, box[1] + y, box[2] + x, box[3] + y

    def has_valid_pixels(self, tile: Tile) -> bool:
        """Return whether any pixel of ``tile`` is valid."""
        mask = self.valid_mask
        return mask is None or any(read_window(mask, x).any() for x in self._split_tile(tile))

    def read_tile(self, tile: Tile) -> ImageArray:
        """Return ``tile`` at its input size. The values of invalid pixels have no effect on it."""
        bands = list(self._split_tile(tile))
        colors, coverages = [], []
        for band in bands:
            # A bilinear resize is separable, so bands can be resized horizontally one at a time.
            size = tile.input_size if len(bands) == 1 else (band[3] - band[1], tile.input_size[1])
            rgb = read_window(self.image, band)
            if self.valid_mask is not None:
                is_valid = read_window(self.valid_mask, band).astype(bool, copy=False)
                coverages.append(resize_image(is_valid * np.uint8(255), size))
                rgb = rgb if is_valid.all() else rgb * is_valid[..., None]
            colors.append(resize_image(rgb, size))
        rgb = _join_bands(colors, tile.input_size)
        return _fill_invalid(rgb, _join_bands(coverages, tile.input_size)) if coverages else rgb

    def _split_tile(self, tile: Tile) -> Iterator[PixelBox]:
        return split_rows(self.get_image_box(tile.box), _MAX_READ_PIXELS)


def _join_bands(bands: list[ImageArray], size: Size) -> ImageArray:
    return bands[0] if len(bands) == 1 else resize_image(np.concatenate(bands), size)


def _fill_invalid(premultiplied: ImageArray, coverage: ImageArray) -> ImageArray:
    """Mirror the valid pixels across their boundary. A flat fill changes predictions more.

    Args:
        premultiplied: ``(H, W, 3)`` colors, multiplied by ``coverage / 255``.
        coverage: ``(H, W)`` fraction of valid pixels, from 0 to 255.
    """
    if coverage.min() == 255:
        return premultiplied
    is_known = coverage >= min(_MIN_COVERAGE, coverage.max())
    colors = (
        premultiplied[is_known] * (255 / np.maximum(coverage[is_known], np.float32(1)))[:, None]
    )
    # Labels number the known pixels in row-major order from 1, and give the nearest one elsewhere.
    _, labels = cv2.distanceTransformWithLabels(
        (~is_known).astype(np.uint8), cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL
    )
    nearest_indices = labels.astype(np.intp) - 1
    positions = np.indices(is_known.shape)
    mirrored = 2 * np.array(np.nonzero(is_known))[:, nearest_indices] - positions
    source_indices = nearest_indices.take(np.ravel_multi_index(mirrored, is_known.shape, "clip"))
    return np.asarray(colors.round().clip(0, 255), np.uint8).take(source_indices, 0)
