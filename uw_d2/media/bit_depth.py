"""16-bit PNG and TIFF: their samples, and how many of the 16 bits a set of images uses.

Cameras store 10, 12 or 14 bits in the low bits of such files, and nothing in the file says so. A
dark image has small values too, so the depth is inferred from all the images of a directory.
"""

import os
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ImageOps
from PIL.ExifTags import Base as Tag
from PIL.ImageFile import ImageFile
from PIL.TiffImagePlugin import TiffImageFile

from uw_d2.errors import UserError
from uw_d2.media.image_file import open_image
from uw_d2.media.pixel_decoding import (
    ValidMask,
    get_nodata_value,
    get_tiff_tag,
    iterate_row_slices,
    iterate_strips,
    read_gdal_mask,
)

_BIT_DEPTHS = (8, 10, 12, 14, 16)
_SUFFIXES = {"PNG": (".png",), "TIFF": (".tif", ".tiff")}
_MAX_SCANNED_BYTES = 2**28
_MIN_SCANNED_FILE_COUNT, _MAX_SCANNED_FILE_COUNT = 8, 500
_scan_lock = threading.Lock()


def has_16_bit_samples(image: ImageFile) -> bool:
    """Return whether ``image``, which must not be loaded yet, has over 8 bits per sample."""
    if image.format == "PNG":
        return ";16" in str(image.tile[0].args)
    bit_counts = get_tiff_tag(image, Tag.BitsPerSample) or (1,)
    return image.mode.startswith(("I", "RGB")) and max(bit_counts) > 8


def find_directory_bit_depth(path: Path) -> int:
    """Return the bit depth that the images beside ``path`` need, or 8 if it is an 8-bit image.

    Only other 16-bit files count that have the format of ``path``, and are also gray or also RGB.
    A large directory is represented by evenly spaced files.
    """
    with open_image(path) as image:
        suffixes = _SUFFIXES.get(image.format or "")
        if not suffixes or not has_16_bit_samples(image):
            return 8
        is_gray = image.mode.startswith("I")
    path, bit_depth = path.absolute(), 8
    with _scan_lock, suppress(OSError):
        for other_path in _select_files(path.parent, suffixes, path.parent.stat().st_mtime_ns):
            if other_path != path and bit_depth < 16:
                status = other_path.stat()
                version = status.st_size, status.st_mtime_ns
                bit_depth = max(bit_depth, _measure_bit_depth(other_path, is_gray, version))
    return bit_depth


def read_16_bit_image(path: Path) -> tuple[NDArray[np.uint8], ValidMask | None]:
    """Read ``path`` at the bit depth of its directory, or at its own if that is higher.

    Returns:
        The most significant 8 bits of each sample as ``(H, W, C)``, with 1 or 3 channels, and the
        mask from its transparency, no-data value and GDAL mask.
    """
    directory_bit_depth = find_directory_bit_depth(path)
    samples, mask = _read_samples(path, directory_bit_depth)
    samples >>= max(directory_bit_depth, _compute_bit_depth(samples)) - 8
    return samples.astype(np.uint8), mask


@lru_cache(maxsize=1024)
def _select_files(directory: Path, suffixes: tuple[str, ...], version: int) -> list[Path]:
    file_sizes = {
        entry.name: entry.stat().st_size
        for entry in os.scandir(directory)
        if entry.name.lower().endswith(suffixes) and entry.name[0] != "." and entry.is_file()
    }
    names = sorted(file_sizes)
    count = len(names) * _MAX_SCANNED_BYTES // max(sum(file_sizes.values()), 1)
    count = min(max(count, _MIN_SCANNED_FILE_COUNT), _MAX_SCANNED_FILE_COUNT, len(names))
    return [directory / names[index] for index in np.linspace(0, len(names) - 1, count, dtype=int)]


@lru_cache(maxsize=2**16)
def _measure_bit_depth(path: Path, is_gray: bool, version: tuple[int, int]) -> int:
    with suppress(UserError):  # The error is reported when that file is processed.
        with open_image(path) as image:
            if not has_16_bit_samples(image) or image.mode.startswith("I") != is_gray:
                return 8
        return _compute_bit_depth(_read_samples(path)[0])
    return 8


def _compute_bit_depth(samples: NDArray[np.uint16]) -> int:
    bit_count = int(samples.max()).bit_length()
    return next(bit_depth for bit_depth in _BIT_DEPTHS if bit_depth >= bit_count)


def _read_samples(
    path: Path, min_bit_depth: int = 8
) -> tuple[NDArray[np.uint16], ValidMask | None]:
    """Return ``(H, W, C)`` samples, which are 0 where the mask is false, and that mask.

    The low byte of RGB samples is left 0 in a file of 16 bits without a mask, which discards it.
    """
    with open_image(path) as image:
        nodata_value = get_nodata_value(image)
        if image.format == "PNG":
            nodata_value = image.info.get("transparency")
        is_gray, is_tiff = image.mode.startswith("I"), image.format == "TIFF"
        if not is_gray:
            _select_bytes(image, is_low_byte=False)
        ImageOps.exif_transpose(image, in_place=True)
        samples = np.empty((image.height, image.width, 1 if is_gray else 3), np.uint16)
        mask = np.empty(samples.shape[:2], bool) if image.mode == "RGBA" else None
        for rows, strip in iterate_strips(image):
            pixels = np.atleast_3d(np.asarray(strip))
            samples[rows] = pixels.clip(0, 65535) if is_gray else pixels[..., :3]
            if mask is not None:
                mask[rows] = pixels[..., 3] > 0
    gdal_mask = read_gdal_mask(path) if is_tiff else None
    if not is_gray:
        samples <<= 8
        # Invalid pixels may have any value, so they must not decide the bit depth.
        has_mask = nodata_value is not None or mask is not None or gdal_mask is not None
        if has_mask or max(min_bit_depth, _compute_bit_depth(samples)) < 16:
            _add_low_bytes(path, samples, mask)
    if gdal_mask is not None:
        mask = gdal_mask if mask is None else mask & gdal_mask
    if nodata_value is not None:
        mask = np.ones(samples.shape[:2], bool) if mask is None else mask
        for rows in iterate_row_slices(*mask.shape):
            mask[rows] &= (samples[rows] != nodata_value).any(2)
    if mask is not None:
        samples *= mask[..., None]
    return samples, mask


def _add_low_bytes(path: Path, samples: NDArray[np.uint16], alpha_mask: ValidMask | None) -> None:
    with open_image(path) as image:
        is_gray_with_alpha = image.tile[0].args == "LA;16B"
        _select_bytes(image, is_low_byte=True)
        ImageOps.exif_transpose(image, in_place=True)
        for rows, strip in iterate_strips(image):
            pixels = np.asarray(strip)
            samples[rows] |= pixels[..., slice(1, 2) if is_gray_with_alpha else slice(3)]
            if alpha_mask is not None:
                alpha_mask[rows] |= pixels[..., 3] > 0


def _select_bytes(image: ImageFile, is_low_byte: bool) -> None:
    """Make the unloaded RGB ``image`` decode to the high or the low byte of each sample.

    Pillow has no 16-bit RGB mode, and keeps the high byte. With the opposite byte order in the raw
    mode, it keeps the low byte.
    """
    if image.format == "PNG":
        raw_mode = str(image.tile[0].args)
        low_byte_mode = "RGBA" if raw_mode == "LA;16B" else raw_mode.replace(";16B", ";16L")
        image.tile = [image.tile[0]._replace(args=low_byte_mode if is_low_byte else raw_mode)]
        return
    assert isinstance(image, TiffImageFile)
    is_compressed = image.tile[0].codec_name == "libtiff"
    if is_low_byte and is_compressed and image.tag_v2.get(Tag.PlanarConfiguration) == 2:
        raise ValueError(
            "compressed 16-bit bands are stored separately; "
            "convert it with `gdal_translate -co INTERLEAVE=PIXEL`"
        )
    # libtiff returns native byte order.
    is_big_endian = sys.byteorder == "big" if is_compressed else image.tag_v2.prefix == b"MM"
    byte_order = "B" if is_big_endian != is_low_byte else "L"
    for index, tile in enumerate(image.tile):
        assert isinstance(tile.args, tuple)
        raw_mode = f"{tile.args[0].partition(';')[0]};16{byte_order}"
        image.tile[index] = tile._replace(args=(raw_mode, *tile.args[1:]))
