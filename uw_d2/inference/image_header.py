"""What an image file states about its origin. No pixels are decoded."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from PIL import ExifTags, TiffImagePlugin

from uw_d2.errors import UserError
from uw_d2.media.image_io import open_image
from uw_d2.structures.types import Size

_GEOTIFF_TAGS = 33550, 33922, 34264
"""ModelPixelScale, ModelTiepoint and ModelTransformation."""
_BIGTIFF_VERSION = 43


@dataclass(frozen=True)
class ImageHeader:
    """The evidence on whether a file holds one camera image or a mosaic."""

    size: Size
    """Height and width as stored, before any EXIF orientation."""
    is_georeferenced: bool
    """By GeoTIFF tags or a sidecar file. A GPS position in EXIF is not georeferencing."""
    has_camera: bool
    """Whether EXIF names a camera's make or model."""
    software: str
    """The program that wrote the file, according to EXIF."""

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the header of the image at ``path``, or raise ``UserError``."""
        size, tags = _read_tiff_header(path) or _read_pillow_header(path)
        return cls(
            size,
            any(tag in tags for tag in _GEOTIFF_TAGS) or _has_georeferencing_sidecar(path),
            bool(tags.get(ExifTags.Base.Make) or tags.get(ExifTags.Base.Model)),
            str(tags.get(ExifTags.Base.Software, "")),
        )


def _read_tiff_header(path: Path) -> tuple[Size, Mapping[int, Any]] | None:
    """Unlike ``open_image``, accept any size and pixel format, since GDAL reads such mosaics."""
    try:
        with path.open("rb") as file:
            header = file.read(16)
            if header[:4] not in TiffImagePlugin.PREFIXES:
                return None
            tags = TiffImagePlugin.ImageFileDirectory_v2(
                header if header[2] == _BIGTIFF_VERSION else header[:8]
            )
            file.seek(tags.next)
            tags.load(file)
        return (int(tags[ExifTags.Base.ImageLength]), int(tags[ExifTags.Base.ImageWidth])), tags
    except (OSError, KeyError, TypeError, ValueError, struct.error) as error:
        raise UserError(f"{path}: cannot be read as an image ({error}).") from None


def _read_pillow_header(path: Path) -> tuple[Size, Mapping[int, Any]]:
    with open_image(path) as image:
        # Pillow would decode every pixel of a PNG to search for a trailing EXIF chunk.
        has_exif = image.format != "PNG" or "exif" in image.info
        return (image.height, image.width), dict(image.getexif()) if has_exif else {}


def _has_georeferencing_sidecar(path: Path) -> bool:
    """Search for a world file (``.tfw``, ``.tifw``, ``.wld``), or a transform in ``.aux.xml``."""
    suffix, auxiliary_path = path.suffix.lower(), Path(f"{path}.aux.xml")
    suffixes = f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld"
    return any(
        path.with_name(path.stem + x).is_file() for name in suffixes for x in (name, name.upper())
    ) or (auxiliary_path.is_file() and b"<GeoTransform>" in auxiliary_path.read_bytes())
