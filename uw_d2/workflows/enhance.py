"""Enhance images and videos into an output directory that mirrors the input structure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from uw_d2.enhance import VideoEnhancer, enhance
from uw_d2.enhance.registry import DEFAULT_METHOD, get_max_pixel_count
from uw_d2.media.image_io import (
    HEIC_SUFFIXES,
    IMAGE_SUFFIXES,
    VIDEO_SUFFIXES,
    is_video,
    read_image_and_valid_mask,
    write_image_with_metadata,
)
from uw_d2.media.pixel_decoding import ValidMask
from uw_d2.media.valid_region import fill_invalid_pixels
from uw_d2.structures.types import ImageArray
from uw_d2.utils.locking import lock_directory
from uw_d2.utils.paths import make_names_distinct, require_empty_directory
from uw_d2.workflows.batch_processing import find_input_files, process_files


@dataclass(frozen=True)
class EnhancementSummary:
    """The number of enhanced files by type ("image", "video"), and the error messages."""

    file_counts: Counter[str]
    failures: list[str]


def enhance_files(
    inputs: Sequence[Path], output: Path, method: str | None = None, smoothing: float = 1.0
) -> EnhancementSummary:
    """Enhance every image and video in ``inputs``. Videos are written as MP4, and HEIC as JPEG.

    Args:
        inputs: Files, or directories to search.
        output: The output directory, which must be new or empty.
        method: An enhancer name or chain; ``None`` selects the default.
        smoothing: The time constant of the color statistics in video, in seconds.
    """
    method = method or DEFAULT_METHOD
    VideoEnhancer(method, smoothing)  # Validates the arguments once instead of once per file.
    files = find_input_files(inputs, IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    output_names = _get_output_names(list(files))
    missing_spans: list[str] = []

    def enhance_file(name: Path, path: Path) -> str:
        output_path = output / output_names[name]
        if not is_video(path):
            rgb, valid_mask = _enhance_image(path, method)
            write_image_with_metadata(output_path, rgb, path, valid_mask)
            return "image"
        from uw_d2.media.video_source import VideoSource

        source, enhancer = VideoSource([path]), VideoEnhancer(method, smoothing)
        source.rewrite_video(
            output_path, lambda frame: enhancer(frame.load_image(), frame.time or 0)
        )
        missing_spans.extend(source.coverage.format_failures())
        return "video"

    with lock_directory(output):
        require_empty_directory(output)
        media_types, failures = process_files(
            files, enhance_file, "Enhancing", get_max_pixel_count([method])
        )
    return EnhancementSummary(Counter(media_types.values()), failures + missing_spans)


def _enhance_image(path: Path, method: str) -> tuple[ImageArray, ValidMask | None]:
    """Return the enhanced image and its mask. Invalid pixels do not affect its statistics."""
    rgb, valid_mask = read_image_and_valid_mask(path)
    if valid_mask is None:
        return enhance(rgb, method), None
    fill_invalid_pixels(rgb, valid_mask)
    return enhance(rgb, method) * valid_mask[..., None], valid_mask


def _get_output_names(names: Sequence[Path]) -> dict[Path, Path]:
    """Videos become MP4 and HEIC images JPEG. A name that then collides gets a number."""
    output_names = {name: name for name in names}
    for suffixes, output_suffix in ((VIDEO_SUFFIXES, ".mp4"), (HEIC_SUFFIXES, ".jpg")):
        unchanged = [name for name in names if name.suffix.lower() == output_suffix]
        converted = [
            name for name in names if name.suffix.lower() in set(suffixes) - {output_suffix}
        ]
        candidates = [*unchanged, *(name.with_suffix(output_suffix) for name in converted)]
        output_names.update(
            zip([*unchanged, *converted], make_names_distinct(candidates), strict=True)
        )
    return output_names
