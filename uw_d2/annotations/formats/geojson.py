"""Writing predictions as GeoJSON (RFC 7946). Importing this module needs the ``geo`` extra."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import batched, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.features
import shapely
from rasterio.transform import Affine

from uw_d2.media.georeference import Georeference, Ring, compute_signed_area
from uw_d2.structures.prediction import Prediction
from uw_d2.structures.types import IGNORE_INDEX
from uw_d2.utils.json_stream import write_json_stream

type Polygon = list[Ring]
"""The exterior ring, and then the holes."""

_DECIMALS = 10
"""In degrees, about 0.01 mm: a pixel of a mosaic may be smaller than a millimeter."""
_BATCH_SIZE = 256
"""Features per coordinate transformation, whose setup takes longer than a feature's points."""


class Region(NamedTuple):
    """A feature's ``polygons`` along pixel edges, in pixel coordinates, and its ``properties``."""

    polygons: list[Polygon]
    properties: dict[str, Any]


def trace_detections(prediction: Prediction) -> Iterator[Region]:
    """Yield a region for each detection. One with an empty mask has no polygons."""
    for detection in prediction:
        mask, shapes = detection.mask, []
        if mask.area:
            bitmap, offset = np.ascontiguousarray(mask.bitmap), Affine.translation(mask.x, mask.y)
            shapes = rasterio.features.shapes(bitmap.view(np.uint8), bitmap, transform=offset)
        properties = {"class": detection.label, "score": round(detection.score, 4)}
        yield Region([_get_rings(geometry) for geometry, _ in shapes], properties)


def trace_class_map(path: Path, classes: Sequence[str]) -> Iterator[Region]:
    """Yield a region for each 4-connected patch in the GeoTIFF of class indices at ``path``.

    GDAL reads the raster row by row, so only the polygons are in memory.
    """
    with rasterio.open(path, driver="GTiff") as dataset:
        to_pixels = np.reshape((~dataset.transform)[:6], (2, 3))
        for geometry, index in rasterio.features.shapes(rasterio.band(dataset, 1)):
            if index != IGNORE_INDEX:
                rings = (
                    ring @ to_pixels[:, :2].T + to_pixels[:, 2] for ring in _get_rings(geometry)
                )
                yield Region([[ring.round() for ring in rings]], {"class": classes[int(index)]})


def write_geojson(
    path: Path, regions: Iterable[Region], georeference: Georeference, properties: dict[str, Any]
) -> None:
    """Write a ``FeatureCollection`` in which each feature has its ``area_m2``.

    Args:
        path: The output file.
        regions: One for each feature.
        georeference: That of the raster. It must have a CRS. A local one cannot be converted to
            WGS 84, so its coordinates are kept, and declared in the ``crs`` member that GDAL reads.
        properties: Added to every feature.
    """
    document: dict[str, Any] = {"type": "FeatureCollection"}
    if georeference.crs and georeference.is_local:
        document["crs"] = {"type": "name", "properties": {"name": georeference.crs.to_wkt()}}
    features = (
        _build_feature(region, georeference, properties)
        for batch in batched(regions, _BATCH_SIZE, strict=False)
        for region in _convert_regions(batch, georeference)
    )
    write_json_stream(path, document | {"features": features})


def _get_rings(geometry: dict[str, Any]) -> Polygon:
    return [np.array(ring, float) for ring in geometry["coordinates"]]


def _convert_regions(regions: Sequence[Region], georeference: Georeference) -> Iterator[Region]:
    rings = [ring for region in regions for polygon in region.polygons for ring in polygon]
    converted = iter(georeference.convert_rings(rings) if rings else ())
    for polygons, properties in regions:
        yield Region([list(islice(converted, len(polygon))) for polygon in polygons], properties)


def _build_feature(
    region: Region, georeference: Georeference, properties: dict[str, Any]
) -> dict[str, Any]:
    polygons = region.polygons
    area = sum(
        georeference.compute_area(exterior) - sum(map(georeference.compute_area, holes))
        for exterior, *holes in polygons
    )
    if not georeference.is_local:
        polygons = [part for polygon in polygons for part in _split_at_antimeridian(polygon)]
    coordinates = [_format_polygon(polygon) for polygon in polygons]
    geometry = {"type": "MultiPolygon", "coordinates": coordinates}
    if len(coordinates) == 1:
        geometry = {"type": "Polygon", "coordinates": coordinates[0]}
    properties = region.properties | {"area_m2": float(f"{area:.7g}")} | properties
    return {"type": "Feature", "properties": properties, "geometry": geometry if polygons else None}


def _split_at_antimeridian(polygon: Polygon) -> list[Polygon]:
    if np.ptp(polygon[0][:, 0]) < 180:
        return [polygon]
    exterior, *holes = (np.column_stack([ring[:, 0] % 360, ring[:, 1]]) for ring in polygon)
    unwrapped = shapely.Polygon(exterior, holes)
    return [
        [np.subtract(ring.coords, (offset, 0)) for ring in (part.exterior, *part.interiors)]
        for west, offset in ((0, 0), (180, 360))
        for part in shapely.get_parts(unwrapped & shapely.box(west, -90, west + 180, 90))
        if part.area
    ]


def _format_polygon(polygon: Polygon) -> list[Any]:
    """Round the coordinates, and make the exterior counterclockwise and the holes clockwise."""
    return [
        ring[:: 1 if (compute_signed_area(ring) > 0) == (index == 0) else -1]
        .round(_DECIMALS)
        .tolist()
        for index, ring in enumerate(polygon)
    ]
