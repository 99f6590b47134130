"""Gaps and truncation of a video file, from the times of its packets."""

from array import array
from collections.abc import Iterator

import numpy as np

from uw_d2.media.coverage import MissingSpan
from uw_d2.media.video_container import is_shorter_than_declared
from uw_d2.media.video_file import TimedPacket, VideoFile

_MIN_GAP_SECONDS, _MIN_GAP_INTERVALS = 0.5, 2.5
"""A shorter pause is variable frame rate, unless a suspect packet is near it."""
_MIN_SUSPECT_GAP_INTERVALS = 1.5
_SUSPECT_RADIUS_SECONDS = 0.5
_NEIGHBOR_COUNT = 9
_FINAL_FRAME_COUNT, _MAX_B_FRAME_COUNT = 100, 3
_DURATION_TOLERANCE_SECONDS = 1.0
"""How far before its declared duration a structurally complete file may end."""


class PacketLog:
    """The times of the packets that were read from ``file``, in any order and with repeats.

    Attributes:
        end: The end of the last frame, in seconds since the first.
        ends_in_damage: Whether the last frame is unusable, which only the caller's decoder knows.
    """

    def __init__(self, file: VideoFile) -> None:
        self._file = file
        self._times, self._suspect_times = array("d"), array("d")
        self._last_time, self.end = 0.0, 0.0
        self.ends_in_damage = False
        self._has_constant_rate = file.format_name == "mxf"

    def add_packet(self, packet: TimedPacket) -> None:
        """Record ``packet``. One without a time is assumed to follow the previous packet."""
        if packet.time is None:
            self._last_time += packet.duration
        else:
            self._last_time = packet.time
        if self._last_time >= 0 and not packet.data.is_discard:
            self._times.append(self._last_time)
            self.end = max(self.end, self._last_time + packet.duration)
            if packet.is_suspect:
                self._suspect_times.append(self._last_time)

    def iterate_gaps(self) -> Iterator[tuple[float, float]]:
        """Yield the start and end of each pause that is long for the frame rate around it."""
        times = np.unique(self._times)
        intervals, suspect_times = np.diff(times), np.asarray(self._suspect_times)
        min_interval = _MIN_SUSPECT_GAP_INTERVALS / self._file.frame_rate
        lacks_bytes = is_shorter_than_declared(self._file.path, self._file.format_name)
        # Bytes that are lost inside a Matroska packet leave no trace but the file's size.
        is_all_suspect = self._has_constant_rate or (lacks_bytes and self._file.has_duration_tag)
        for index in np.flatnonzero(intervals > min(min_interval, _MIN_GAP_SECONDS)):
            start, end = times[index : index + 2].tolist()
            distances = np.maximum(start - suspect_times, suspect_times - end)
            is_suspect = is_all_suspect or (distances < _SUSPECT_RADIUS_SECONDS).any()
            if end - start <= _MIN_GAP_SECONDS and not is_suspect:
                continue
            before = intervals[max(index - _NEIGHBOR_COUNT, 0) : index]
            after = intervals[index + 1 : index + 1 + _NEIGHBOR_COUNT]
            medians = [float(np.median(side)) for side in (before, after) if side.size]
            interval = max(medians, default=end - start)
            min_interval_count = _MIN_SUSPECT_GAP_INTERVALS if is_suspect else _MIN_GAP_INTERVALS
            if end - start > min_interval_count * interval:
                yield start + interval, end

    def find_truncation(self) -> MissingSpan | None:
        """Return the span that is cut off, if any. The file's last packet must have been added."""
        file = self._file
        missing_seconds = (file.declared_duration or 0) - self.end
        is_cut_off = is_shorter_than_declared(file.path, file.format_name) or (
            not file.declared_duration and (self.ends_in_damage or self._lacks_final_b_frames())
        )
        if missing_seconds > self._compute_duration_tolerance() or (
            (is_cut_off or self._has_constant_rate) and missing_seconds > 0.5 / file.frame_rate
        ):
            # The duration of a fragmented MP4 is only that of its remaining fragments.
            end = None if file.is_fragmented else file.declared_duration
            return MissingSpan(self.end, end, "truncated", file.path.name)
        if is_cut_off and (not file.declared_duration or file.format_name == "mov"):
            return MissingSpan(self.end, None, "truncated", file.path.name)
        return None

    def _compute_duration_tolerance(self) -> float:
        """Return the seconds by which a complete file may end before its declared duration."""
        intervals = np.diff(np.unique(self._times)[-_FINAL_FRAME_COUNT:])
        if not (self._file.has_duration_tag and intervals.size):
            return _DURATION_TOLERANCE_SECONDS
        return min(_MIN_SUSPECT_GAP_INTERVALS * float(intervals.max()), _DURATION_TOLERANCE_SECONDS)

    def _lacks_final_b_frames(self) -> bool:
        """B-frames are stored after the frame that follows them, so a cut leaves a hole there."""
        intervals = np.diff(np.unique(self._times)[-_FINAL_FRAME_COUNT:]) * self._file.frame_rate
        step_counts = intervals.round()
        is_constant_rate = (
            np.allclose(intervals, step_counts, atol=0.05)
            and (step_counts[:-_MAX_B_FRAME_COUNT] == 1).all()
        )
        return bool(
            len(intervals) > 2 * _MAX_B_FRAME_COUNT and is_constant_rate and step_counts.max() > 1
        )
