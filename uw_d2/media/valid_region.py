"""Exclusion of transparent and no-data pixels, for functions that take no mask."""

import numpy as np

from uw_d2.media.pixel_decoding import ValidMask, iterate_row_slices
from uw_d2.structures.types import ImageArray

_MAX_SAMPLE_COUNT = 2**22


def fill_invalid_pixels(rgb: ImageArray, mask: ValidMask) -> None:
    """Overwrite the pixels of ``rgb`` outside ``mask`` with a sample of those inside it.

    The color statistics of the whole ``(H, W, 3)`` image then approximate those of its valid part.
    """
    step = np.count_nonzero(mask) // _MAX_SAMPLE_COUNT + 1
    row_slices = list(iterate_row_slices(*mask.shape))
    samples = np.concatenate([rgb[rows][mask[rows]][::step].copy() for rows in row_slices])
    np.random.default_rng(0).shuffle(samples.view("V3"))
    for rows in row_slices:
        is_invalid = ~mask[rows]
        rgb[rows][is_invalid] = np.resize(samples, (np.count_nonzero(is_invalid), 3))


def find_largest_rectangle(mask: ValidMask) -> tuple[slice, slice]:
    """Return the rows and columns of the largest rectangle in which ``mask`` is true."""
    width = mask.shape[1]
    columns = np.arange(width)
    # For each column: the height of its run of true values, and how far that run can be widened.
    heights, lefts, rights = np.zeros(width, int), np.zeros(width, int), np.full(width, width)
    max_area, slices = 0, (slice(0, 0), slice(0, 0))
    for bottom, row in enumerate(mask, 1):
        run_starts = np.maximum.accumulate(np.where(row, 0, columns + 1))
        run_ends = np.minimum.accumulate(np.where(row, width, columns)[::-1])[::-1]
        heights = np.where(row, heights + 1, 0)
        lefts = np.where(row, np.maximum(lefts, run_starts), 0)
        rights = np.where(row, np.minimum(rights, run_ends), width)
        areas = heights * (rights - lefts)
        if areas[index := areas.argmax()] > max_area:
            max_area = areas[index]
            slices = slice(bottom - heights[index], bottom), slice(lefts[index], rights[index])
    return slices
