"""Selection and numbering of video frames, by their times."""

import heapq
import math

_TIMESTAMP_TOLERANCE_SECONDS = 0.002
"""Matroska rounds timestamps to the millisecond."""


class FrameSampler:
    """Selects the first frame in each sampling interval, and numbers it as DIVE does.

    Args:
        rate: Sampling intervals per second.
        start: The time in seconds before which no frame is selected.
        selects_all: Select every frame. One whose timestamp jitters into the interval of its
            predecessor gets the next number.
    """

    def __init__(self, rate: float, start: float, selects_all: bool) -> None:
        self.rate, self.start, self.selects_all = rate, start, selects_all
        self._last_number, self._last_time = -1, -math.inf
        self._packet_times: list[float] = []

    def get_interval(self, time: float) -> int:
        """Return the index of the interval that contains ``time``, or -1 before ``start``."""
        if time < self.start:
            return -1
        return math.floor((time + _TIMESTAMP_TOLERANCE_SECONDS) * self.rate)

    def add_packet_time(self, time: float) -> None:
        """Reserve a number for the frame at ``time``, so that none changes if it is not decoded."""
        if self.selects_all and time >= self.start:
            heapq.heappush(self._packet_times, time)

    def select_frame(self, time: float) -> int | None:
        """Return the number of the frame at ``time``, or ``None`` if it is not selected.

        ``time`` is in seconds. A frame that is not later than the last one is not selected.
        """
        while self._packet_times and self._packet_times[0] < time:
            self._assign_number(heapq.heappop(self._packet_times))
        return self._assign_number(time)

    def skip_to_number(self, number: int) -> float:
        """Return a time that is not after frame ``number``, to continue selecting from there.

        With ``selects_all``, the packets up to the end of interval ``number`` must have been added.
        """
        if not self.selects_all:
            return max(number / self.rate - 2 * _TIMESTAMP_TOLERANCE_SECONDS, self.start)
        while self._packet_times and self._get_next_number(self._packet_times[0]) < number:
            self._assign_number(heapq.heappop(self._packet_times))
        return max(self._last_time, self.start)

    def _get_next_number(self, time: float) -> int:
        return max(self.get_interval(time), self._last_number + self.selects_all)

    def _assign_number(self, time: float) -> int | None:
        if time < self.start or time <= self._last_time:
            return None
        previous_number = self._last_number
        self._last_number, self._last_time = self._get_next_number(time), time
        return self._last_number if self._last_number > previous_number else None
