"""Annotated video frames as image files in the cache, since samples refer to image files."""

import math
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from uw_d2.media.image_io import encode_image
from uw_d2.utils.file_io import get_cache_directory, hash_bytes, hash_file_sampled, write_bytes

_JPEG_QUALITY = 95
_MIN_SEEK_SECONDS = 20


def extract_frames(
    chapters: Sequence[Path], frame_rate: float, frame_indices: Collection[int]
) -> dict[int, Path]:
    """Return the image of each of ``frame_indices`` that the video has. Each is decoded only once.

    Args:
        chapters: One video, or the chapters of one recording in order.
        frame_rate: The frames per second at which ``frame_indices`` count from 0.
    """
    from uw_d2.media.video_source import VideoSource  # Loads FFmpeg.

    source = VideoSource(chapters)
    # DIVE rounds a rate such as 30000/1001.
    is_native_rate = math.isclose(frame_rate, source.rate, rel_tol=2e-4)
    if frame_rate < source.rate and not is_native_rate:
        source = VideoSource(chapters, frame_rate)
    step = 1 if is_native_rate else source.rate / frame_rate
    numbers = {index: round(index * step) for index in frame_indices}
    key = hash_bytes(repr((list(map(hash_file_sampled, chapters)), source.rate)).encode())
    directory = get_cache_directory() / "frames" / key
    paths = {number: directory / f"{number}.jpg" for number in numbers.values()}
    missing_numbers = sorted(number for number, path in paths.items() if not path.exists())
    for run in _split_runs(missing_numbers, _MIN_SEEK_SECONDS * source.rate):
        for frame in source.iterate_frames(run[0], earlier_damage=[]):
            if frame.number in paths and not paths[frame.number].exists():
                content = encode_image(frame.load_image(), ".jpg", _JPEG_QUALITY)
                write_bytes(paths[frame.number], content)
            if frame.number >= run[-1]:
                break
        else:
            break  # The video has ended.
    return {index: paths[number] for index, number in numbers.items() if paths[number].exists()}


def _split_runs(numbers: list[int], max_gap: float) -> Iterator[list[int]]:
    start = 0
    for end in range(1, len(numbers) + 1):
        if end == len(numbers) or numbers[end] - numbers[end - 1] > max_gap:
            yield numbers[start:end]
            start = end
