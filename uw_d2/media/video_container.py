"""Opening video containers with FFmpeg, and checks of their structure."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import av
import av.logging

from uw_d2.errors import UserError

MPEG_FORMATS = ("mpegts", "mpeg")
"""Transport and program streams. They have no index or duration, and their clock may restart."""

# No playlist formats: a playlist with a video's suffix would make FFmpeg open other files and URLs.
_OPEN_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,asf,mxf,flv,dv",
    "protocol_whitelist": "file",
    # Reads AVI through its index. Otherwise a lost chunk shifts the times of all later frames.
    "fflags": "+sortdts",
}
_DV_NTSC_FRAME_SIZE, _DV_PAL_FRAME_SIZE = 120_000, 144_000
_ASF_FILE_PROPERTIES_ID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_MAX_ASF_HEADER_BYTES = 2**20
_SYNC_BYTE_OFFSETS = {188: 0, 192: 4, 204: 0}
"""By the size of a transport packet, in bytes."""
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MXF_RANDOM_INDEX_KEY = bytes.fromhex("060e2b34020501010d01020101110100")
_MAX_CONSECUTIVE_READ_ERRORS = 1000


@contextmanager
def open_container(path: Path) -> Iterator[Any]:
    """Open the video at ``path``. An FFmpeg error in the block becomes a ``UserError``."""
    av.logging.set_level(None)  # Importing torchvision makes FFmpeg print each error as well.
    try:
        with av.open(f"file:{path}", options=_OPEN_OPTIONS) as container:
            if not container.streams.video:
                raise UserError(f"{path}: has no video stream.")
            yield container
    except av.FFmpegError as error:
        cause = error.strerror
        if isinstance(error, av.InvalidDataError) and _lacks_movie_box(path):
            cause = "it ends before its index, so the recording or the copy was interrupted"
        raise UserError(f"{path}: cannot be read as a video ({cause}).") from None


def get_format_name(container: Any) -> str:
    """Return the first name of the demuxer of ``container``, such as ``mov`` or ``matroska``."""
    return str(container.format.name).partition(",")[0]


def demux_packets(container: Any, streams: list[Any]) -> Iterator[Any]:
    """Yield the non-empty packets of ``streams``, continuing after read errors."""
    error_count = 0
    while error_count < _MAX_CONSECUTIVE_READ_ERRORS:
        try:
            for packet in container.demux(streams):
                if packet.size:
                    error_count = 0
                    yield packet
            return
        except av.FFmpegError:
            error_count += 1


def read_dv_packets(path: Path, first_index: int) -> Iterator[Any]:
    """Yield the frames of a raw DV file from ``first_index`` on, with bad ones flagged as corrupt.

    FFmpeg's demuxer takes each frame's size from its header, so after a damaged header it would
    read every later frame from a wrong offset, without an error.
    """
    with open_container(path) as container, path.open("rb") as file:
        first = next(demux_packets(container, [container.streams.best("video")]))
        pal_flag = bytes(first)[3] & 0x80
        file.seek(first.pos + first_index * first.size)
        for index, content in enumerate(iter(partial(file.read, first.size), b""), first_index):
            packet = av.Packet(first.size)
            packet.update(content.ljust(first.size, b"\0"))
            packet.pts = packet.dts = index * first.duration
            packet.duration, packet.time_base = first.duration, first.time_base
            packet.is_keyframe = True
            # A frame starts with the header block of DIF sequence 0.
            packet.is_corrupt = len(content) < first.size or (
                (content[0] >> 4, content[1] >> 4, content[3] & 0x80) != (1, 0, pal_flag)
            )
            yield packet


class ClockCorrector:
    """Makes a stream's timestamps continue where its clock restarts, as in concatenated files."""

    def __init__(self) -> None:
        self.offset = 0
        self._last_dts: int | None = None
        self._end_pts = 0

    def correct_packet(self, packet: Any) -> None:
        """Add the current offset to the timestamps of ``packet``, in place."""
        if packet.pts is None or packet.dts is None:
            packet.pts = None if packet.pts is None else packet.pts + self.offset
            packet.dts = None
            return
        duration = packet.duration or 0
        if self._last_dts is None:
            self._end_pts = packet.pts
        elif packet.dts + self.offset < self._last_dts - 2 * duration:
            self.offset = self._end_pts - packet.pts
        packet.pts, packet.dts = packet.pts + self.offset, packet.dts + self.offset
        self._last_dts, self._end_pts = packet.dts, max(self._end_pts, packet.pts + duration)


def is_shorter_than_declared(path: Path, format_name: str) -> bool:
    """Return whether the file at ``path`` ends inside one of its top-level elements."""
    file_size = path.stat().st_size
    with path.open("rb") as file:
        match format_name:
            case "mpegts":
                return file_size % _find_transport_packet_size(file.read(2048)) > 0
            case "dv":
                is_pal = file.read(4)[3] & 0x80
                return file_size % (_DV_PAL_FRAME_SIZE if is_pal else _DV_NTSC_FRAME_SIZE) > 0
            case "asf":
                return _find_asf_file_size(file.read(_MAX_ASF_HEADER_BYTES)) > file_size
            case "mov":
                # Only these types count, since some cameras append data that is not a box.
                boxes = _iterate_boxes(file)
                return any(end > file_size for name, end in boxes if name in (b"mdat", b"moof"))
            case "avi":
                return _find_end_of_riff_chunks(file) > file_size
            case "matroska":
                return _find_end_of_segment(file.read(256)) > file_size
    return False


def has_mxf_footer(path: Path) -> bool:
    """Return whether the MXF file at ``path`` ends with a random index pack."""
    with path.open("rb") as file:
        file_size = file.seek(-4, os.SEEK_END) + 4
        file.seek(max(file_size - int.from_bytes(file.read(4)), 0))
        return file.read(16) == _MXF_RANDOM_INDEX_KEY


def _find_transport_packet_size(header: bytes) -> int:
    """Return 1 if ``header`` does not start with a packet, since any file size is then valid."""
    sizes = (
        size for size, offset in _SYNC_BYTE_OFFSETS.items() if set(header[offset::size]) == {0x47}
    )
    return next(sizes, 1)


def _find_asf_file_size(header: bytes) -> int:
    """Return the size in the File Properties Object, or 0 if it is absent or has no valid size."""
    properties = header.partition(_ASF_FILE_PROPERTIES_ID)[2]
    is_broadcast = int.from_bytes(properties[72:76], "little") & 1
    return 0 if is_broadcast else int.from_bytes(properties[24:32], "little")


def _lacks_movie_box(path: Path) -> bool:
    with path.open("rb") as file:
        box_types = [box_type for box_type, _ in _iterate_boxes(file)]
    return box_types[:1] == [b"ftyp"] and b"moov" not in box_types


def _iterate_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and the declared end of each top-level box of an MP4 file."""
    position, file_size = 0, os.fstat(file.fileno()).st_size
    while position + 16 <= file_size:
        file.seek(position)
        size, box_type, large_size = struct.unpack(">I4sQ", file.read(16))
        if (size := large_size if size == 1 else size) < 8:
            return
        yield box_type, (position := position + size)


def _find_end_of_riff_chunks(file: BinaryIO) -> int:
    position = 0
    while len(header := file.read(8)) == 8 and header.startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size == 2**32 - 1:  # Written as a stream, with an unknown size.
            break
        position = file.seek(position + 8 + size)
    return position


def _find_end_of_segment(header: bytes) -> int:
    _, segment_id, content = header.partition(_MATROSKA_SEGMENT_ID)
    if not content:
        return 0
    byte_count = 9 - content[0].bit_length()
    value_mask = 2 ** (7 * byte_count) - 1
    size = int.from_bytes(content[:byte_count]) & value_mask
    return 0 if size == value_mask else header.index(segment_id) + 4 + byte_count + size
