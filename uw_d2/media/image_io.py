"""Image I/O. Every supported file is decoded to 8-bit RGB with its EXIF orientation applied."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile

from uw_d2.errors import UserError
from uw_d2.media.bit_depth import has_16_bit_samples, read_16_bit_image
from uw_d2.media.image_file import PILLOW_FORMATS, open_image
from uw_d2.media.pixel_decoding import (
    ValidMask,
    decode_8_bit_image,
    get_nodata_value,
    read_gdal_mask,
)
from uw_d2.structures.types import ImageArray
from uw_d2.utils.file_io import write_bytes

HEIC_SUFFIXES = (".heic", ".heif")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp", *HEIC_SUFFIXES)
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".wmv", ".mxf", ".dv"),
    *(".mts", ".m2ts", ".m2t", ".ts", ".tod", ".mpg", ".mpeg", ".mod"),
)
"""Defined here, not in ``video_source``, so that importing them does not load FFmpeg."""

_MAX_EDGE_LENGTHS = {"JPEG": 65_500, "WEBP": 16_383}
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)
_PNG_EXIF_KEYS = {"exif", "Raw profile type exif", "xmp"}
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "JPEG": {"quality": 95, "subsampling": 0},
    "PNG": {"compress_level": 1},
    "WEBP": {"quality": 95},
}
# TIFF tags that describe the pixel layout of the source file, and so must not be copied.
_TIFF_LAYOUT_TAGS = {
    *(254, 256, 257, 258, 259, 262, 266, 273, 277, 278, 279, 280, 281, 284, 317, 320),
    *(322, 323, 324, 325, 330, 338, 339, 340, 341, 347, 530, 531, 532, 34675, 42113),
}


def read_image(path: Path | str, min_size: int | None = None) -> ImageArray:
    """Decode an image file and apply its EXIF orientation.

    A 16-bit file is scaled from the bit depth (8 to 16) that the images of its directory use.

    Args:
        path: A JPEG, PNG, BMP, TIFF, WebP or HEIC file.
        min_size: If set, a JPEG may be decoded faster at a reduced size, with neither its height
            nor its width below this number of pixels.

    Returns:
        A uint8 ``(H, W, 3)`` RGB array. Transparent and no-data pixels are black.

    Raises:
        UserError: The file is missing, corrupt, in another format or over 250 megapixels.
    """
    return read_image_and_valid_mask(path, min_size)[0]


def read_image_and_valid_mask(
    path: Path | str, min_size: int | None = None
) -> tuple[ImageArray, ValidMask | None]:
    """Return ``read_image(path, min_size)`` and a bool ``(H, W)`` mask of its valid pixels.

    Fully transparent pixels are invalid, as are those that a GeoTIFF's no-data value or mask marks.
    The mask is ``None`` if all pixels are valid.
    """
    path = Path(path)
    with open_image(path) as image:
        if image.mode == "F":
            raise ValueError("expected 8-bit or 16-bit integer pixels, got floating point")
        is_tiff = image.format == "TIFF"
        if min_size and image.format != "HEIF":
            image.draft(None, (min_size, min_size))
        rgb, mask = (
            read_16_bit_image(path) if has_16_bit_samples(image) else decode_8_bit_image(image)
        )
    if rgb.shape[2] == 1:
        rgb = rgb.repeat(3, axis=2)
    if is_tiff and (gdal_mask := read_gdal_mask(path)) is not None:
        rgb *= gdal_mask[..., None]
        mask = gdal_mask if mask is None else mask & gdal_mask
    return rgb, None if mask is None or mask.all() else mask


def is_video(path: Path) -> bool:
    """Return whether ``path`` has the suffix of a video file."""
    return path.suffix.lower() in VIDEO_SUFFIXES


def read_image_size(path: Path | str) -> tuple[int, int]:
    """Return the EXIF-oriented height and width of the image at ``path``, from its header."""
    with open_image(path) as image:
        width, height = image.size
        is_transposed = _may_have_exif_orientation(image) and (
            image.getexif().get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        )
        return (width, height) if is_transposed else (height, width)


def detect_image_suffix(path: Path) -> str:
    """Return the suffix of ``path`` if it is an image suffix, else that of the file's format."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        return path.suffix
    with open_image(path) as image:
        return ".jpg" if image.format in ("JPEG", "MPO") else f".{image.format}".lower()


def is_readable_by_detectron2(path: Path) -> bool:
    """Return whether Detectron2, which uses ``convert("RGB")``, decodes ``path`` correctly."""
    with open_image(path) as image:
        if image.format == "HEIF" or has_16_bit_samples(image) or image.has_transparency_data:
            return False
        return image.format != "TIFF" or (
            get_nodata_value(image) is None and read_gdal_mask(path) is None
        )


def encode_image(rgb: ImageArray, suffix: str, quality: int = 92) -> bytes:
    """Return the content of an image file.

    Args:
        rgb: A uint8 ``(H, W, 3)`` RGB or ``(H, W)`` grayscale array.
        suffix: The file suffix that selects the format, such as ``".png"``.
        quality: The quality of lossy formats, from 0 to 100.

    Raises:
        UserError: An edge is longer than the format allows.
    """
    buffer = io.BytesIO()
    image_format = Image.registered_extensions()[suffix.lower()]
    if max(rgb.shape[:2]) > (max_length := _MAX_EDGE_LENGTHS.get(image_format, 2**31)):
        raise UserError(
            f"An image of {rgb.shape[1]}x{rgb.shape[0]} pixels cannot be written as "
            f"{image_format}, which allows {max_length:,} per edge. Split it into tiles."
        )
    Image.fromarray(rgb).save(buffer, image_format, quality=quality, compress_level=1)
    return buffer.getvalue()


def decode_image(content: bytes) -> ImageArray:
    """Decode ``content`` from ``encode_image``. It is not validated as user input."""
    return np.array(Image.open(io.BytesIO(content), formats=PILLOW_FORMATS))


def write_image(path: Path, rgb: ImageArray) -> None:
    """Atomically write the uint8 array ``rgb`` to ``path``, in the format of its suffix."""
    write_bytes(path, encode_image(rgb, path.suffix))


def require_rgb(rgb: object) -> None:
    """Raise ``UserError`` unless ``rgb`` is a non-empty uint8 ``(H, W, 3)`` array."""
    if not isinstance(rgb, np.ndarray):
        raise UserError(f"Expected a uint8 array of H x W x 3 (RGB), got {type(rgb).__name__}.")
    if rgb.dtype != np.uint8 or rgb.ndim != 3 or rgb.shape[2] != 3 or not rgb.size:
        raise UserError(f"Expected a uint8 array of H x W x 3 (RGB), got {rgb.dtype} {rgb.shape}.")


def _may_have_exif_orientation(image: ImageFile) -> bool:
    if image.format == "PNG" and image.fp and _PNG_EXIF_KEYS.isdisjoint(image.info):
        # Pillow would decode every pixel to check for a trailing EXIF chunk.
        image.fp.seek(max(image.fp.seek(0, io.SEEK_END) - 2**17, 0))
        return b"exif" in image.fp.read().lower()
    return image.format != "TIFF"  # Pillow already applies the orientation to a TIFF's size.


def write_image_with_metadata(
    path: Path, rgb: ImageArray, source_path: Path, valid_mask: ValidMask | None = None
) -> None:
    """Write an image with the format, metadata and alpha channel of another file.

    Args:
        path: The output file. It is a JPEG if the source is HEIC, for which there is no encoder.
        rgb: An EXIF-oriented uint8 ``(H, W, 3)`` array. The output's orientation tag is reset.
        source_path: The file that ``rgb`` was derived from.
        valid_mask: The source's valid pixels, which become the alpha channel if it has none.
    """
    output_image = Image.fromarray(rgb)
    with open_image(source_path) as image:
        image_format = "JPEG" if image.format in ("MPO", "HEIF") else image.format or ""
        has_alpha = image.has_transparency_data and not has_16_bit_samples(image)
        options = _SAVE_OPTIONS.get(image_format, {}) | _extract_metadata(image, image_format)
        if has_alpha and image_format != "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
            alpha_image = image if image.mode == "RGBA" else image.convert("RGBA")
            output_image.putalpha(alpha_image.getchannel("A"))
        elif valid_mask is not None and image_format != "JPEG":
            output_image.putalpha(Image.fromarray(valid_mask))
        # Encode while the source is open, since Pillow reads a TIFF's EXIF lazily.
        buffer = io.BytesIO()
        output_image.save(buffer, image_format, **options)
    # Outside open_image, which would report a write error as an unreadable source.
    write_bytes(path, buffer.getvalue())


def _extract_metadata(image: Image.Image, image_format: str) -> dict[str, Any]:
    exif = image.getexif()
    if image_format == "TIFF":
        for tag in (_TIFF_LAYOUT_TAGS | {ExifTags.Base.Orientation}) & exif.keys():
            del exif[tag]
        metadata: dict[str, Any] = {"exif": exif, "icc_profile": image.info.get("icc_profile")}
    else:
        # Copy EXIF verbatim unless the orientation changes: MakerNote offsets break if it moves.
        if exif.get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        metadata = {key: image.info.get(key) for key in ("exif", "xmp", "dpi", "icc_profile")}
    if image.mode not in ("RGB", "RGBA", "P"):  # Its ICC profile does not describe RGB.
        del metadata["icc_profile"]
    return {key: value for key, value in metadata.items() if value}
