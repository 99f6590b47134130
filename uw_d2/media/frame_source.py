"""The frames that every command processes, and the source of those that are image files.

``VideoSource`` is in ``video_source``, so that commands on images do not load FFmpeg.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from uw_d2.errors import UserError
from uw_d2.media.capture_metadata import CaptureMetadata, read_image_metadata
from uw_d2.media.image_io import read_image_and_valid_mask, read_image_size
from uw_d2.media.pixel_decoding import ValidMask
from uw_d2.media.resize import resize_class_map, resize_image
from uw_d2.structures.types import ImageArray, Size
from uw_d2.utils.paths import sort_naturally
from uw_d2.utils.progress import track_progress


@dataclass(frozen=True)
class SourceFrame:
    """A sampled video frame or an image. Its pixels can be loaded later, on any thread.

    Args:
        number: The zero-based index of the sampling interval or of the image, as DIVE counts.
        size: The height and width as displayed, in square pixels.
        path: The image file, or the video file that contains the frame.
        time: Seconds since the first frame of the video; ``None`` for an image.
    """

    number: int
    size: Size
    path: Path
    time: float | None
    _load_image: Callable[[Size], ImageArray] = field(repr=False)
    _load_valid_mask: Callable[[], ValidMask | None] = field(repr=False, default=lambda: None)

    @property
    def image_path(self) -> Path | None:
        """``path`` for an image, and ``None`` for a video frame."""
        return self.path if self.time is None else None

    def load_image(self, size: Size | None = None) -> ImageArray:
        """Return uint8 ``(H, W, 3)`` RGB at ``size``, with invalid pixels black.

        The array may be shared between calls, so copy it before modifying it.
        """
        return self._load_image(size or self.size)

    def load_valid_mask(self, size: Size | None = None) -> ValidMask | None:
        """Return a bool ``(H, W)`` array at ``size`` that is false on transparent and no-data
        pixels, or ``None`` if all pixels are valid."""
        mask = self._load_valid_mask()
        if mask is None or size in (None, mask.shape):
            return mask
        return resize_class_map(mask.view(np.uint8), size or self.size).astype(bool)


class ImageSource:
    """A set of images, numbered in natural order (``img2`` before ``img10``), as DIVE does.

    Attributes:
        files: The images. A frame's number is its index here.
        failures: The error message of each image that ``iterate_frames`` skipped, by number.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self.files = tuple(sort_naturally(files))
        self.failures: dict[int, str] = {}

    def iterate_frames(self, first_number: int = 0) -> Iterator[SourceFrame]:
        """Yield the decoded images from ``first_number`` on. An unreadable one keeps its number."""
        for number in track_progress(range(first_number, len(self.files)), "Images"):
            try:
                frame = self.read_frame(number)
                frame.load_image()
            except UserError as error:
                self.failures[number] = str(error)
            else:
                yield frame

    def read_frame(self, number: int) -> SourceFrame:
        """Return image ``number``. Only its header is read until its pixels are loaded.

        Raises:
            UserError: The header is unreadable. The frame's methods raise it for corrupt pixels.
        """
        path = self.files[number]
        decode_image = cache(partial(read_image_and_valid_mask, path))
        return SourceFrame(
            number,
            read_image_size(path),
            path,
            None,
            lambda size: resize_image(decode_image()[0], size),
            lambda: decode_image()[1],
        )

    def read_metadata(self, number: int) -> CaptureMetadata:
        """Return the EXIF time and GPS position of image ``number``."""
        return read_image_metadata(self.files[number])
