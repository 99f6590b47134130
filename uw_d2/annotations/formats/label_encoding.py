"""Determining how class masks encode their classes, from a class list or from the masks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from uw_d2.annotations.formats.mask_codec import (
    format_color,
    is_binary_mask,
    pack_color,
    read_mask_codes,
)
from uw_d2.errors import UserError
from uw_d2.structures.dataset import IGNORE_LABEL, LabelEncoding
from uw_d2.structures.masks import find_run_starts
from uw_d2.structures.types import IGNORE_INDEX

BACKGROUND_CLASS = "background"
"""The class of the pixels that no annotation covers."""

_SUIM_CLASSES = ("water", "diver", "plant", "wreck", "robot", "reef", "fish", "sea floor")
SUIM_ENCODING = LabelEncoding(
    _SUIM_CLASSES,
    tuple(pack_color(255 * (i >> 2), 255 * (i >> 1 & 1), 255 * (i & 1)) for i in range(8)),
    "color",
)
_SUIM_STEM = re.compile(r"[a-z]_r_\d+_")


@dataclass(frozen=True)
class ClassEntry:
    """A class, with its pixel value and its ``0xRRGGBB`` color if the file declares them."""

    name: str
    index: int | None = None
    color: int | None = None


def find_label_encoding(entries: Sequence[ClassEntry], masks: Sequence[Path]) -> LabelEncoding:
    """Infer one encoding for all ``masks``: a single mask of 0 and 255 would be ambiguous.

    Args:
        entries: The content of their class list, if there is one.
    """
    if not entries and all(_SUIM_STEM.fullmatch(mask.stem) for mask in masks):
        return SUIM_ENCODING
    names = [entry.name for entry in entries]
    indices = [entry.index for entry in entries if entry.index is not None]
    colors = [entry.color for entry in entries if entry.color is not None]
    if (class_count := len(set(names) - {IGNORE_LABEL})) > IGNORE_INDEX:
        raise UserError(f"lists {class_count} classes, but masks can have at most {IGNORE_INDEX}.")
    gray_levels = {color & 255 for color in colors if color % 0x010101 == 0}
    all_values: set[int] = set()
    palette, are_all_binary = b"", True
    for mask in masks:
        try:
            codes = read_mask_codes(mask)
        except UserError:
            continue  # Reported later, when this mask's sample is read.
        if colors and (codes.is_color or (codes.palette and not indices)):
            return _build_color_encoding(names, colors, indices)
        flattened = codes.values.ravel()
        values = set(np.unique(flattened[find_run_starts(flattened)]).tolist())
        if codes.is_color:
            raise UserError(
                f"{mask.name} is an RGB mask, but no file maps colors to classes. Add a "
                f"labelmap.txt with a line such as `fish:{format_color(max(values))}::` per class."
            )
        all_values |= values
        palette = palette or codes.palette
        are_all_binary &= is_binary_mask(codes.values, len(values))
        if names and not are_all_binary and not all_values <= gray_levels:
            break
    if colors and all_values <= gray_levels and not (indices and all_values <= {0, *indices}):
        return _build_color_encoding(names, colors, indices)
    # Declared indices say what white means, unless they are 0 and 1 for black and white.
    may_be_binary = not indices or set(indices) <= {0, 1} or set(indices) <= {0, 255}
    if are_all_binary and max(all_values, default=0) >= 224 and may_be_binary:
        return _build_binary_encoding(names)
    if indices and 0 not in indices:
        names, indices = [_get_unlisted_zero_class(names), *names], [0, *indices]
    if names:
        return LabelEncoding(tuple(names), tuple(indices or range(len(names))), "index", palette)
    return _build_numbered_encoding(all_values, palette)


def _get_unlisted_zero_class(names: list[str]) -> str:
    """Value 0 is unlabeled, as in Coralscapes, unless that would leave only one class."""
    return BACKGROUND_CLASS if len(set(names) - {IGNORE_LABEL}) == 1 else IGNORE_LABEL


def _build_color_encoding(names: list[str], colors: list[int], indices: list[int]) -> LabelEncoding:
    if indices and 0 not in (*indices, *colors):
        names, colors = [_get_unlisted_zero_class(names), *names], [0, *colors]
    return LabelEncoding(tuple(names), tuple(colors), "color")


def _build_binary_encoding(names: list[str]) -> LabelEncoding:
    if len(names) > 2:
        raise UserError(f"lists {len(names)} classes, but the masks are binary. Expected 1 or 2.")
    names = [BACKGROUND_CLASS, *(names or ["foreground"])][-2:]
    return LabelEncoding(tuple(names), (0, 1), "binary")


def _build_numbered_encoding(values: set[int], palette: bytes) -> LabelEncoding:
    # Among small indices, 255 is the ignore index. Among gray levels, it is another class.
    are_gray_levels = not palette and min(values - {0}, default=0) >= 16
    codes = sorted(values if are_gray_levels else values - {IGNORE_INDEX})
    if len(codes) > IGNORE_INDEX:
        raise UserError(
            f"its masks have {len(codes)} values, but can have at most {IGNORE_INDEX} classes."
        )
    names = (f"class {code}" if code else BACKGROUND_CLASS for code in codes)
    return LabelEncoding(tuple(names), tuple(codes), "index", palette)
