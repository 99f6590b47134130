"""The naming conventions that tell class masks from images, and pair them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cache
from pathlib import Path

from uw_d2.annotations.dataset_yaml import DatasetYaml, join_path
from uw_d2.annotations.formats.class_lists import is_class_file

IMAGE_DIRECTORY = re.compile(r"(jpeg|png)?images?|imgs?|img_dir|photos|frames|leftimg8bit", re.I)
MASK_DIRECTORY = re.compile(
    r"(.*[ _-])?masks?|labels?|annotations?|ann_dir|gt(fine|coarse)?|ground[ _-]?truth|seg|"
    r"segmentations?(class|object)?(png)?",
    re.IGNORECASE,
)
_MASK_WORDS = (
    r"masks?|labels?|gts?|seg(?:s|maps?|mentations?)?|ann(?:ot|otations?)?|"
    r"(?:ground[ _-]?)?truths?|targets?"
)
_MASK_WORD = re.compile(rf"(?<![a-z])({_MASK_WORDS})(?![a-z])|(annot|masks?|labels?|gt)$")
_IMAGE_WORDS = r"leftimg8bit|images?|img|rgb|raw|orig(?:inal)?|photo|frame|input"
_IMAGE_AFFIX = re.compile(rf"(^|[ _.-])({_IMAGE_WORDS})$|^({_IMAGE_WORDS})[ _.-]?(?![a-z])")
_MASK_SUFFIX = re.compile(r"(^|[ _.-])(masks?|labels?|gt|seg|segmentation)$")
_MASK_PREFIX = re.compile(r"^(mask|label|gt|seg)([ _.-]|(?=\d))")
# These also end the names of ordinary images, so they count only in a mask directory.
_WEAK_MASK_SUFFIX = re.compile(rf"[ _.-]({_MASK_WORDS}|anno|lab|[lmp]|jpe?g|png|tiff?)$")
_SIDECAR_SUFFIXES = ("_gtFine_polygons.json", "_gtCoarse_polygons.json", ".aux.xml")
_CITYSCAPES_STEM = re.compile(r"(.*)_gt(?:fine|coarse)(?:_([a-z]+))?")
_DERIVED_FILE_HINT = re.compile(r"(img|label|_viz)\.png|visualization|_gt")
_CITYSCAPES_VARIANTS = (None, "labelids", "labeltrainids", "color")
"""The files of one annotation that hold classes, in order of precedence."""


def classify_image_files(
    root: Path, files: Sequence[Path], documents: Iterable[Path], configs: Iterable[DatasetYaml]
) -> tuple[list[Path], list[Path]]:
    """Return the images and the masks among ``files``. Visualizations and copies are neither.

    Args:
        root: The directory that contains all ``files``.
        documents: The JSON and XML files. Images next to one are not masks.
        configs: The dataset YAML files, whose ``masks_dir`` names a mask directory.
    """
    files = _remove_derived_files(files)
    annotation_directories = {
        os.path.dirname(file) for file in documents if not is_mask_companion(file)
    }
    declared_names = {
        join_path(config.root, name).name
        for config in configs
        if isinstance(name := config.document.get("masks_dir"), str)
    }
    stems_by_directory: dict[str, set[str]] = defaultdict(set)
    keys = [(os.path.dirname(file), get_stem_key(file)) for file in files]
    for directory, stem in keys:
        stems_by_directory[directory].add(stem)
    paired_directories = _find_paired_directories(root, stems_by_directory)

    @cache
    def find_mask_directory_name(directory: str) -> str:
        path = Path(directory)
        if directory in annotation_directories:
            return ""
        if paired := paired_directories.intersection((path, *path.parents)):
            return max(paired).name
        names = [root.name, *path.relative_to(root).parts]
        if any(map(IMAGE_DIRECTORY.fullmatch, names[1:])):
            return ""
        return next(
            (x for x in reversed(names) if x in declared_names or MASK_DIRECTORY.fullmatch(x)), ""
        )

    all_stems = set().union(*stems_by_directory.values())
    get_local_keys = cache(lambda directory: _index_image_stems(stems_by_directory[directory]))

    def is_mask(file: Path, directory: str, stem: str) -> bool:
        is_lossless = not str(file).lower().endswith((".jpg", ".jpeg"))
        if name := find_mask_directory_name(directory):
            return is_lossless or "mask" in name.lower()
        if _CITYSCAPES_STEM.fullmatch(stem):
            return True
        if (key := _MASK_SUFFIX.sub("", stem)) != stem and key in all_stems:
            return True
        key = _MASK_PREFIX.sub("", key) if key == stem else key
        return key != stem and is_lossless and key in get_local_keys(directory)

    images, masks = list[Path](), list[Path]()
    for file, key in zip(files, keys, strict=True):
        (masks if is_mask(file, *key) else images).append(file)
    return images, sorted(masks, key=lambda mask: mask.parts)


def build_mask_key_function(images: Iterable[Path]) -> Callable[[Path], str]:
    """Return a function from a mask file to the normalized stem of its image among ``images``."""
    stems_by_key = _index_image_stems(set(map(get_stem_key, images)))

    def get_image_stem(mask: Path) -> str:
        stem = get_stem_key(mask)
        if match := _CITYSCAPES_STEM.fullmatch(stem):
            return stems_by_key.get(match[1], f"{match[1]}_leftimg8bit")
        if stem in stems_by_key:
            return stems_by_key[stem]
        keys = _list_mask_keys(stem)
        return next((stems_by_key[key] for key in keys if key in stems_by_key), keys[1])

    return get_image_stem


def select_closest_images(images_by_mask: dict[Path, list[Path]]) -> dict[Path, list[Path]]:
    """Keep the images whose path has the words of their mask's path, as ``X`` for ``X GT``.

    A directory that loses for one mask is excluded for all masks next to that one, so that it
    cannot supply an image that is missing from the right directory.
    """
    split_words = cache(_split_words)
    excluded_directories: dict[Path, set[Path]] = defaultdict(set)
    for mask, images in images_by_mask.items():
        if len(images) > 1:
            mask_words = split_words(mask.parent)
            words = {image.parent: split_words(image.parent) for image in images}
            ranks = {path: (len(x & mask_words), -len(x)) for path, x in words.items()}
            max_rank = max(ranks.values())
            excluded_directories[mask.parent].update(x for x in ranks if ranks[x] < max_rank)
    if not excluded_directories:
        return images_by_mask
    return {
        mask: [image for image in images if image.parent not in excluded_directories[mask.parent]]
        for mask, images in images_by_mask.items()
    }


def is_mask_companion(file: Path) -> bool:
    """Return whether ``file`` accompanies masks: a class list, or a Cityscapes or GDAL sidecar."""
    return is_class_file(file) or file.name.endswith(_SIDECAR_SUFFIXES)


def get_stem_key(file: Path) -> str:
    """Return the stem of ``file`` in lowercase NFC: Windows ignores case, and macOS uses NFD."""
    return unicodedata.normalize("NFC", file.stem).lower()


def _remove_derived_files(files: Sequence[Path]) -> list[Path]:
    """Remove the visualizations, and the further copies of an annotation, that exporters write."""
    derived_files, cityscapes_variants = set(), defaultdict(list)
    for file in filter(lambda file: _DERIVED_FILE_HINT.search(str(file).lower()), files):
        if file.name in ("img.png", "label.png", "label_viz.png"):
            if file.name == "label_viz.png" or _is_export_of_present_json(file.parent):
                derived_files.add(file)
        elif os.path.dirname(file).endswith("Visualization"):
            derived_files.add(file)
        elif match := _CITYSCAPES_STEM.fullmatch(get_stem_key(file)):
            derived_files.add(file)
            if match[2] in _CITYSCAPES_VARIANTS:
                rank = _CITYSCAPES_VARIANTS.index(match[2])
                cityscapes_variants[file.parent, match[1]].append((rank, file))
    derived_files -= {min(variants)[1] for variants in cityscapes_variants.values()}
    return [file for file in files if file not in derived_files]


def _is_export_of_present_json(directory: Path) -> bool:
    """LabelMe exports ``a.json`` to the directory ``a_json`` or ``a``, with a copy of the image."""
    json_file = directory.parent / f"{directory.name.removesuffix('_json')}.json"
    return (directory / "label_names.txt").exists() and json_file.exists()


def _find_paired_directories(root: Path, stems_by_directory: dict[str, set[str]]) -> set[Path]:
    """Return the directories such as ``Trout GT`` or ``trainannot`` that mirror a sibling.

    Such a name alone is not enough: ``reef_annotations`` may be a whole dataset.
    """
    candidates: dict[Path, set[str]] = defaultdict(set)
    sibling_stems: dict[Path, set[str]] = defaultdict(set)
    for directory, stems in stems_by_directory.items():
        path, has_mask_word = Path(directory), False
        if IMAGE_DIRECTORY.fullmatch(path.name):
            sibling_stems[path] |= stems
        for ancestor in (path, *path.parents)[: len(path.relative_to(root).parts)]:
            if _MASK_WORD.search(ancestor.name.lower()):
                has_mask_word = True
                candidates[ancestor] |= stems
            elif not has_mask_word:
                sibling_stems[ancestor.parent] |= stems
    image_keys = {x: _index_image_stems(sibling_stems[x]) for x in {y.parent for y in candidates}}
    return {
        directory
        for directory, stems in candidates.items()
        if not any(IMAGE_DIRECTORY.fullmatch(entry.name) for entry in directory.glob("*/"))
        and 2 * sum(_has_image(stem, image_keys[directory.parent]) for stem in stems) > len(stems)
    }


def _has_image(mask_stem: str, image_keys: Collection[str]) -> bool:
    return mask_stem in image_keys or any(key in image_keys for key in _list_mask_keys(mask_stem))


def _index_image_stems(stems: Collection[str]) -> dict[str, str]:
    """Map each of ``stems``, with and without a word such as ``_img``, to itself."""
    return {_IMAGE_AFFIX.sub("", x, count=1): x for x in sorted(stems)} | {x: x for x in stems}


def _list_mask_keys(stem: str) -> list[str]:
    """Return ``stem``, then ``stem`` without each kind of affix that marks a mask."""
    return [stem, *(x.sub("", stem) for x in (_MASK_SUFFIX, _MASK_PREFIX, _WEAK_MASK_SUFFIX))]


def _split_words(directory: Path) -> set[str]:
    return set(re.findall(r"[^\W_]+", re.sub(r"annot\b", "", str(directory).lower())))
