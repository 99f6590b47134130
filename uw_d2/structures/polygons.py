"""Converting a bitmap to polygons that reproduce it with few enough vertices to edit."""

from collections.abc import Iterator

import contourpy
import cv2
import numpy as np
from numpy.typing import NDArray

from uw_d2.structures.masks import Mask, Polygons, rasterize_segmentation

type Ring = NDArray[np.float32]

MIN_POLYGON_IOU = 0.98
# In pixels. The last one only removes collinear points.
_TOLERANCES = (1.5, 1.0, 0.75, 0.6, 0.5, 0.4, 0.01)


def trace_polygons(mask: Mask) -> Polygons:
    """Return a polygon for each component of ``mask``, simplified within ``MIN_POLYGON_IOU``.

    COCO polygons cannot have holes, so a zero-width bridge connects each hole to its exterior.
    """
    padded = np.pad(mask.bitmap, 1)
    components = list(_trace_components(padded))
    if not components:
        return []
    for tolerance in _TOLERANCES:
        polygons = [
            _connect_holes([_simplify_ring(ring, tolerance) for ring in rings])
            for rings in components
        ]
        segmentation = [polygon.ravel().tolist() for polygon in polygons]
        rasterized = rasterize_segmentation(segmentation, padded.shape) > 0
        intersection = np.count_nonzero(rasterized & padded)
        if intersection >= MIN_POLYGON_IOU * np.count_nonzero(rasterized | padded):
            break
    offset = np.array([mask.x - 1, mask.y - 1])
    return [(polygon + offset).ravel().tolist() for polygon in polygons]


def _trace_components(bitmap: NDArray[np.bool_]) -> Iterator[list[Ring]]:
    """Yield each component's exterior ring and then its holes, midway between pixel centers."""
    y, x = np.indices(bitmap.shape, float)
    # contour_generator would take longer to build a masked array than this takes to trace.
    generator = contourpy.SerialContourGenerator(
        x,
        y,
        bitmap.astype(float),
        np.zeros_like(bitmap),
        corner_mask=True,
        line_type=contourpy.LineType.Separate,
        fill_type=contourpy.FillType.OuterOffset,
        quad_as_tri=False,
        z_interp=contourpy.ZInterp.Linear,
    )
    for points, offsets in zip(*generator.filled(0.5, 2), strict=True):
        rings = np.split(np.asarray(points, np.float32) + 0.5, np.asarray(offsets)[1:-1])
        yield [ring[:-1] for ring in rings]


def _simplify_ring(ring: Ring, tolerance: float) -> Ring:
    vertices = cv2.approxPolyDP(ring, tolerance, closed=True)
    simplified = np.asarray(vertices, np.float32).reshape(-1, 2)
    # A component or hole that is smaller than the tolerance must not be removed.
    return simplified if len(simplified) >= 3 and len(ring) > 12 else ring


def _connect_holes(rings: list[Ring]) -> Ring:
    exterior, *holes = rings
    if not holes:
        return exterior
    pieces_by_vertex = [[point[None]] for point in exterior]
    for hole in holes:
        start = int(np.square(exterior - hole[0]).sum(1).argmin())
        end = int(np.square(hole - exterior[start]).sum(1).argmin())
        pieces_by_vertex[start] += [hole[end:], hole[: end + 1], exterior[start][None]]
    return np.concatenate([piece for vertex_pieces in pieces_by_vertex for piece in vertex_pieces])
