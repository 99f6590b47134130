"""Which frames a damaged packet affects."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from uw_d2.media.video_file import TimedPacket

_MAX_PROPAGATION_SECONDS = 2.0
"""Without a keyframe this soon after a fault, frames are used as the decoder conceals it."""


class DamagedSpan(NamedTuple):
    """Seconds since the first frame. ``end`` is infinite if no intact frame follows."""

    start: float
    end: float


@dataclass
class _PictureGroup:
    end_time: float = math.inf
    """The time of the next keyframe, once it is known."""


@dataclass(frozen=True)
class PacketRecord:
    """A packet that was sent to the decoder.

    Args:
        index: Its index in decoding order.
        time: Its presentation time in seconds.
        max_dependent_time: Frames from this time on are treated as independent of it.
        group: Its group of pictures.
    """

    index: int
    time: float
    max_dependent_time: float
    group: _PictureGroup

    def is_reference_of(self, index: int, time: float) -> bool:
        """Return whether the frame at ``time`` from packet ``index`` may depend on this packet."""
        end_time = min(self.max_dependent_time, self.group.end_time)
        return index == self.index or (index > self.index and time < end_time)


class DamageTracker:
    """Follows a decoder's input and output, and collects the times of the unusable frames."""

    def __init__(self) -> None:
        self._packet_count, self._max_time, self._group = 0, -math.inf, _PictureGroup()
        self._pending: dict[int, PacketRecord] = {}
        self._end_time = math.inf
        self._faults: list[PacketRecord] = []
        self._damaged_times: list[float] = []

    @property
    def has_faults(self) -> bool:
        """Whether a fault may affect the frames that are being decoded."""
        return bool(self._faults)

    def add_packet(self, packet: TimedPacket, expects_frame: bool) -> PacketRecord:
        """Record the next packet. With ``expects_frame``, a missing output counts as a fault."""
        time = max(self._max_time, 0) if packet.time is None else packet.time
        if packet.data.is_keyframe:
            self._group.end_time, self._group = time, _PictureGroup()
        # Only the other B-frames between the same two reference frames depend on a B-frame. Where
        # data is missing, a reference frame may have been lost with it.
        is_b_frame = time < self._max_time and not packet.is_damaged
        max_dependent_time = self._max_time if is_b_frame else time + _MAX_PROPAGATION_SECONDS
        record = PacketRecord(self._packet_count, time, max_dependent_time, self._group)
        self._packet_count, self._max_time = self._packet_count + 1, max(self._max_time, time)
        if expects_frame:
            self._pending[record.index] = record
        if packet.is_damaged:
            self.add_fault(record)
        return record

    def add_fault(self, record: PacketRecord) -> None:
        """Record that the packet of ``record`` could not be decoded."""
        self._pending.pop(record.index, None)
        self._faults.append(record)
        self._damaged_times.append(record.time)

    def add_output(self, record: PacketRecord, is_corrupt: bool) -> None:
        """Record that the decoder output the frame of ``record``."""
        self._pending.pop(record.index, None)
        if is_corrupt:
            self.add_fault(record)

    def discard_after_last_fault(self) -> None:
        """If the last packet is faulty, discard the later frames, as their times are uncertain."""
        for fault in self._faults:
            if fault.index == self._packet_count - 1:
                self._end_time = fault.time

    def check_frame(self, record: PacketRecord, time: float) -> bool:
        """Return whether the frame of ``record`` at ``time`` is intact.

        Call it in output order, after the decoder has output every frame that it reorders.
        """
        for pending in list(self._pending.values()):
            if pending.index < record.index or pending.time < record.time:
                self.add_fault(pending)
        is_intact = time < self._end_time and not any(
            fault.is_reference_of(record.index, time) for fault in self._faults
        )
        self._faults = [fault for fault in self._faults if fault.max_dependent_time > time]
        if not is_intact:
            self._damaged_times.append(time)
        return is_intact

    def pop_damage(self, end: float) -> list[DamagedSpan]:
        """Return the span, if any, from the first unreported unusable frame to ``end``."""
        if end == math.inf:
            self._damaged_times += [record.time for record in self._pending.values()]
        start = min(self._damaged_times, default=math.inf)
        self._damaged_times = [time for time in self._damaged_times if time > end]
        return [DamagedSpan(start, end)] if start < end else []
