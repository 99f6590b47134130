"""Choosing between downscaling and tiling, from what image files state and never from content.

A 4K photo with the field of view of a training image must be downscaled. A mosaic of as many pixels
covers many such fields of view, and must be tiled at the scale of the training images.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from uw_d2.checkpoint.metadata import ModelMetadata
from uw_d2.errors import UserError, format_list
from uw_d2.inference.image_header import ImageHeader
from uw_d2.media.resize import compute_input_size
from uw_d2.structures.types import Size

MAX_SCALE = 4
_MAX_TRAINING_SIZE_RATIO = 1.7
"""Models are trained over about this range of scales, so tiling a smaller image does not help."""
_MIN_EDGE_LENGTH = 32
"""In pixels. A thinner image is below the networks' stride, and says nothing about its set."""

_MAX_FRAME_ASPECT_RATIO = 2.25
"""Just above 20:9, the widest format of phone cameras."""
_MAX_EXIF_PIXELS = 65_000_000
"""Editors copy a camera's EXIF to mosaics, so a larger image must also have a sensor's size."""
_MAX_WEB_LENGTH = 2048
_MAX_PHOTO_PIXELS = 28_000_000
_SENSOR_ASPECT_RATIOS, _ASPECT_RATIO_TOLERANCE = (8 / 7, 4 / 3, 3 / 2), 0.015
"""A mosaic may have any shape, so another one does not show that an image is a single photo."""
_MAX_CROP_FRACTION = 0.05
# fmt: off
_FRAME_SIZES = (
    # Video, and the wide formats of still cameras
    (2304, 1296), (2560, 1440), (2592, 1458), (2720, 1530), (2880, 1620), (3072, 1728),
    (3648, 2056), (3840, 2160), (4000, 1800), (4000, 2256), (4032, 1908), (4096, 2160),
    (4096, 2304), (4160, 2340), (4608, 2592), (4624, 2084), (4656, 2620), (4896, 2760),
    (5120, 2700), (5184, 2920), (5312, 2988), (5472, 3080), (5568, 3132), (5760, 3240),
    (6016, 3384), (6144, 3240), (6144, 3456), (6240, 3512), (7680, 4320), (8192, 4320),
    # Sensors above _MAX_PHOTO_PIXELS
    (6560, 4928), (6720, 4480), (7008, 4672), (7360, 4912), (7728, 5152), (7952, 5304),
    (8064, 6048), (8280, 6208), (8368, 5584), (8688, 5792), (9248, 6944), (9536, 6336),
    (10368, 7776), (11664, 8750), (12032, 9024), (14204, 10652), (16384, 12288),
)
# fmt: on
"""Long and short edge, in pixels. Sizes up to ``_MAX_CROP_FRACTION`` below an entry match it."""

_STITCHERS = re.compile(
    r"agisoft|metashape|photoscan|pix4d|\bodm\b|opendronemap|realitycapture|realityscan|hugin"
    r"|ptgui|autopano|autostitch|microsoft ice",
    re.IGNORECASE,
)


class ScaleReason(StrEnum):
    """The evidence for a scale, as tables state it."""

    REQUESTED = "requested"
    VIDEO = "video frame"
    GEOREFERENCED = "georeferenced"
    CAMERA_EXIF = "camera EXIF"
    CAMERA_SIZE = "camera image size"
    TRAINING_SIZE = "training image size"


@dataclass(frozen=True)
class ScaleChoice:
    """The scale of a set of images, and the reason for it."""

    value: float
    """For ``with_scale``: input pixels per image pixel, or 0 to resize as in training."""
    reason: str
    """A ``ScaleReason`` value."""
    undecided: Mapping[Path, str] = field(default_factory=dict)
    """The images that ``value`` does not apply to, each with an error message that names it."""


def choose_scale(
    metadata: ModelMetadata,
    image_paths: Iterable[Path],
    requested_scale: float | None = None,
    *,
    allow_undecided: bool = False,
) -> ScaleChoice:
    """Choose one scale for a set of images, from their headers.

    Georeferenced images are tiled at the scale of the training images. Single camera images,
    recognized by their EXIF or their size, are resized as in training.

    Args:
        metadata: The model's metadata, which gives the size of its training images.
        image_paths: The images of the set. Unreadable ones do not affect the choice.
        requested_scale: The user's scale, which overrides the rule.
        allow_undecided: If the choice fits at least half of the images, return the others in
            ``undecided`` instead of raising. The caller must skip and report them.

    Raises:
        UserError: ``requested_scale`` is out of range, or the files do not determine the scale.
    """
    if requested_scale is not None:
        validate_scale(requested_scale)
        return ScaleChoice(requested_scale, ScaleReason.REQUESTED.value)
    reasons, sizes = {}, {}
    for path in image_paths:
        try:
            header = ImageHeader.read(path)
        except UserError:
            continue  # The caller reports it when it reads the pixels.
        sizes[path], reasons[path] = header.size, _classify_image(metadata, header)
    found = list(reasons.values())
    photo_count = found.count(ScaleReason.CAMERA_EXIF) + found.count(ScaleReason.CAMERA_SIZE)
    if found.count(ScaleReason.GEOREFERENCED) > photo_count:
        value, accepted = get_training_scale(metadata), [ScaleReason.GEOREFERENCED]
    else:
        value, accepted = 0.0, [ScaleReason.CAMERA_SIZE, ScaleReason.CAMERA_EXIF]
    accepted.append(ScaleReason.TRAINING_SIZE)
    causes = {
        path: f"{path}: {_describe_cause(sizes[path], reason)}."
        for path, reason in reasons.items()
        if reason not in accepted
    }
    hint = _format_hint(metadata, "--scale ")
    if causes and (not allow_undecided or 2 * len(causes) > len(reasons)):
        raise UserError(f"Cannot determine the scale. {hint}{format_list([*causes.values()], 5)}")
    reason = next((x for x in accepted if x in found), ScaleReason.TRAINING_SIZE)
    undecided = {path: f"{cause} Process it separately. {hint}" for path, cause in causes.items()}
    return ScaleChoice(value, reason.value, undecided)


def choose_video_scale(requested_scale: float | None = None) -> ScaleChoice:
    """Return ``requested_scale`` if it is given, else 0: a video frame is never a mosaic."""
    if requested_scale is None:
        return ScaleChoice(0.0, ScaleReason.VIDEO.value)
    validate_scale(requested_scale)
    return ScaleChoice(requested_scale, ScaleReason.REQUESTED.value)


def require_single_frame(metadata: ModelMetadata, size: Size) -> None:
    """Raise ``UserError`` unless an array of ``size`` (height, width) needs no explicit scale."""
    if not (_has_training_size(metadata, size) or _has_camera_size(size)):
        raise UserError(
            f"Cannot determine the scale: {_describe_cause(size, None)}. "
            f"{_format_hint(metadata, 'scale=')}"
        )


def get_training_scale(metadata: ModelMetadata) -> float:
    """Return the factor that the training images were resized by, up to ``MAX_SCALE``."""
    return min(float(metadata.config["INPUT"]["PHOTO_SCALE"]), MAX_SCALE)


def validate_scale(scale: float | None) -> None:
    """Raise ``UserError`` unless ``scale`` is ``None`` or from 0 to ``MAX_SCALE``."""
    if scale is not None and not 0 <= scale <= MAX_SCALE:
        raise UserError(f"scale is {scale}, but must be from 0 to {MAX_SCALE}.")


def _classify_image(metadata: ModelMetadata, header: ImageHeader) -> ScaleReason | None:
    """Return the evidence for an image's scale, or ``None`` if it may be a photo or a mosaic."""
    size = header.size
    if header.is_georeferenced:
        return ScaleReason.GEOREFERENCED
    if _has_training_size(metadata, size):
        return ScaleReason.TRAINING_SIZE
    if max(size) > _MAX_FRAME_ASPECT_RATIO * min(size) or _STITCHERS.search(header.software):
        return None
    if header.has_camera and size[0] * size[1] <= _MAX_EXIF_PIXELS:
        return ScaleReason.CAMERA_EXIF
    return ScaleReason.CAMERA_SIZE if _has_camera_size(size) else None


def _has_training_size(metadata: ModelMetadata, size: Size) -> bool:
    if min(size) < _MIN_EDGE_LENGTH:
        return True
    config = metadata.config["INPUT"]
    input_size = compute_input_size(size, config["MIN_SIZE_TEST"], config["MAX_SIZE_TEST"])
    size_ratio = get_training_scale(metadata) * max(size) / max(input_size)
    return size_ratio < _MAX_TRAINING_SIZE_RATIO


def _has_camera_size(size: Size) -> bool:
    short, long = sorted(size)
    min_fraction = 1 - _MAX_CROP_FRACTION
    has_sensor_shape = any(
        abs(long / short / ratio - 1) <= _ASPECT_RATIO_TOLERANCE for ratio in _SENSOR_ASPECT_RATIOS
    )
    return (
        (long <= _MAX_WEB_LENGTH and long <= _MAX_FRAME_ASPECT_RATIO * short)
        or (long * short <= _MAX_PHOTO_PIXELS and has_sensor_shape)
        or any(
            min_fraction <= long / frame_long <= 1 and min_fraction <= short / frame_short <= 1
            for frame_long, frame_short in _FRAME_SIZES
        )
    )


def _describe_cause(size: Size, reason: ScaleReason | None) -> str:
    if reason is None:
        return f"an image of {size[1]}x{size[0]} pixels may be one photo or a mosaic"
    if reason is ScaleReason.GEOREFERENCED:
        return "a georeferenced mosaic, in a set of single photos"
    return "a single photo, in a set of georeferenced mosaics"


def _format_hint(metadata: ModelMetadata, option: str) -> str:
    return (
        f"Pass {option}0 for single photos, or {option}{get_training_scale(metadata):.3g} for "
        "mosaics in which objects are as many pixels long as in the training images (half of that "
        "value if they are twice as long)."
    )
