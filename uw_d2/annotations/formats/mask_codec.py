"""Decoding mask images to raw codes and class indices, and encoding indices as PNG."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from uw_d2.errors import UserError
from uw_d2.media.image_file import open_image
from uw_d2.media.image_io import read_image
from uw_d2.structures.dataset import IGNORE_LABEL, ClassMask, LabelEncoding
from uw_d2.structures.masks import find_run_starts
from uw_d2.structures.types import IGNORE_INDEX, ImageArray

IGNORE_COLOR = 0xE0E0C0
"""The color of ``IGNORE_INDEX`` in Pascal VOC's palette."""
_MAX_COLOR_DISTANCE = 48
"""The largest Euclidean RGB distance from a class's color that counts as blur or compression."""


@dataclass(frozen=True)
class MaskCodes:
    """A mask's ``(H, W)`` ``values``: packed colors if ``is_color``, else indices or levels."""

    values: NDArray[Any]
    is_color: bool = False
    palette: bytes = b""


def pack_color(red: Any, green: Any, blue: Any) -> Any:
    """Pack the 8-bit channels ``red``, ``green`` and ``blue`` as ``0xRRGGBB``."""
    return red << 16 | green << 8 | blue


def unpack_colors(codes: Any) -> NDArray[np.int64]:
    """Convert ``(...)`` ``0xRRGGBB`` ``codes`` to ``(..., 3)`` RGB."""
    return np.asarray(codes, np.int64)[..., None] >> [16, 8, 0] & 255


def format_color(code: int) -> str:
    """Format the ``0xRRGGBB`` ``code`` as ``"R,G,B"``."""
    return ",".join(map(str, unpack_colors(code)))


def get_voc_color(index: int) -> int:
    """Return Pascal VOC's packed color for ``index``, whose bits fill the channels from the MSB."""
    channels = (
        sum((index >> 3 * bit + channel & 1) << 7 - bit for bit in range(3)) for channel in range(3)
    )
    return int(pack_color(*channels))


def read_mask_codes(path: Path) -> MaskCodes:
    """Read the palette indices, gray levels or packed colors of ``path``, or raise UserError."""
    with open_image(path) as image:
        palette = bytes(image.getpalette() or ()) if image.mode == "P" else b""
        # PNG optimizers convert grayscale to a palette in arbitrary order, so use the levels.
        is_indexed = not palette[::3] == palette[1::3] == palette[2::3]
        # `read_image` would turn a GeoTIFF's no-data value, often the ignore index, into 0.
        is_gray = image.mode == "L" and not image.has_transparency_data
        if is_indexed or is_gray or image.mode.startswith("I"):
            return MaskCodes(np.asarray(ImageOps.exif_transpose(image)), palette=palette)
    rgb = read_image(path)
    if np.array_equal(rgb[..., 0], rgb[..., 1]) and np.array_equal(rgb[..., 0], rgb[..., 2]):
        return MaskCodes(rgb[..., 0])
    return MaskCodes(_pack_image(rgb), is_color=True)


def is_binary_mask(values: NDArray[Any], unique_count: int) -> bool:
    """Return whether the ``(H, W)`` ``values`` are black and white.

    Args:
        unique_count: The number of distinct values. Many gray levels are allowed if they occur
            only at edges, as after JPEG compression or antialiasing.
    """
    is_gray = (values > 0) & (values < (65535 if values.max() > 255 else 255))
    if not is_gray.any():
        return True
    return unique_count > 8 and not _erode_edges((values > 32) & (values < 224)).any()


def get_class_index(name: str, classes: Sequence[str], source: Path) -> int:
    """Return the index of ``name`` in ``classes``, or ``IGNORE_INDEX`` for ``IGNORE_LABEL``.

    Any other name raises a ``UserError`` about the file ``source``.
    """
    if name == IGNORE_LABEL:
        return IGNORE_INDEX
    if name not in classes:
        raise UserError(f"{source}: has the class {name!r}, expected one of {list(classes)}.")
    return classes.index(name)


def decode_class_mask(mask: ClassMask, classes: Sequence[str]) -> ImageArray:
    """Decode ``mask`` to ``(H, W)`` uint8 indices into ``classes``, or ``IGNORE_INDEX``.

    Raises ``UserError`` if the file is unreadable or has a value without a class.
    """
    encoding = mask.encoding
    indices = [get_class_index(name, classes, mask.path) for name in encoding.names]
    index_by_code = dict(zip(encoding.codes, indices, strict=True))
    if encoding.coding == "color":
        values = _pack_image(read_image(mask.path))
        if _has_ignore_color(values):
            index_by_code = {IGNORE_COLOR: IGNORE_INDEX, **index_by_code}
    else:
        values = _read_index_values(mask.path, encoding)
        index_by_code = {IGNORE_INDEX: IGNORE_INDEX, **index_by_code}

    # Masks are long runs of few values, so each unique value is looked up only once.
    flattened = values.ravel()
    run_starts = find_run_starts(flattened)
    codes, inverse = np.unique(flattened[run_starts], return_inverse=True)
    run_lengths = np.diff(run_starts, append=flattened.size)

    def expand_runs(value_per_code: NDArray[Any]) -> NDArray[Any]:
        return np.repeat(value_per_code[inverse], run_lengths).reshape(values.shape)

    if encoding.coding == "color":
        codes, distances = _find_nearest_colors(codes, list(index_by_code))
        if distances.max() > _MAX_COLOR_DISTANCE:
            unknown_colors = values[_erode_edges(expand_runs(distances > _MAX_COLOR_DISTANCE))]
            if unknown_colors.size:
                raise UserError(
                    f"{mask.path}: no class has the color {format_color(unknown_colors[0])}. "
                    "Add it to labelmap.txt."
                )
    elif unknown_codes := set(codes.tolist()) - index_by_code.keys():
        raise UserError(
            f"{mask.path}: no class has the index {max(unknown_codes)}. Add it to the class "
            "list. A list without indices starts at 0, which is usually `background`."
        )
    return expand_runs(np.array([index_by_code[code] for code in codes.tolist()], np.uint8))


def encode_indices(indices: NDArray[Any]) -> bytes:
    """Encode ``(H, W)`` ``indices`` as PNG: uint8 with VOC's palette, uint16 as grayscale."""
    image = Image.fromarray(indices)
    if indices.dtype == np.uint8:
        image.putpalette(_VOC_PALETTE)
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def _read_index_values(path: Path, encoding: LabelEncoding) -> NDArray[Any]:
    codes = read_mask_codes(path)
    if codes.is_color:
        raise UserError(
            f"{path}: is an RGB mask, but the other masks store indices. Save it in their format."
        )
    length = min(len(codes.palette), len(encoding.palette), 3 * (int(codes.values.max()) + 1))
    if codes.palette[:length] != encoding.palette[:length]:
        raise UserError(
            f"{path}: its palette differs from the other masks', so its indices may denote other "
            "classes. List the colors in a labelmap.txt, with lines like `fish:255,255,0::`."
        )
    return (codes.values > 127).view(np.uint8) if encoding.coding == "binary" else codes.values


def _pack_image(rgb: ImageArray) -> NDArray[np.uint32]:
    return cv2.cvtColor(rgb, cv2.COLOR_RGB2BGRA).view("<u4")[..., 0] & 0xFFFFFF


def _has_ignore_color(colors: NDArray[Any]) -> bool:
    """Count only exact matches: a blurred edge may be near ``IGNORE_COLOR``, but rarely equal."""
    return bool(np.count_nonzero(colors == IGNORE_COLOR) > 8)


def _find_nearest_colors(
    codes: NDArray[Any], class_codes: list[int]
) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the nearest of ``class_codes`` to each of ``codes``, and its RGB distance."""
    colors = unpack_colors(codes)
    nearest_codes, min_distances = np.zeros_like(codes), np.full(len(codes), np.inf)
    for code in class_codes:
        distances = np.linalg.norm(colors - unpack_colors(code), axis=1)
        nearest_codes[distances < min_distances] = code
        min_distances = np.minimum(min_distances, distances)
    return nearest_codes, min_distances


def _erode_edges(bitmap: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Keep only the interior of regions, which removes thin edge artifacts."""
    return np.asarray(cv2.erode(bitmap.view(np.uint8), np.ones((7, 7), np.uint8)), bool)


_VOC_PALETTE = unpack_colors(list(map(get_voc_color, range(256)))).astype(np.uint8).tobytes()
