"""Decoding of a video file that skips unneeded frames, and isolates damage.

The fast pass uses all cores and skips frames, so it cannot tell which packet caused an error. It
stops at the first irregularity. The recovery pass then decodes those seconds again on one thread,
and drops exactly the frames that are affected.
"""

import math
from bisect import insort
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import chain
from typing import Any, NamedTuple

import av
from av.video.frame import PictureType

from uw_d2.media.frame_skipping import plan_skipping
from uw_d2.media.video_container import open_container
from uw_d2.media.video_damage import DamagedSpan, DamageTracker, PacketRecord
from uw_d2.media.video_file import TimedPacket, VideoFile

_MAX_REORDERED_FRAME_COUNT = 16
_FIRST_RECOVERY_SECONDS = 4.0


class DecodedFrame(NamedTuple):
    """A PyAV frame, with its time since the first frame and its duration in seconds."""

    data: Any
    time: float
    duration: float


class _IrregularStreamError(Exception):
    """The fast pass cannot verify the following frames."""


class VideoDecoder:
    """Decodes ``file``.

    Args:
        file: The video.
        get_interval: Maps a time to its sampling interval. Only the first frame of each is sure to
            be decoded. If ``None``, all frames are.
        on_packet: Called with each packet that is read, possibly more than once.
    """

    def __init__(
        self,
        file: VideoFile,
        get_interval: Callable[[float], int] | None,
        on_packet: Callable[[TimedPacket], None],
    ) -> None:
        self._file, self._on_packet = file, on_packet
        self._get_interval = get_interval if file.has_packet_per_frame else None

    def iterate_frames(self, start: float) -> Generator[DecodedFrame | DamagedSpan]:
        """Yield intact frames and damaged spans in time order, from ``start`` or earlier."""
        last_time, recovery_seconds = -math.inf, _FIRST_RECOVERY_SECONDS
        while True:
            try:
                for item in self._decode_from(max(start, last_time), self._run_fast_pass):
                    if isinstance(item, DecodedFrame) and item.time > last_time:
                        last_time = item.time
                        yield item
                return
            except _IrregularStreamError:
                self._get_interval = None
            # Doubling bounds the number of restarts in a file that is irregular throughout.
            recovery_end = max(start, last_time) + recovery_seconds
            recovery_seconds *= 2
            for item in self._decode_from(max(start, last_time), self._run_recovery_pass):
                if isinstance(item, DamagedSpan):
                    if item.end > last_time:
                        yield item
                elif item.time > last_time:
                    last_time = item.time
                    yield item
                    if item.data.key_frame and item.time > recovery_end:
                        break
            else:
                return

    def _decode_from(
        self,
        start: float,
        run_pass: Callable[[Any, Iterator[TimedPacket]], Generator[DecodedFrame | DamagedSpan]],
    ) -> Iterator[DecodedFrame | DamagedSpan]:
        """Run a pass from a keyframe at or before ``start``.

        Seeking overshoots in some containers, and some keyframes start a gradual refresh. Either
        delays the first frame past ``start``, so the pass is then repeated from an earlier time.
        """
        seek_time = start
        while True:
            with open_container(self._file.path) as container:
                packets = self._iterate_packets(container, seek_time)
                with closing(run_pass(container.streams.best("video").cctx, packets)) as items:
                    first_item = next(items, None)
                    is_early = isinstance(first_item, DecodedFrame) and first_item.time <= start
                    if is_early or seek_time <= 0:
                        yield from chain([first_item] if first_item else [], items)
                        return
            seek_time -= start - seek_time + 1

    def _iterate_packets(self, container: Any, seek_time: float) -> Iterator[TimedPacket]:
        """Yield packets from the last keyframe at or before ``seek_time``, or else the first."""
        packets = self._file.iterate_packets(container, seek_time)
        buffered: list[TimedPacket] = []
        for packet in packets if seek_time > 0 else ():
            self._on_packet(packet)
            is_late = packet.time is not None and packet.time > seek_time
            if packet.data.is_keyframe and packet.time is not None and not (is_late and buffered):
                buffered = [packet]
            elif buffered and (packet.time is None or packet.time > (buffered[0].time or 0)):
                buffered.append(packet)
            if is_late and buffered:
                break
        yield from buffered
        # The leading frames of an open group of pictures refer to the preceding group.
        keyframe_time = buffered[0].time if buffered and self._file.has_packet_per_frame else None
        for packet in packets:
            self._on_packet(packet)
            if keyframe_time is None or packet.time is None or packet.time >= keyframe_time:
                yield packet

    def _run_fast_pass(
        self, codec: Any, packets: Iterator[TimedPacket]
    ) -> Generator[DecodedFrame | DamagedSpan]:
        codec.thread_type = "AUTO"
        codec.options = {"err_detect": "explode"}
        expected_times: set[float] = set()
        keyframe_times: set[float] = set()
        last_frame = None
        for packet, skip_level in chain(self._plan_skipping(packets), [(None, "DEFAULT")]):
            if packet and packet.is_damaged:
                raise _IrregularStreamError
            if packet and self._expects_frame(packet) and skip_level == "DEFAULT":
                assert packet.time is not None
                expected_times.add(packet.time)
                if packet.data.is_keyframe and self._get_interval:
                    keyframe_times.add(packet.time)
            codec.skip_frame = skip_level
            try:
                frames = codec.decode(packet and packet.data)
            except av.FFmpegError:
                raise _IrregularStreamError from None
            for frame in frames:
                if frame.is_corrupt:
                    raise _IrregularStreamError
                if (time := self._file.get_frame_time(frame)) is not None:
                    expected_times.discard(time)
                    # A keyframe that is not an I-frame may refer to skipped frames.
                    has_references = time in keyframe_times and frame.pict_type != PictureType.I
                    keyframe_times.discard(time)
                    if has_references or min(expected_times, default=math.inf) < time:
                        raise _IrregularStreamError
                yield (last_frame := self._build_frame(frame, last_frame))
        if expected_times:
            raise _IrregularStreamError

    def _plan_skipping(self, packets: Iterator[TimedPacket]) -> Iterable[tuple[TimedPacket, str]]:
        if not self._get_interval:
            return ((packet, "DEFAULT") for packet in packets)
        return plan_skipping(packets, self._get_interval)

    def _run_recovery_pass(
        self, codec: Any, packets: Iterator[TimedPacket]
    ) -> Generator[DecodedFrame | DamagedSpan]:
        codec.thread_count, codec.copy_opaque = 1, True
        tracker = DamageTracker()
        # A frame is held back until the frames that it may refer to have been output.
        delayed: list[tuple[DecodedFrame, PacketRecord]] = []
        last_frame = None
        for packet in chain(packets, [None]):
            if packet:
                packet.data.opaque = record = tracker.add_packet(
                    packet, self._expects_frame(packet)
                )
            try:
                frames = codec.decode(packet and packet.data)
            except av.FFmpegError:
                frames = []
                if packet:
                    tracker.add_fault(record)
            for data in frames:
                frame_record = data.opaque or record
                tracker.add_output(frame_record, data.is_corrupt)
                frame = self._build_frame(data, last_frame)
                if tracker.has_faults and self._file.has_packet_per_frame and data.pts is not None:
                    # After a lost keyframe, the order of the output is wrong, and its times right.
                    frame = frame._replace(time=frame_record.time)
                if not last_frame or frame.time > last_frame.time:
                    last_frame = frame
                insort(delayed, (frame, frame_record), key=lambda item: item[0].time)
            if not packet and not self._file.declared_duration:
                tracker.discard_after_last_fault()
            while len(delayed) > (_MAX_REORDERED_FRAME_COUNT if packet else 0):
                frame, frame_record = delayed.pop(0)
                if tracker.check_frame(frame_record, frame.time):
                    yield from tracker.pop_damage(frame.time)
                    yield frame
        yield from tracker.pop_damage(math.inf)

    def _expects_frame(self, packet: TimedPacket) -> bool:
        is_displayed = packet.time is not None and packet.time >= 0 and not packet.data.is_discard
        return is_displayed and self._file.has_packet_per_frame

    def _build_frame(self, frame: Any, last_frame: DecodedFrame | None) -> DecodedFrame:
        time = self._file.get_frame_time(frame)
        if time is None or (last_frame and time <= last_frame.time):
            time = self._file.get_next_time(last_frame.time) if last_frame else 0
        return DecodedFrame(frame, time, self._file.get_duration(frame.duration))
