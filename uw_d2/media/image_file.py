"""Opening image files with Pillow, within the supported formats and the size limit."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from PIL import Image, TiffImagePlugin, UnidentifiedImageError
from PIL.ImageFile import ImageFile

from uw_d2.errors import UserError

MAX_PIXELS = 250_000_000
# Pillow's default limit would warn about survey mosaics well below MAX_PIXELS.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS

PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP")

# GDAL writes TIFF layouts that Pillow's table lacks: a 1-bit mask (photometric 4), and RGB as gray
# with two extra samples, which is its default for 16 bits.
for _byte_order, _raw_mode in ((b"II", "RGB;16L"), (b"MM", "RGB;16B")):
    TiffImagePlugin.OPEN_INFO[_byte_order, 4, (1,), 1, (1,), ()] = "1", "1"
    TiffImagePlugin.OPEN_INFO[_byte_order, 1, (1,), 1, (16, 16, 16), (0, 0)] = "RGB", _raw_mode
    TiffImagePlugin.OPEN_INFO[_byte_order, 1, (1,), 1, (8, 8, 8), (0, 0)] = "RGB", "RGB"


@contextmanager
def open_image(path: Path | str) -> Iterator[ImageFile]:
    """Open ``path`` with Pillow, within the supported formats and ``MAX_PIXELS``.

    Pillow decodes lazily, so errors in the ``with`` block also become a ``UserError`` that names
    ``path``. Do not write files in that block. The pixels are freed when it ends.
    """
    try:
        image = _open_supported_format(path)
        try:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
        finally:
            image.close()
    except UserError:
        raise
    except Image.DecompressionBombError:
        max_megapixels = MAX_PIXELS // 10**6
        raise UserError(
            f"{path}: exceeds {max_megapixels} megapixels. Split it into tiles."
        ) from None
    except FileNotFoundError:
        raise UserError(f"{path}: no such image.") from None
    except UnidentifiedImageError:
        raise UserError(
            f"{path}: not a JPEG, PNG, BMP, TIFF, WebP or HEIC image with gray or RGB pixels."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}).") from None


def _open_supported_format(path: Path | str) -> ImageFile:
    try:
        return Image.open(path, formats=PILLOW_FORMATS)
    except UnidentifiedImageError:
        _register_heif_plugin()
        return Image.open(path, formats=["HEIF"])


@cache
def _register_heif_plugin() -> None:
    import pi_heif  # Loading libheif would slow down the start of every command.

    pi_heif.register_heif_opener()
