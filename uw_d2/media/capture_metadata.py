"""When and where an image or a video was recorded, as its file states it."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from PIL import ExifTags

from uw_d2.media.image_file import open_image

_TIME_TAGS = ("com.apple.quicktime.creationdate", "creation_time")
_POSITION_TAGS = ("com.apple.quicktime.location.iso6709", "location", "location-eng")
_ISO_6709 = re.compile(r"([+-])(\d+)(\.\d+)?([+-])(\d+)(\.\d+)?")
_MIN_YEAR = 1980
"""Earlier times are the epochs of file formats (1904, 1970), written when no clock is set."""


class Position(NamedTuple):
    """WGS 84 coordinates in decimal degrees."""

    latitude: float
    longitude: float


@dataclass(frozen=True)
class CaptureMetadata:
    """Each field is ``None`` if the file has no valid value for it.

    Args:
        recording_time: The camera's clock. It is naive if the file states no UTC offset.
        position: The camera's GPS position.
    """

    recording_time: datetime | None = None
    position: Position | None = None


def read_image_metadata(path: Path) -> CaptureMetadata:
    """Return the EXIF time and GPS position of the image at ``path``."""
    with open_image(path) as image:
        exif = image.getexif()
        return CaptureMetadata(
            _parse_exif_time(exif.get_ifd(ExifTags.IFD.Exif)),
            _parse_exif_position(exif.get_ifd(ExifTags.IFD.GPSInfo)),
        )


def parse_video_tags(tags: Mapping[str, str]) -> CaptureMetadata:
    """Return the start time and the ISO 6709 position in the ``tags`` of a video container."""
    tags = {key.lower(): value for key, value in tags.items()}
    times = (_parse_iso_time(tags.get(key, "")) for key in _TIME_TAGS)
    positions = (_parse_iso_6709(tags.get(key, "")) for key in _POSITION_TAGS)
    return CaptureMetadata(next(filter(None, times), None), next(filter(None, positions), None))


def build_position(latitude: float, longitude: float) -> Position | None:
    """Return ``None`` if out of range, or for (0, 0), which receivers write without a fix."""
    is_valid = abs(latitude) <= 90 and abs(longitude) <= 180 and (latitude or longitude)
    return Position(latitude, longitude) if is_valid else None


def _parse_iso_time(text: str) -> datetime | None:
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time if time.year >= _MIN_YEAR else None
    return None


def _parse_iso_6709(text: str) -> Position | None:
    if not (match := _ISO_6709.match(text)):
        return None
    return build_position(
        _parse_iso_angle(match[1], match[2], match[3] or "", degree_digit_count=2),
        _parse_iso_angle(match[4], match[5], match[6] or "", degree_digit_count=3),
    )


def _parse_iso_angle(sign: str, digits: str, fraction: str, degree_digit_count: int) -> float:
    """Parse degrees, which two further ``digits`` extend by minutes, and four by seconds."""
    starts = range(degree_digit_count, len(digits), 2)
    parts = [digits[:degree_digit_count], *(digits[start : start + 2] for start in starts)]
    parts[-1] += fraction
    return _sum_sexagesimal(parts, is_negative=sign == "-")


def _parse_exif_time(tags: Mapping[int, Any]) -> datetime | None:
    time, subseconds, offset = (
        str(tags.get(ExifTags.Base[name], "")).strip("\0 ")
        for name in ("DateTimeOriginal", "SubsecTimeOriginal", "OffsetTimeOriginal")
    )
    time = re.sub(r"^(\d{4}):(\d\d):", r"\1-\2-", time) + f".{subseconds}" * subseconds.isdigit()
    return _parse_iso_time(time + offset) or _parse_iso_time(time)


def _parse_exif_position(tags: Mapping[int, Any]) -> Position | None:
    gps = ExifTags.GPS
    if tags.get(gps.GPSStatus) == "V":  # "Void": the receiver had no fix.
        return None
    with suppress(KeyError, TypeError, ValueError):
        return build_position(
            _sum_sexagesimal(tags[gps.GPSLatitude], tags[gps.GPSLatitudeRef][:1] == "S"),
            _sum_sexagesimal(tags[gps.GPSLongitude], tags[gps.GPSLongitudeRef][:1] == "W"),
        )
    return None


def _sum_sexagesimal(parts: Any, is_negative: bool) -> float:
    degrees = math.fsum(float(part) / 60**index for index, part in enumerate(parts))
    return -degrees if is_negative else degrees
