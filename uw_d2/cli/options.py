"""Arguments and options that several commands use, and parsers of their values."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from uw_d2.errors import UserError

MINUTES_HELP = "Time budget in minutes; the training schedule is scaled to it."
IMPORT_HELP = "Import your datasets, components and add_*_config functions first; can be repeated."

ImportsOption = Annotated[
    list[str] | None, Option("--import", metavar="FILE|MODULE", help=IMPORT_HELP)
]
DatasetArgument = Annotated[
    Path,
    Argument(
        metavar="DATA", help="Labeled images: LabelMe, COCO, VOC, YOLO, CVAT, VIAME or masks."
    ),
]
ModelArgument = Annotated[
    Path,
    Argument(metavar="MODEL", help="A run directory, a checkpoint, an ONNX file, urpc or suim."),
]
ThresholdOption = Annotated[
    float | None, Option("--threshold", help="Minimum score. Default: calibrated for each class.")
]
ScaleOption = Annotated[
    float | None,
    Option(
        "--scale",
        help="Resize by this factor, then tile; 0 never tiles. Default: from the file headers.",
    ),
]
OutputOption = Annotated[Path, Option("-o", "--output", help="A new or empty output directory.")]
ResumableOutputOption = Annotated[
    Path, Option("-o", "--output", help="A new output directory, or one to resume.")
]
InputsArgument = Annotated[
    list[Path], Argument(metavar="INPUT", help="Images, videos or directories.")
]
OverridesArgument = Annotated[
    list[str] | None, Argument(metavar="[KEY VALUE]...", help="Config keys to override.")
]


def parse_region(text: str) -> tuple[float, float, float, float]:
    """Parse ``text`` of the form ``LEFT,TOP,RIGHT,BOTTOM``."""
    try:
        left, top, right, bottom = map(float, text.split(","))
    except ValueError:
        raise UserError(f"{text!r} is not a region. Expected LEFT,TOP,RIGHT,BOTTOM.") from None
    return left, top, right, bottom
