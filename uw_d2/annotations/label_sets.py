"""Detecting annotation files that are alternative label sets for the same images."""

import filecmp
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.split_names import SPLITS, parse_split_name
from uw_d2.errors import UserError, format_list
from uw_d2.structures.dataset import Sample, SplitSample, collect_instance_classes

_MAX_COMPARED_FILES = 5


def remove_redundant_files(
    samples_by_file: Mapping[Path, Sequence[SplitSample]], diagnostics: Diagnostics
) -> dict[Path, Sequence[SplitSample]]:
    """Drop files like ``all.json`` that only repeat the splits' files, and report conflicts."""
    entries: dict[Path, tuple[Path, Sample]] = {}
    conflicts: dict[tuple[Path, Path], Path] = {}
    for file, split_samples in samples_by_file.items():
        for _, sample in split_samples if parse_split_name(file.stem).split in SPLITS else ():
            first_file, first_sample = entries.setdefault(sample.source, (file, sample))
            if first_file != file and first_sample != sample:
                conflicts.setdefault((first_file, file), sample.source)
    diagnostics.errors += (
        f"{first} and {second} give different labels to {image}. If they mean two images with the "
        "same name, add the missing one."
        for (first, second), image in conflicts.items()
    )
    kept = {}
    for file, split_samples in samples_by_file.items():
        samples = [sample for _, sample in split_samples]
        if (
            samples
            and parse_split_name(file.stem).split not in SPLITS
            and all(entries.get(sample.source, (file, None))[1] == sample for sample in samples)
        ):
            diagnostics.warnings.append(f"{file}: skipped, since the splits' files repeat it.")
        else:
            kept[file] = split_samples
    return kept


def require_single_label_set(samples_by_file: Mapping[Path, Sequence[SplitSample]]) -> None:
    """Raise ``UserError`` if two annotation files label mostly the same images.

    USIS10K has two label sets for one copy of its images, and TrashCan has a copy for each set.
    """
    first_entries: dict[tuple[str | None, str], tuple[Path, Path]] = {}
    shared: dict[tuple[Path, Path], list[tuple[Path, Path]]] = defaultdict(list)
    for file, split_samples in samples_by_file.items():
        for split, sample in split_samples:
            key = split, sample.source.name
            first_file, first_image = first_entries.setdefault(key, (file, sample.source))
            if first_file != file:
                shared[first_file, file].append((first_image, sample.source))
    choices: set[Path] = set()
    for files, image_pairs in shared.items():
        if 2 * len(image_pairs) <= min(len(samples_by_file[file]) for file in files):
            continue
        probes = image_pairs[:_MAX_COMPARED_FILES]
        classes = [collect_instance_classes(x for _, x in samples_by_file[file]) for file in files]
        if all(first == second for first, second in probes) or (
            classes[0] != classes[1] and all(filecmp.cmp(*pair, shallow=False) for pair in probes)
        ):
            root = Path(os.path.commonpath(files))
            choices.update(root / file.relative_to(root).parts[0] for file in files)
    if choices:
        raise UserError(
            "The same images are annotated in several label sets. Choose one, and pass it as DATA:"
            + format_list(sorted(map(str, choices)))
        )
