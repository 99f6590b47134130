"""Converting pixel coordinates to map coordinates, and measuring areas on the ground."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import rasterio.warp
from numpy.typing import NDArray
from rasterio._err import CPLE_BaseError
from rasterio.crs import CRS

from uw_d2.errors import UserError
from uw_d2.structures.types import Size

type Ring = NDArray[np.float64]
"""``(N, 2)`` XY vertices, of which the last repeats the first."""

_WGS84 = "OGC:CRS84"
_SEMI_MAJOR_AXIS_METERS, _SQUARED_ECCENTRICITY = 6378137.0, 6.69437999014e-3


@dataclass(frozen=True)
class Georeference:
    """The position of a raster on a map.

    Args:
        transform: The ``Affine`` from pixel corners to coordinates in ``crs``.
        crs: The coordinate reference system, or ``None`` if the file declares none.
    """

    transform: Any
    crs: CRS | None

    @property
    def is_local(self) -> bool:
        """Whether ``crs`` has no position on Earth, as for a mosaic with only scale bars."""
        return bool(self.crs and not (self.crs.is_geographic or self.crs.is_projected))

    def convert_rings(self, rings: Sequence[Ring]) -> list[Ring]:
        """Convert ``rings`` from pixels to WGS 84 longitude and latitude, or to a local ``crs``."""
        matrix = np.reshape(self.transform[:6], (2, 3))
        points = np.concatenate(rings) @ matrix[:, :2].T + matrix[:, 2]
        if not self.is_local:
            try:
                points = np.column_stack(rasterio.warp.transform(self.crs, _WGS84, *points.T))
            except CPLE_BaseError:  # GDAL's errors have no public class.
                points = np.full_like(points, np.nan)
            if not (np.abs(points) <= (360, 90)).all():
                raise UserError(
                    f"its coordinates are outside the range of its CRS, {self.crs}. Assign the "
                    "right CRS, for example with `rio edit-info --crs`."
                )
            points[:, 0] -= 360 * np.round(points[:, 0] / 360)
        return np.split(points, np.cumsum([len(ring) for ring in rings])[:-1])

    def compute_area(self, ring: Ring) -> float:
        """Return the square meters inside ``ring``, which comes from ``convert_rings``.

        The area is that on the WGS 84 ellipsoid, so no map projection distorts it. The ring is
        treated as planar, with a relative error below 1e-4 up to a diameter of 100 km.
        """
        if self.crs and self.is_local:
            return abs(compute_signed_area(ring)) * float(self.crs.units_factor[1]) ** 2
        points = _convert_to_geocentric(ring)
        points -= points[0]
        return float(np.linalg.norm(np.cross(points[:-1], points[1:]).sum(0))) / 2

    def compute_pixel_area(self, size: Size) -> float | None:
        """Return the mean square meters per pixel of a raster of ``size``, if it has a CRS."""
        if not self.crs:
            return None
        outline = np.array([(0, 0), (1, 0), (1, 1), (0, 1), (0, 0)], float) * size[::-1]
        return self.compute_area(self.convert_rings([outline])[0]) / (size[0] * size[1])


def compute_signed_area(ring: Ring) -> float:
    """Return the planar area of ``ring``, which is positive if it is counterclockwise."""
    x, y = (ring - ring[0]).T
    return float(x[:-1] @ y[1:] - x[1:] @ y[:-1]) / 2


def _convert_to_geocentric(ring: Ring) -> NDArray[np.float64]:
    """Convert ``(N, 2)`` longitudes and latitudes to ``(N, 3)`` Earth-centered meters."""
    longitude, latitude = np.radians(ring).T
    radius = _SEMI_MAJOR_AXIS_METERS / np.sqrt(1 - _SQUARED_ECCENTRICITY * np.sin(latitude) ** 2)
    x, y = radius * np.cos(latitude) * (np.cos(longitude), np.sin(longitude))
    return np.column_stack([x, y, radius * (1 - _SQUARED_ECCENTRICITY) * np.sin(latitude)])
