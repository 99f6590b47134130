"""The papers' comparison figure: one row per image, and one column per enhancer."""

from collections.abc import Sequence
from pathlib import Path

from uw_d2.enhance import enhance, quality
from uw_d2.enhance.registry import get_max_pixel_count
from uw_d2.errors import UserError
from uw_d2.media.frame_source import ImageSource
from uw_d2.media.image_io import IMAGE_SUFFIXES, write_image
from uw_d2.media.visualizer import downscale_to_fit, draw_image_grid
from uw_d2.structures.types import ImageArray
from uw_d2.utils.paths import require_new_image_path
from uw_d2.workflows.batch_processing import find_input_files, process_files
from uw_d2.workflows.quality import ReferenceImages, load_valid_region

PIPELINES = ("msrcr", "icm", "rghs", "ucm", "lac", "wac", "uie", "clear")
MAX_IMAGE_COUNT = 100
_TILE_SIZE = 320
_METRICS_TEMPLATE = (
    "entropy {entropy:.2f}, RMS contrast {rms_contrast:.0f}\n"
    "gradient {average_gradient:.1f}, UIQM {uiqm:.2f}\n"
    "UCIQE A {uciqe_a:.2f}, B {uciqe_b:.2f}"
)
_REFERENCE_METRICS_TEMPLATE = "\nPSNR {psnr:.1f} dB, SSIM {ssim:.2f}"


def compare_enhancers(
    inputs: Sequence[Path], output: Path, methods: Sequence[str] = (), reference: Path | None = None
) -> list[str]:
    """Write a figure of each image after each enhancer, with metrics at the original resolution.

    Args:
        inputs: Image files, or directories to search.
        output: The path of the figure, which must not exist.
        methods: Enhancer names or chains; if empty, ``PIPELINES``.
        reference: A ground truth image or a directory of them, for PSNR and SSIM.

    Returns:
        An error message for each failed file.
    """
    require_new_image_path(output)
    methods = methods or PIPELINES
    max_pixel_count = get_max_pixel_count(methods)
    files, references = find_input_files(inputs, IMAGE_SUFFIXES), ReferenceImages(reference)
    if len(files) > MAX_IMAGE_COUNT:
        raise UserError(
            f"The inputs contain {len(files)} images, but a figure holds at most "
            f"{MAX_IMAGE_COUNT}. Select fewer, or measure them all with "
            "`uw-d2 quality --method NAME`."
        )

    def draw_row(name: Path, path: Path) -> list[tuple[ImageArray, str]]:
        frame = ImageSource([path]).read_frame(0)
        image, reference_image = load_valid_region(frame, references.read_reference(name))
        row = [_build_tile(name.as_posix(), image, reference_image)]
        row += (_build_tile(method, enhance(image, method), reference_image) for method in methods)
        if reference_image is not None:
            row.append(_build_tile("reference", reference_image, None))
        return row

    rows, failures = process_files(files, draw_row, "Comparing", max_pixel_count)
    if tiles := [tile for row in rows.values() for tile in row]:
        write_image(output, draw_image_grid(tiles, len(tiles) // len(rows)))
    return failures


def _build_tile(
    label: str, rgb: ImageArray, reference: ImageArray | None
) -> tuple[ImageArray, str]:
    template = _METRICS_TEMPLATE + _REFERENCE_METRICS_TEMPLATE * (reference is not None)
    caption = f"{label}\n{template.format(**quality(rgb, reference))}"
    return downscale_to_fit(rgb, _TILE_SIZE), caption
