"""Which packets the decoder can skip, because their frames are neither sampled nor referenced."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise

from uw_d2.media.video_file import TimedPacket

_MAX_GROUP_PACKET_COUNT = 300


def plan_skipping(
    packets: Iterator[TimedPacket], get_interval: Callable[[float], int]
) -> Iterator[tuple[TimedPacket, str]]:
    """Yield each of ``packets`` with a value for the decoder's ``skip_frame``.

    It is ``DEFAULT`` if the frame may be sampled, ``NONKEY`` if no sampled frame can depend on it,
    and otherwise ``NONREF``, with which the decoder skips it unless it is a reference frame.

    Args:
        packets: In decoding order, one for each frame.
        get_interval: Maps a time to its sampling interval, whose first frame is sampled.
    """
    for group, next_group in pairwise(chain(_iterate_groups(packets), [[]])):
        times = [packet.time for packet in group if packet.time is not None]
        if len(times) < len(group):
            yield from ((packet, "DEFAULT") for packet in group)
            continue
        first_times = {get_interval(time): time for time in sorted(times, reverse=True)}
        is_needed = [
            time == first_times[get_interval(time)] or packet.data.is_keyframe
            for packet, time in zip(group, times, strict=True)
        ]
        last_needed_index = len(group) - 1 - is_needed[::-1].index(True)
        is_tail_unreferenced = _is_closed_group(next_group)
        for index, packet in enumerate(group):
            is_unreferenced = is_tail_unreferenced and index > last_needed_index
            yield (
                packet,
                "DEFAULT" if is_needed[index] else "NONKEY" if is_unreferenced else "NONREF",
            )


def _iterate_groups(packets: Iterator[TimedPacket]) -> Iterator[list[TimedPacket]]:
    """Yield the groups of pictures, with long ones split to bound the memory."""
    group: list[TimedPacket] = []
    for packet in packets:
        if group and (packet.data.is_keyframe or len(group) == _MAX_GROUP_PACKET_COUNT):
            yield group
            group = []
        group.append(packet)
    if group:
        yield group


def _is_closed_group(group: list[TimedPacket]) -> bool:
    """Return whether ``group`` starts with a keyframe that none of its frames precedes."""
    times = [packet.time for packet in group if packet.time is not None]
    is_timed = bool(times) and len(times) == len(group)
    return is_timed and group[0].data.is_keyframe and times[0] == min(times)
