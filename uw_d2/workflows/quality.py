"""Quality metrics of images and videos, before or after enhancement."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from uw_d2.enhance import enhance, quality
from uw_d2.enhance.registry import get_max_pixel_count
from uw_d2.errors import UserError
from uw_d2.media.frame_source import ImageSource, SourceFrame
from uw_d2.media.image_io import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_video, read_image
from uw_d2.media.valid_region import find_largest_rectangle
from uw_d2.structures.types import ImageArray
from uw_d2.utils.logger import log_info
from uw_d2.utils.paths import find_named_inputs
from uw_d2.workflows.batch_processing import find_input_files, process_files

type Row = dict[str, object]


class ReferenceImages:
    """Ground truth images at ``path``: one file, or a directory matched by name, any suffix."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        files = find_named_inputs([path], IMAGE_SUFFIXES) if path else {}
        self._paths_by_name = {name.with_suffix(""): file for name, file in files.items()} | files

    def read_reference(self, name: Path) -> ImageArray | None:
        """Return the reference image for the input ``name``; ``None`` without a ``path``."""
        if not self._path:
            return None
        path = self._paths_by_name.get(name) or self._paths_by_name.get(name.with_suffix(""))
        if not path and self._path.is_dir():
            raise UserError(f"{self._path} has no reference named {name.with_suffix('')}.")
        return read_image(path or self._path)


def measure_quality(
    inputs: Sequence[Path], methods: Sequence[str] = (), reference: Path | None = None
) -> tuple[list[list[object]], list[str]]:
    """Compute the quality metrics of every image, and of one frame per second of every video.

    Args:
        inputs: Files, or directories to search.
        methods: Enhancers to apply first, each in a separate row; if empty, none is applied.
        reference: A ground truth image or a directory of them, for PSNR and SSIM.

    Returns:
        The table's rows, starting with the header, and an error message for each failed file and
        each missing span of a video.
    """
    max_pixel_count = get_max_pixel_count(methods)
    files = find_input_files(inputs, IMAGE_SUFFIXES + VIDEO_SUFFIXES)
    references, has_videos = ReferenceImages(reference), any(map(is_video, files))
    missing_spans: list[str] = []

    def measure_file(name: Path, path: Path) -> list[Row]:
        reference_image, rows = references.read_reference(name), []
        for frame in _iterate_frames(path, missing_spans):
            rgb, frame_reference = load_valid_region(frame, reference_image)
            time = None if frame.time is None else round(frame.time, 3)
            for method in methods or ["none"]:
                row: Row = {"file": name.as_posix()}
                row |= {"seconds": time} if has_videos else {}
                row |= {"method": method} if methods else {}
                metrics = quality(enhance(rgb, method), frame_reference)
                rows.append(row | {key: round(value, 4) for key, value in metrics.items()})
        return rows

    results, failures = process_files(files, measure_file, "Measuring", max_pixel_count)
    rows = [row for file_rows in results.values() for row in file_rows]
    failures += missing_spans
    return [list(rows[0]), *(list(row.values()) for row in rows)] if rows else [], failures


def load_valid_region(
    frame: SourceFrame, reference: ImageArray | None
) -> tuple[ImageArray, ImageArray | None]:
    """Return ``frame`` and its ``reference``, cropped to the largest rectangle of valid pixels."""
    rgb, mask = frame.load_image(), frame.load_valid_mask()
    if mask is None or (reference is not None and reference.shape != rgb.shape):
        return rgb, reference
    if not mask.any():
        raise UserError(f"{frame.path}: has only transparent or no-data pixels.")
    region = find_largest_rectangle(mask)
    height, width = mask[region].shape
    log_info(f"{frame.path}: measuring the largest rectangle of valid pixels, {width}x{height}.")
    return rgb[region].copy(), None if reference is None else reference[region].copy()


def _iterate_frames(path: Path, failures: list[str]) -> Iterator[SourceFrame]:
    """Yield an image, or a frame per second of a video, whose missing spans go to ``failures``."""
    if not is_video(path):
        yield ImageSource([path]).read_frame(0)
        return
    from uw_d2.media.video_source import VideoSource

    source = VideoSource([path], sample_rate=1)
    yield from source.iterate_frames()
    failures += source.coverage.format_failures()
