"""Blending the class probabilities of overlapping tiles, one tile's core at a time."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from uw_d2.inference.tiling import Tile

type Probabilities = NDArray[np.float32]
"""``(classes, rows, columns)``, on a low-resolution grid that spans an image, tile or core."""


def blend_tiles(
    tiles: Sequence[Tile], segment: Callable[[Tile], Probabilities | None]
) -> Iterator[tuple[Tile, Probabilities]]:
    """Yield each tile with the probabilities of its core, averaged over the tiles that overlap it.

    Each tile is segmented once, and about two rows of tiles are in memory at a time.

    Args:
        tiles: A grid of tiles, in row-major order.
        segment: Returns the probabilities of a tile, or ``None`` to skip it.
    """
    rows = [list(row) for _, row in groupby(tiles, key=lambda tile: tile.top)]
    outputs: dict[Tile, Probabilities | None] = {}
    for y, row in enumerate(rows):
        for x, tile in enumerate(row):
            adjacent_rows = rows[max(y - 1, 0) : y + 2]
            neighbors = [n for other in adjacent_rows for n in other[max(x - 1, 0) : x + 2]]
            outputs |= {n: segment(n) for n in neighbors if n not in outputs}
            sources = {n: output for n in neighbors if (output := outputs[n]) is not None}
            if tile in sources:
                yield tile, sources[tile] if len(tiles) == 1 else _blend_core(tile, sources)
            if x and y:
                del outputs[rows[y - 1][x - 1]]
        if y:
            del outputs[rows[y - 1][-1]]


def _blend_core(tile: Tile, sources: dict[Tile, Probabilities]) -> Probabilities:
    """Resample ``sources`` to the core of ``tile``, weighted by a triangular window."""
    class_count, row_count, column_count = sources[tile].shape
    left, top, right, bottom = tile.core
    y = _get_cell_centers(top, bottom, tile.size[0] / row_count)
    x = _get_cell_centers(left, right, tile.size[1] / column_count)
    total = np.zeros((class_count, len(y), len(x)), np.float32)
    for source, probabilities in sources.items():
        rows, row_weights = _build_weights(y, source.top, source.bottom, probabilities.shape[1])
        columns, column_weights = _build_weights(
            x, source.left, source.right, probabilities.shape[2]
        )
        total[:, rows, columns] += row_weights @ probabilities @ column_weights.T
    return np.asarray(total / total.sum(0), np.float32)


def _get_cell_centers(start: int, stop: int, cell_length: float) -> NDArray[np.float64]:
    cell_count = max(round((stop - start) / cell_length), 1)
    return start + (np.arange(cell_count) + 0.5) * (stop - start) / cell_count


def _build_weights(
    positions: NDArray[np.float64], start: int, stop: int, cell_count: int
) -> tuple[slice, NDArray[np.float32]]:
    """Return the ``positions`` inside a tile, and their ``(positions, cell_count)`` weights.

    The weights interpolate linearly between the tile's cells, and fall to 0 at its edges.
    """
    inside = slice(*np.searchsorted(positions, (start, stop)))
    fractions = (positions[inside, None] - start) / (stop - start)
    cells = (fractions * cell_count - 0.5).clip(0, cell_count - 1)
    interpolation = np.maximum(1 - np.abs(cells - np.arange(cell_count)), 0)
    return inside, (interpolation * np.minimum(fractions, 1 - fractions)).astype(np.float32)
