"""Conversion of decoded frames to RGB as a player displays them."""

import struct
import threading
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Self

import av.filter
import numpy as np
from av.video.reformatter import Colorspace, VideoReformatter

from uw_d2.structures.types import ImageArray, Size

_UNSPECIFIED_COLORSPACE = 2
_MAX_SD_HEIGHT, _MIN_HD_WIDTH = 576, 1280
_MAX_PIXEL_ASPECT = 8
_PARITY_BY_FIELD_ORDER = {2: "tff", 3: "bff"}
"""By FFmpeg's ``AVFieldOrder``. For any other value, each frame's flag is used."""


class _ReformatterCache(threading.local):
    """A reformatter is not thread-safe, and creating one takes longer than converting a frame."""

    def __init__(self) -> None:
        self.by_size: defaultdict[Size, VideoReformatter] = defaultdict(VideoReformatter)


_reformatters = _ReformatterCache()


@dataclass(frozen=True)
class DisplayTransform:
    """The geometry and color tags of a video stream.

    Args:
        pixel_aspect: The width of a stored pixel divided by its height.
        is_transposed: Whether stored rows are displayed as columns.
        flipped_axes: The axes that are reversed after transposing: 0 for rows, 1 for columns.
        color_tags: FFmpeg's color primaries and transfer characteristic, which are not converted.
        field_parity: Which field of an interlaced frame is first: ``tff``, ``bff`` or ``auto``.
    """

    pixel_aspect: float
    is_transposed: bool
    flipped_axes: tuple[int, ...]
    color_tags: tuple[int, int]
    field_parity: str

    @classmethod
    def from_stream(cls, stream: Any, first_frame: Any) -> Self:
        """Read the pixel aspect of ``stream`` and the display matrix of its ``first_frame``."""
        # Raw DV has no stream header, and its demuxer may have probed a damaged frame last.
        is_dv = stream.container.format.name == "dv"
        container_aspect = None if is_dv else stream.sample_aspect_ratio
        aspect = float(container_aspect or stream.cctx.sample_aspect_ratio or 1)
        # A stored (x, y) is displayed at (a x + c y, b x + d y).
        a, b, c, d = 1, 0, 0, 1
        if (matrix := first_frame.side_data.get("DISPLAYMATRIX")) is not None:
            a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
        is_transposed = abs(b) > abs(a)
        signs = (b, c) if is_transposed else (d, a)
        return cls(
            aspect if 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT else 1,
            is_transposed,
            tuple(axis for axis, sign in enumerate(signs) if sign < 0),
            (first_frame.color_primaries, first_frame.color_trc),
            _PARITY_BY_FIELD_ORDER.get(stream.cctx.field_order, "auto"),
        )

    def get_size(self, frame: Any) -> Size:
        """Return the displayed height and width of ``frame``, in square pixels."""
        return self._transpose_size((frame.height, max(round(frame.width * self.pixel_aspect), 1)))

    def convert_frame(self, frame: Any, size: Size) -> ImageArray:
        """Return ``frame`` as displayed, as uint8 ``(H, W, 3)`` RGB resized to ``size``."""
        height, width = self._transpose_size(size)
        rgb = (
            _reformatters.by_size[height, width]
            .reformat(
                *(frame, width, height, "rgb24"),
                src_colorspace=Colorspace.ITU709 if _is_untagged_hd(frame) else None,
                src_color_range=frame.color_range,
                threads=1,
            )
            .to_ndarray()
        )
        transposed = rgb.swapaxes(0, 1) if self.is_transposed else rgb
        return np.ascontiguousarray(np.flip(transposed, self.flipped_axes), np.uint8)

    def deinterlace_frame(
        self, previous_frame: Any | None, frame: Any, next_frame: Any | None
    ) -> Any:
        """Return ``frame`` at the time of its first field, with the other field interpolated.

        Args:
            previous_frame: The frame before it, if any. Static regions keep their full resolution
                where both neighbors are given.
            frame: An interlaced frame.
            next_frame: The frame after it, if any.
        """
        graph = av.filter.Graph()
        graph.threads = 1
        source = graph.add_buffer(
            width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
        )
        deinterlacer = graph.add("bwdif", mode="send_frame", parity=self.field_parity)
        graph.link_nodes(source, deinterlacer, graph.add("buffersink"))
        graph.configure()
        outputs_to_skip = 0
        for neighbor in (previous_frame, frame, next_frame):
            if neighbor is not None and _get_layout(neighbor) == _get_layout(frame):
                graph.push(neighbor)
                outputs_to_skip += neighbor is previous_frame
        graph.push(None)
        for _ in range(outputs_to_skip):
            graph.vpull()
        output = graph.vpull()
        output.colorspace, output.color_range = frame.colorspace, frame.color_range
        return output

    def _transpose_size(self, size: Size) -> Size:
        return (size[1], size[0]) if self.is_transposed else size


def _get_layout(frame: Any) -> tuple[int, int, str]:
    return frame.height, frame.width, frame.format.name


def _is_untagged_hd(frame: Any) -> bool:
    """Players assume BT.709 for these frames, where FFmpeg's scaler would assume BT.601."""
    short_edge, long_edge = sorted((frame.height, frame.width))
    is_hd = short_edge > _MAX_SD_HEIGHT or long_edge >= _MIN_HD_WIDTH
    return is_hd and frame.colorspace == _UNSPECIFIED_COLORSPACE and not frame.format.is_rgb
