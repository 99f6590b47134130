"""Conversion of decoded images to arrays, with a mask of the pixels that hold data.

Images are converted in strips of rows, since each copy of a 250-megapixel image takes a gigabyte.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag
from PIL.TiffImagePlugin import TiffImageFile

from uw_d2.errors import UserError
from uw_d2.media.image_file import open_image
from uw_d2.structures.types import ImageArray

type ValidMask = NDArray[np.bool_]
"""``(H, W)``; false on transparent and no-data pixels."""

_STRIP_PIXEL_COUNT = 2**22
_GDAL_NODATA_TAG = 42113
_FULL_SIZE_MASK_TYPE = 4
"""The value of a TIFF page's ``NewSubfileType``."""


def decode_8_bit_image(image: Image.Image) -> tuple[ImageArray, ValidMask | None]:
    """Return ``image`` as EXIF-oriented ``(H, W, 3)`` RGB on black, and its valid pixels."""
    nodata_value = get_nodata_value(image)
    ImageOps.exif_transpose(image, in_place=True)
    rgb = np.empty((image.height, image.width, 3), np.uint8)
    has_mask = image.has_transparency_data or nodata_value is not None
    mask = np.ones(rgb.shape[:2], bool) if has_mask else None
    for rows, strip in iterate_strips(image):
        if mask is not None and nodata_value is not None:
            mask[rows] = (np.atleast_3d(np.asarray(strip))[..., :3] != nodata_value).any(2)
        if mask is not None and image.has_transparency_data:
            strip = strip.convert("RGBA")
            mask[rows] &= np.asarray(strip.getchannel("A")) > 0
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "black"), strip)
        rgb[rows] = np.asarray(strip if strip.mode == "RGB" else strip.convert("RGB"))
    if mask is not None and nodata_value:
        rgb *= mask[..., None]
    return rgb, mask


def read_gdal_mask(path: Path) -> ValidMask | None:
    """Return the mask that GDAL stores as a page of the TIFF at ``path``, or in ``NAME.msk``."""
    with open_image(path) as image:
        size = image.size
        # Pillow raises EOFError after the last page, and other errors for an unsupported one.
        with suppress(EOFError, SyntaxError, TypeError):
            for page_index in count(1):
                image.seek(page_index)
                is_mask = get_tiff_tag(image, Tag.NewSubfileType) == _FULL_SIZE_MASK_TYPE
                if is_mask and image.size == size:
                    return np.asarray(image.convert("L")) > 0
    if not (mask_path := path.with_name(f"{path.name}.msk")).is_file():
        return None
    with open_image(mask_path) as image:
        if image.size != size:
            raise UserError(f"{mask_path}: has the size {image.size}, expected {size}.")
        return np.asarray(image.convert("L")) > 0


def get_nodata_value(image: Image.Image) -> Any:
    """Return the sample value that marks a GeoTIFF's pixels without data, or ``None``."""
    text = get_tiff_tag(image, _GDAL_NODATA_TAG)
    return float(text) if text else None


def get_tiff_tag(image: Image.Image, tag: int) -> Any:
    """Return the value of ``tag``, or ``None`` if it is absent or ``image`` is not a TIFF."""
    return image.tag_v2.get(tag) if isinstance(image, TiffImageFile) else None


def iterate_strips(image: Image.Image) -> Iterator[tuple[slice, Image.Image]]:
    """Yield the row range and the pixels of each horizontal strip of ``image``."""
    for rows in iterate_row_slices(image.height, image.width):
        is_whole_image = rows == slice(0, image.height)
        yield rows, image if is_whole_image else image.crop((0, rows.start, image.width, rows.stop))


def iterate_row_slices(
    height: int, width: int, pixel_count: int = 0, row_multiple: int = 1
) -> Iterator[slice]:
    """Yield the row ranges that divide a ``height`` x ``width`` image into strips.

    Args:
        pixel_count: The approximate size of a strip. With 0, a few megapixels.
        row_multiple: Divides the height of every strip but the last.
    """
    row_count = max((pixel_count or _STRIP_PIXEL_COUNT) // (width * row_multiple), 1) * row_multiple
    return (slice(top, min(top + row_count, height)) for top in range(0, height, row_count))
