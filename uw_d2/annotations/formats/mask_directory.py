"""Directories of semantic masks: one mask file per image, with a class per pixel."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from uw_d2.annotations.dataset_yaml import DatasetYaml, read_dataset_yaml
from uw_d2.annotations.diagnostics import Diagnostics
from uw_d2.annotations.file_index import FileIndex, require_single_image
from uw_d2.annotations.formats.class_lists import (
    CLASS_NAME_FILES,
    may_be_class_file,
    read_class_list,
)
from uw_d2.annotations.formats.label_encoding import (
    BACKGROUND_CLASS,
    SUIM_ENCODING,
    ClassEntry,
    find_label_encoding,
)
from uw_d2.annotations.formats.mask_codec import format_color, get_voc_color
from uw_d2.annotations.formats.mask_layouts import (
    build_mask_key_function,
    get_stem_key,
    select_closest_images,
)
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image_size
from uw_d2.structures.dataset import IGNORE_LABEL, ClassMask, Sample, SplitSample
from uw_d2.structures.types import Size
from uw_d2.utils.file_io import write_bytes

_SUIM_PADDING_ROWS = 55
_VOC_MASK_DIRECTORY = re.compile(r"/segmentation(class|object)(?:png|aug|raw)?(?![a-z])")


def read_mask_directories(file_index: FileIndex, diagnostics: Diagnostics) -> Iterator[SplitSample]:
    """Yield a sample for each class mask in ``file_index``. Errors go to ``diagnostics``."""
    files = [file for file in file_index.masks if not is_voc_mask(file)]
    # SUIM's mask directory has a subdirectory per class, with binary copies of the same masks.
    names_by_directory = defaultdict(set)
    for file in files:
        names_by_directory[file_index.get_directory(file)].add(file.name)
    parent_names = {x: names_by_directory.get(x.parent, ()) for x in names_by_directory}
    files = [
        file for file in files if file.name not in parent_names[file_index.get_directory(file)]
    ]
    images_by_mask = _match_images(file_index, files)
    if not any(images_by_mask.values()):
        return
    masks_by_image: dict[Path, Path] = {}
    for mask in build_class_masks(file_index, files, diagnostics).values():
        with diagnostics.catch_parse_errors(mask.path):
            image = require_single_image(images_by_mask[mask.path])
            if (first_mask := masks_by_image.setdefault(image, mask.path)) != mask.path:
                raise UserError(
                    f"is a second mask of {image}, after {first_mask}. Expected one mask with all "
                    "classes: merge them, or move one set out of the dataset."
                )
            size = read_image_size(image)
            is_suim = mask.encoding.codes == SUIM_ENCODING.codes
            require_mask_size(mask.path, size, _SUIM_PADDING_ROWS if is_suim else 0)
            yield file_index.find_split(mask.path, image), Sample(image, size, (), image, mask)


def _match_images(file_index: FileIndex, masks: list[Path]) -> dict[Path, list[Path]]:
    if not masks:
        return {}
    get_image_stem = build_mask_key_function(file_index.images)
    # LabelMe has an `img.png` in every directory, which would all be compared with each other.
    local_images = defaultdict(list)
    for image in file_index.images:
        local_images[os.path.dirname(image), get_stem_key(image)].append(image)
    matches = {mask: local_images[os.path.dirname(mask), get_image_stem(mask)] for mask in masks}
    unmatched_masks = [mask for mask, images in matches.items() if not images]
    return matches | select_closest_images(file_index.match_images(unmatched_masks, get_image_stem))


def build_class_masks(
    file_index: FileIndex, files: Sequence[Path], diagnostics: Diagnostics
) -> dict[Path, ClassMask]:
    """Map the mask ``files`` to class masks. Errors go to ``diagnostics``.

    Files with the same nearest class list in ``file_index`` share one encoding.
    """
    read_configs = cache(_read_yaml_configs)
    class_files = {}
    for directory in set(map(file_index.get_directory, files)):
        configs = [
            x for path in file_index.iterate_ancestors(directory) for x in read_configs(path)
        ]
        configs = [*configs, *file_index.dataset_yamls]
        class_files[directory] = _find_class_file(file_index, directory, configs)
    groups = defaultdict(list)
    for file in files:
        groups[class_files[file_index.get_directory(file)]].append(file)
    masks: dict[Path, ClassMask] = {}
    for class_file, group in groups.items():
        with diagnostics.catch_parse_errors(class_file or group[0].parent):
            if class_file:
                entries = read_class_list(class_file)
            else:
                entries = _find_other_class_list(file_index, group, diagnostics)
            encoding = find_label_encoding(entries, group)
            masks |= {file: ClassMask(file, encoding) for file in group}
            if not entries:
                diagnostics.warnings.append(
                    f"{os.path.commonpath(set(map(os.path.dirname, group)))}: with no labelmap.txt "
                    f"or classes.txt, its classes are assumed to be {', '.join(encoding.names)}. "
                    "To name them, add such a file there, or in each mask directory."
                )
            elif len(encoding.names) > len(entries) and encoding.names[0] == IGNORE_LABEL:
                diagnostics.warnings.append(
                    f"{class_file or group[0].parent}: has no class for the value 0, so those "
                    "pixels are unlabeled, and are neither trained on nor scored. If they are a "
                    "class, list it."
                )
    return masks


def _find_other_class_list(
    file_index: FileIndex, masks: list[Path], diagnostics: Diagnostics
) -> list[ClassEntry]:
    """Return the classes in the only file of the dataset that can be the class list of ``masks``.

    Such a file has an unconventional name or directory, so an unsuitable one is not an error.
    """
    candidates = list(filter(may_be_class_file, file_index.get_files(".json", ".csv", ".txt")))
    if not candidates:
        return []
    image_stems, mask_set = set(map(get_stem_key, file_index.images)), set(masks)
    other_masks = [file for file in file_index.masks if file not in mask_set]
    files_by_entries: dict[tuple[ClassEntry, ...], Path] = {}
    for file in candidates:
        # A list above other masks, or above only other images, belongs to those.
        is_above_masks = masks[0].is_relative_to(file.parent)
        other_files = other_masks if is_above_masks else [*file_index.masks, *file_index.images]
        if any(other.is_relative_to(file.parent) for other in other_files):
            continue
        with suppress(UserError, OSError, ValueError, TypeError, IndexError):
            entries = read_class_list(file)
            # A list of names without `background` may be for boxes, whose first index differs.
            has_codes = entries[0].index is not None or entries[0].color is not None
            stems = (get_stem_key(Path(entry.name.split()[0])) for entry in entries)
            if (has_codes or entries[0].name == BACKGROUND_CLASS) and image_stems.isdisjoint(stems):
                find_label_encoding(entries, masks)
                files_by_entries.setdefault(tuple(entries), file)
    if len(files_by_entries) != 1:
        return []
    ((class_list, file),) = files_by_entries.items()
    diagnostics.warnings.append(f"{file}: read as the class list of {masks[0].parent}.")
    return list(class_list)


def _read_yaml_configs(directory: Path) -> list[DatasetYaml]:
    configs = []
    for file in sorted(directory.glob("[!.]*.y*ml")):
        with suppress(UserError, OSError):  # It need not be a dataset's.
            configs.append(read_dataset_yaml(file))
    return list(filter(None, configs))


def _find_class_file(
    file_index: FileIndex, directory: Path, configs: list[DatasetYaml]
) -> Path | None:
    """Return the class list of the masks in ``directory``, which may be one of ``configs``."""
    configs = [x for x in configs if "names" in x.document and directory.is_relative_to(x.scope)]
    configs.sort(key=lambda config: config.file != file_index.path)
    declared_files = (config.file for config in configs if config.document.get("masks_dir"))
    # Ultralytics' default is `masks`. Next to `labels`, the names are those of the polygons.
    default_files = (
        config.file
        for config in configs
        if "masks" in directory.parts
        and not [*config.root.glob("labels/"), *config.root.glob("*/labels/")]
    )
    return (
        next(declared_files, None)
        or file_index.find_nearest_file(directory, CLASS_NAME_FILES)
        or next(default_files, None)
    )


def require_mask_size(mask: Path, size: Size, padding_rows: int = 0) -> None:
    """Raise ``UserError`` unless the file ``mask`` has its image's ``size``, ``(H, W)``.

    Args:
        padding_rows: The number of extra rows allowed at the bottom, as some SUIM masks have.
    """
    height, width = read_image_size(mask)
    if width != size[1] or height not in (size[0], size[0] + padding_rows):
        raise UserError(
            f"{mask} is {width}x{height} pixels, but its image is {size[1]}x{size[0]} after EXIF "
            "orientation. Export the mask at the image's size."
        )


def is_voc_mask(file: Path) -> bool:
    """Return whether ``file`` is in one of Pascal VOC's mask directories."""
    return bool(get_voc_mask_kind(file))


def get_voc_mask_kind(file: Path) -> str:
    """Return ``class`` or ``object`` for a ``file`` under a VOC mask directory, else ``""``."""
    kinds = _VOC_MASK_DIRECTORY.findall(file.parent.as_posix().lower())
    return kinds[-1] if kinds else ""


def write_labelmap(directory: Path, classes: Sequence[str]) -> None:
    """Write CVAT's ``labelmap.txt`` in ``directory``, with VOC's colors for ``classes``."""
    lines = (
        f"{name}:{format_color(get_voc_color(index))}::\n" for index, name in enumerate(classes)
    )
    content = f"# label:color_rgb:parts:actions\n{''.join(lines)}"
    write_bytes(directory / "labelmap.txt", content.encode())
