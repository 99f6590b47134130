"""Writing frames as H.264 MP4, with the metadata and audio of their source."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from uw_d2.errors import UserError
from uw_d2.media.timeline import Chapter
from uw_d2.media.video_container import MPEG_FORMATS, ClockCorrector, demux_packets, open_container
from uw_d2.structures.types import ImageArray
from uw_d2.utils.file_io import atomic_path

_MP4_AUDIO_CODECS = ("aac", "mp3", "ac3", "eac3", "opus", "alac", "flac")
_BT709 = 1


class VideoWriter:
    """The streams of the MP4 ``target``. The first frame determines the size.

    Args:
        target: The output container.
        chapters: The source.
        audio_streams: The audio streams of its first chapter.
        audio_packets: The time, the index into ``audio_streams`` and the data of its audio packets.
    """

    def __init__(
        self,
        target: Any,
        chapters: Sequence[Chapter],
        audio_streams: Sequence[Any],
        audio_packets: Iterator[tuple[float, int, Any]],
    ) -> None:
        self._target, self._file = target, chapters[0].file
        target.metadata.update(self._file.tags)
        rate = Fraction(self._file.frame_rate).limit_denominator(1001)
        self._stream = target.add_stream("libx264", rate, {"crf": "18", "preset": "veryfast"})
        self._stream.time_base = self._stream.cctx.time_base = self._file.time_base
        self._stream.cctx.thread_type = "AUTO"
        self._frame_duration = max(round(1 / (rate * self._file.time_base)), 1)
        self._last_pts: int | None = None
        self._audio_tracks = [_AudioTrack(target, stream) for stream in audio_streams]
        self._audio_packets, self._next_audio = audio_packets, next(audio_packets, None)

    def write_frame(self, rgb: ImageArray, time: float) -> None:
        """Encode uint8 ``(H, W, 3)`` ``rgb`` at ``time`` in seconds, and the audio up to there."""
        if rgb.shape[0] % 2 or rgb.shape[1] % 2:  # yuv420p needs an even height and width.
            rgb = np.pad(rgb, [(0, rgb.shape[0] % 2), (0, rgb.shape[1] % 2), (0, 0)], "edge")
        codec, pts = self._stream.cctx, round(time / self._file.time_base)
        if self._last_pts is None:
            codec.height, codec.width, codec.pix_fmt = *rgb.shape[:2], "yuv420p"
            codec.colorspace, codec.color_range = _BT709, ColorRange.MPEG
            codec.color_primaries, codec.color_trc = self._file.display.color_tags
        self._last_pts = pts if self._last_pts is None else max(pts, self._last_pts + 1)
        frame = av.VideoFrame.from_ndarray(rgb, "rgb24").reformat(
            *(codec.width, codec.height, "yuv420p"),
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        frame.pts, frame.time_base = self._last_pts, self._file.time_base
        self._encode_frame(frame)
        # Muxing any packet writes the header, which needs the first frame's size.
        self._write_audio(time)

    def finish(self, end: float) -> None:
        """Flush the encoders, after writing the remaining audio before ``end`` in seconds."""
        self._encode_frame(None)
        self._write_audio(end)
        for track in self._audio_tracks:
            track.flush()

    def _encode_frame(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_duration
            self._target.mux(packet)

    def _write_audio(self, end: float) -> None:
        while self._next_audio and self._next_audio[0] < end:
            _, index, packet = self._next_audio
            self._audio_tracks[index].write_packet(packet)
            self._next_audio = next(self._audio_packets, None)


class _AudioTrack:
    """Copies the packets of ``source_stream`` if MP4 supports its codec, else encodes AAC."""

    def __init__(self, target: Any, source_stream: Any) -> None:
        self._target, self._last_pts = target, -math.inf
        self._decoder = None
        if source_stream.cctx.codec.canonical_name in _MP4_AUDIO_CODECS:
            self._stream = target.add_stream_from_template(source_stream)
        else:
            layout = "mono" if source_stream.cctx.channels == 1 else "stereo"
            self._stream = target.add_stream("aac", 48_000, layout=layout)
            self._decoder = source_stream.cctx

    def write_packet(self, packet: Any) -> None:
        if packet.pts <= self._last_pts:  # The audio of consecutive chapters overlaps slightly.
            return
        self._last_pts = packet.pts
        if self._decoder is None:
            packet.stream = self._stream
            self._target.mux(packet)
            return
        audio_frames = []
        with suppress(av.FFmpegError):  # A damaged packet is silent.
            audio_frames = self._decoder.decode(packet)
        for samples in audio_frames:
            self._target.mux(self._stream.encode(samples))

    def flush(self) -> None:
        if self._decoder is not None:
            self._target.mux(self._stream.encode(None))


@contextmanager
def open_video_writer(
    output_path: Path, chapters: Sequence[Chapter], start: float
) -> Iterator[VideoWriter]:
    """Yield a writer whose file replaces ``output_path`` if the block succeeds.

    Args:
        output_path: The MP4 file.
        chapters: The source of the metadata and the audio.
        start: The audio before this time in seconds is omitted.
    """
    source_path = chapters[0].file.path
    with (
        open_container(source_path) as source,
        closing(_iterate_audio_packets(chapters, start)) as audio_packets,
        _catch_write_errors(source_path, output_path),
        atomic_path(output_path) as temporary_path,
        av.open(f"file:{temporary_path}", "w", "mp4", options={"movflags": "+faststart"}) as target,
    ):
        yield VideoWriter(target, chapters, _get_audio_streams(source), audio_packets)


def _get_audio_streams(container: Any) -> list[Any]:
    return [stream for stream in container.streams.audio if stream.cctx and stream.cctx.channels]


def _iterate_audio_packets(
    chapters: Sequence[Chapter], start: float
) -> Generator[tuple[float, int, Any]]:
    """Yield audio packets with their timestamps shifted to the timeline."""
    first_codecs = None
    for chapter in chapters:
        file = chapter.file
        with open_container(file.path) as container:
            streams = _get_audio_streams(container)
            codecs = [(stream.cctx.name, stream.cctx.rate) for stream in streams]
            first_codecs = codecs if first_codecs is None else first_codecs
            if not streams or codecs != first_codecs:
                continue
            offset = chapter.start - file.convert_to_seconds(file.start_timestamp)
            clocks = [ClockCorrector() for _ in streams]
            for packet in demux_packets(container, streams):
                index = streams.index(packet.stream)
                if file.format_name in MPEG_FORMATS:
                    clocks[index].correct_packet(packet)
                if packet.pts is None:
                    continue
                time_base = float(packet.time_base)
                packet.pts = packet.dts = packet.pts + round(offset / time_base)
                if (time := packet.pts * time_base) >= start or not start:
                    yield time, index, packet


@contextmanager
def _catch_write_errors(path: Path, output_path: Path) -> Iterator[None]:
    """Report an I/O error under ``output_path``, and a stream that MP4 rejects under ``path``."""
    try:
        yield
    except av.FFmpegError as error:
        if isinstance(error, OSError):
            raise OSError(error.errno, error.strerror, str(output_path)) from None
        raise UserError(f"{path}: cannot be encoded as H.264 MP4 ({error.strerror}).") from None
