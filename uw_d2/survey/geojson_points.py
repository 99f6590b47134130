"""Maps of detections and individuals, as GeoJSON points at the camera's position."""

import json
from collections.abc import Iterable
from pathlib import Path

from uw_d2.survey.measurements import TABLE_HEADERS, ResultRow
from uw_d2.utils.file_io import atomic_write

_NUMERIC_COLUMNS = {column for header in TABLE_HEADERS.values() for column in header} - {
    *("video", "image", "class"),
}


def write_points(path: Path, rows: Iterable[ResultRow]) -> None:
    """Write a feature for each of ``rows`` that has a position, with the row as its properties."""
    with atomic_write(path) as file:
        file.write(b'{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for row in rows:
            coordinates = [row["longitude"], row["latitude"]]
            if not all(isinstance(value, float) for value in coordinates):
                continue
            numbers = {
                name: json.loads(row[name] or "null") for name in _NUMERIC_COLUMNS & row.keys()
            }
            feature = {
                "type": "Feature",
                "geometry": {"type": "Point", "coordinates": coordinates},
                "properties": row | numbers | {"image": row["image"] or None},
            }
            file.write((separator + json.dumps(feature)).encode())
            separator = ",\n"
        file.write(b"\n]}\n")
