"""Parallel processing of many files, in which an invalid file does not stop the others."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from uw_d2.errors import UserError
from uw_d2.media.image_io import is_video, read_image_size
from uw_d2.media.inputs import find_media
from uw_d2.utils.logger import log_info
from uw_d2.utils.progress import map_with_progress

_MAX_CONCURRENT_PIXELS = 150_000_000
"""Bounds the memory of all threads together."""


def find_input_files(inputs: Sequence[Path], suffixes: Sequence[str]) -> dict[Path, Path]:
    """Return the files of ``inputs`` with ``suffixes`` by name, and log how many were skipped."""
    media = find_media(inputs, suffixes)
    if message := media.format_skipped():
        log_info(message)
    return media.files


def process_files[R](
    files: Mapping[Path, Path],
    function: Callable[[Path, Path], R],
    description: str,
    max_pixel_count: int,
) -> tuple[dict[Path, R], list[str]]:
    """Apply ``function`` to every file, collecting each ``UserError`` instead of raising it.

    Args:
        files: The path of each image or video, by relative name.
        function: Called with a file's relative name and path.
        description: The label of the progress bar.
        max_pixel_count: The limit of the enhancers that ``function`` runs. A larger image fails
            without being decoded.

    Returns:
        The results by name, and an error message for each failed file, in the order of ``files``.
    """
    results: dict[Path, R] = {}
    failures: dict[Path, str] = {}
    pixel_counts = {name: _count_pixels(path) for name, path in files.items() if not is_video(path)}

    def process_file(name: Path) -> None:
        try:
            if pixel_counts.get(name, 0) > max_pixel_count:
                raise UserError(
                    f"exceeds {max_pixel_count / 1e6:g} megapixels, the limit of this --method. "
                    "Split it into tiles, or use --method clear."
                )
            results[name] = function(name, files[name])
        except UserError as error:
            message = str(error)
            failures[name] = message if str(files[name]) in message else f"{files[name]}: {message}"

    concurrent_pixel_count = min(_MAX_CONCURRENT_PIXELS, max_pixel_count)
    max_workers = concurrent_pixel_count // max(pixel_counts.values(), default=1)
    map_with_progress(process_file, list(pixel_counts), description, max_workers)
    # Videos run sequentially: each one uses all cores and has a separate progress bar.
    for name in filter(is_video, files):
        process_file(name)
    ordered_results = {name: results[name] for name in files if name in results}
    return ordered_results, [failures[name] for name in files if name in failures]


def _count_pixels(path: Path) -> int:
    with suppress(UserError):  # The error is reported when the file is processed.
        height, width = read_image_size(path)
        return max(height * width, 1)
    return 1
