"""Synthetic videos with known ground truth: a camera with jitter pans over an image."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.types import ImageArray, Size
from uw_d2.utils.file_io import atomic_path

_BT601 = 6


def build_camera_path(
    max_offset: Size, frame_count: int, jitter: float, seed: int
) -> NDArray[np.int_]:
    """Return the ``(frame_count, 2)`` XY offsets of a pan from left to right.

    Args:
        max_offset: The background's height and width minus the frame's, in pixels.
        frame_count: The number of frames.
        jitter: Standard deviation in pixels of the noise that is added to 40% of the offsets.
        seed: The seed of that noise.
    """
    rng, (max_y, max_x) = np.random.default_rng(seed), max_offset
    noise = rng.normal(0, jitter, (frame_count, 2)) * (rng.random((frame_count, 1)) < 0.4)
    line = np.column_stack([np.linspace(0, max_x, frame_count), np.full(frame_count, max_y / 2)])
    offsets = line + noise
    offsets[[0, -1], 0] = 0, max_x
    return offsets.clip(0, (max_x, max_y)).round().astype(int)


def render_frames(
    background: ImageArray, offsets: NDArray[np.int_], crop_size: Size, zoom: int = 1
) -> Iterator[ImageArray]:
    """Yield the ``crop_size`` crops of ``background`` at XY ``offsets``, upsampled by ``zoom``."""
    for left, top in offsets:
        crop = background[top : top + crop_size[0], left : left + crop_size[1]]
        yield np.asarray(cv2.resize(crop, None, fx=zoom, fy=zoom), np.uint8)


def write_video(path: Path, frames: Iterable[ImageArray], frame_rate: int) -> None:
    """Encode RGB ``frames`` to ``path`` as H.264, at ``frame_rate`` frames per second.

    There is a key frame every two seconds, as in a camera's files.
    """
    options = {"crf": "18", "preset": "veryfast", "g": str(2 * frame_rate)}
    with (
        atomic_path(path) as temporary_path,
        av.open(f"file:{temporary_path}", "w", "mp4") as container,
    ):
        stream = container.add_stream("libx264", frame_rate, options)
        assert isinstance(stream, av.VideoStream)
        for index, frame in enumerate(frames):
            if not index:
                stream.cctx.height, stream.cctx.width = frame.shape[:2]
                stream.cctx.colorspace = _BT601  # The matrix with which PyAV converts RGB.
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
