"""Conversion of a dataset between annotation formats, for ``uw-d2 convert``."""

from dataclasses import dataclass, replace
from pathlib import Path

from uw_d2.annotations.diagnostics import check_samples
from uw_d2.annotations.label_maps import build_class_map, collect_semantic_classes
from uw_d2.annotations.reader import add_validation_split, read_dataset
from uw_d2.annotations.writer import TargetFormat, write_dataset
from uw_d2.errors import format_count
from uw_d2.structures.dataset import Dataset
from uw_d2.utils.file_io import atomic_directory
from uw_d2.utils.locking import lock_directory
from uw_d2.utils.paths import require_empty_directory, require_output_outside_input


@dataclass(frozen=True)
class ConversionSummary:
    """The result of a conversion."""

    image_count: int
    """The number of images written."""
    warnings: list[str]
    """A message for each kind of annotation data that the target format cannot represent."""


def convert_dataset(data: Path, output: Path, target: TargetFormat) -> ConversionSummary:
    """Copy a dataset into another format. Declared splits are preserved.

    Only for YOLO, which requires one, is a missing ``val`` split derived.

    Args:
        data: The dataset's directory or annotation file.
        output: A new or empty directory outside ``data``.
        target: The format to write.
    """
    require_empty_directory(output)
    require_output_outside_input(output, data)
    with lock_directory(output):
        require_empty_directory(output)  # Another command may have finished since the first check.
        dataset, warnings = read_dataset(data, derive_validation=False), list[str]()
        check_samples(
            [sample for sample in dataset.samples if sample.class_mask],
            lambda sample: build_class_map(sample, collect_semantic_classes([sample])),
            "Reading masks",
        )
        if target == "yolo":
            dataset, warnings = _complete_yolo_splits(dataset)
        with atomic_directory(output) as directory:
            warnings += write_dataset(dataset, directory, target)
    return ConversionSummary(len(dataset.samples), warnings)


def _complete_yolo_splits(dataset: Dataset) -> tuple[Dataset, list[str]]:
    """Hold out the ``val`` split that ``train`` would, and return messages about the splits."""
    completed, messages = add_validation_split(dataset)
    if omitted_count := len(dataset.samples) - len(completed.samples):
        images = format_count(omitted_count, "generated image")
        messages.append(f"Omitted {images} derived from an image in val.")
    messages += [
        f"There is no {split} split. To train with Ultralytics, set `{split}` in data.yaml."
        for split in ("train", "val")
        if split not in completed.splits
    ]
    return replace(completed, is_split=True), messages
