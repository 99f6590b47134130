"""Commands that enhance images and measure their quality."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uw_d2.cli.options import (
    InputsArgument,
    OutputOption,
)
from uw_d2.cli.output import raise_on_failures
from uw_d2.errors import format_count
from uw_d2.utils.tables import format_csv

MethodsOption = Annotated[
    list[str] | None, Option("--method", help="An enhancer or a chain; repeat it for several.")
]
ReferenceOption = Annotated[
    Path | None,
    Option("--reference", help="Reference images with the same names, for PSNR and SSIM."),
]


def run_enhance(
    inputs: InputsArgument,
    output_directory: OutputOption,
    method: Annotated[
        str | None,
        Option(
            "--method",
            help="clear (the default), uie, wac, lac, msrcr, icm, rghs, ucm or a single step; or a "
            "chain with parameters, such as 'gray_world+clahe(clip_limit=3)'.",
        ),
    ] = None,
    smoothing: Annotated[
        float,
        Option("--smoothing", help="Seconds of video over which color statistics are averaged."),
    ] = 1.0,
) -> None:
    """Restore color and contrast in images and videos."""
    from uw_d2.workflows.enhance import enhance_files

    summary = enhance_files(inputs, output_directory, method, smoothing)
    if counts := [format_count(count, kind) for kind, count in summary.file_counts.items()]:
        print(f"Enhanced {' and '.join(counts)} into {output_directory}.")
    raise_on_failures(summary.failures)


def run_quality(
    inputs: InputsArgument, methods: MethodsOption = None, reference: ReferenceOption = None
) -> None:
    """Print quality metrics as CSV, of the original files or after each --method."""
    from uw_d2.workflows.quality import measure_quality

    rows, failures = measure_quality(inputs, methods or (), reference)
    print(format_csv(rows), end="")
    raise_on_failures(failures)


def run_compare(
    inputs: Annotated[list[Path], Argument(metavar="INPUT", help="Images or directories.")],
    output_path: Annotated[Path, Option("-o", "--output", help="A new .jpg or .png file.")],
    methods: MethodsOption = None,
    reference: ReferenceOption = None,
) -> None:
    """Draw a grid of enhanced images with their metrics; by default, of every full pipeline."""
    from uw_d2.workflows.compare import compare_enhancers

    failures = compare_enhancers(inputs, output_path, methods or (), reference)
    if output_path.exists():
        print(f"The figure is {output_path}.")
    raise_on_failures(failures)
