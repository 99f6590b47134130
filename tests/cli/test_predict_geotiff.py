"""`uw-d2 predict` on GeoTIFFs. GDAL reads the outputs, and an equal-area projection gives areas."""

import json
import sys

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from rasterio.features import rasterize
from rasterio.transform import Affine
from rasterio.warp import transform, transform_geom
from shapely.geometry import shape

from tests.cli.predict_helpers import build_disc_image
from tests.helpers import save_image
from tests.survey.synthetic_transects import read_table
from uw_d2.media import geotiff, image_file
from uw_d2.media.geotiff import open_mosaic

pytestmark = pytest.mark.usefixtures("network_calls")

UTM_TRANSFORM = Affine(0.01, 0, 500_000, 0, -0.01, 8_000_000)
LOCAL_CRS = 'LOCAL_CS["Local Coordinates",LOCAL_DATUM["Local Datum",0],UNIT["foot",0.3048]]'


def write_geotiff(path, pixels, crs="EPSG:32755", affine=UTM_TRANSFORM, **options):
    height, width, count = pixels.shape
    options |= {"height": height, "width": width, "count": count, "dtype": pixels.dtype}
    with rasterio.open(path, "w", "GTiff", crs=crs, transform=affine, **options) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return path


def build_annulus_image():
    """Red, with a green annulus. It has a hole, and makes one in the red region around it."""
    image = np.full((200, 300, 3), (200, 100, 100), np.uint8)
    return cv2.circle(image, (150, 100), 50, (0, 255, 0), 30)


def compute_equal_area(geometry):
    longitude, latitude = shapely.get_coordinates(shape(geometry))[0]
    crs = f"+proj=laea +lat_0={latitude} +lon_0={longitude} +datum=WGS84"
    return shape(transform_geom("OGC:CRS84", crs, geometry)).area


def read_outputs(directory):
    features = json.loads((directory / "geojson/a.geojson").read_text())["features"]
    with rasterio.open(directory / "masks/a.tif") as dataset:
        return features, dataset.read(1), dataset.profile


@pytest.mark.parametrize(
    ("crs", "longitude", "latitude", "pixel_size", "expected_pixel_area"),
    [
        ("EPSG:32755", 147, -18, 0.001, (0.001 / 0.9996) ** 2),
        ("EPSG:2236", -81, 25, 0.1, (0.1 * 1200 / 3937) ** 2),  # US survey feet
        ("EPSG:3857", 5, 60, 0.02, 0.01**2 * 1.0034),  # Twice the scale, on a sphere
        ("EPSG:4326", 5, 60, 1e-7, 111_412 * 55_800 * 1e-14),  # Meters per degree at 60 degrees
        ("EPSG:32760", 180, -17, 0.01, (0.01 / 1.00086) ** 2),  # Across the antimeridian
        ("EPSG:3031", 166, -71, 0.01, 0.01**2),  # At the latitude of true scale
    ],
)
def test_semantic_polygons_match_class_map_and_ground_area(
    uw_d2, tmp_path, crs, longitude, latitude, pixel_size, expected_pixel_area
):
    (x,), (y,) = transform("OGC:CRS84", crs, [longitude], [latitude])
    affine = Affine.translation(x, y) @ Affine.rotation(20) @ Affine.scale(pixel_size, -pixel_size)
    affine @= Affine.translation(-140.3, -100)
    path = write_geotiff(tmp_path / "a.tif", build_annulus_image(), crs, affine)
    assert not uw_d2("predict", "suim", path, "--format", "geojson", "-o", tmp_path / "out")[0]
    features, indices, profile = read_outputs(tmp_path / "out")
    assert (profile["crs"], profile["transform"], profile["nodata"]) == (crs, affine, 255)
    assert (indices == build_annulus_image().argmax(2)).mean() > 0.98

    assert sorted(x["properties"]["class"] for x in features) == ["diver", "water", "water"]
    for feature in features:
        geometry, properties = feature["geometry"], feature["properties"]
        for polygon in shapely.get_parts(shape(geometry)):
            assert polygon.is_valid
            assert polygon.bounds[2] - polygon.bounds[0] < 1
            is_ccw = [ring.is_ccw for ring in (polygon.exterior, *polygon.interiors)]
            assert is_ccw == [True] + [False] * len(polygon.interiors)
        parts = [transform_geom("OGC:CRS84", crs, geometry)]
        is_inside = rasterize(parts, indices.shape, transform=affine) > 0
        assert set(indices[is_inside]) == {["water", "diver"].index(properties["class"])}
        assert properties["area_m2"] == pytest.approx(compute_equal_area(geometry), rel=1e-3)
        assert properties["area_m2"] == pytest.approx(is_inside.sum() * expected_pixel_area, 3e-4)
    (row,) = read_table(tmp_path / "out/cover.csv")
    assert float(row["valid_area_m2"]) == pytest.approx(indices.size * expected_pixel_area, 3e-4)


def test_instances_beyond_image_size_limit_keep_holes_and_skip_no_data(
    uw_d2, tmp_path, monkeypatch
):
    monkeypatch.setattr(image_file, "MAX_PIXELS", 1000)
    monkeypatch.setattr(geotiff, "_BLOCK_SIZE", 100)
    rgba = np.dstack([build_disc_image(10, size=(300, 1500)), np.full((300, 1500), 255, np.uint8)])
    cv2.circle(rgba, (1000, 200), 30, (0, 0, 255, 255), 20)
    rgba[:, :250, 3] = 0
    path = write_geotiff(tmp_path / "a.tif", rgba)
    assert not uw_d2("predict", "urpc", path, "--format", "geojson", "-o", tmp_path / "out")[0]
    features, indices, _ = read_outputs(tmp_path / "out")
    (row,) = read_table(tmp_path / "out/counts.csv")
    assert (row["echinus count"], row["starfish count"], len(features)) == ("6", "1", 7)
    assert (row["scale_reason"], float(row["valid_fraction"])) == ("georeferenced", 0.833333)
    assert ((indices == 255) == (rgba[..., 3] == 0)).all()

    (annulus,) = (x for x in features if x["properties"]["class"] == "starfish")
    assert annulus["properties"]["area_m2"] == pytest.approx(np.pi * (0.4**2 - 0.2**2), rel=0.08)
    polygon = shape(transform_geom("OGC:CRS84", "EPSG:32755", annulus["geometry"]))
    assert len(polygon.interiors) == 1
    assert polygon.centroid.distance(shapely.Point(500_010.005, 7_999_997.995)) < 0.01
    assert (
        (rasterize([polygon], indices.shape, transform=UTM_TRANSFORM) > 0) == (indices == 3)
    ).all()


def test_local_crs_keeps_its_coordinates_and_converts_its_unit(uw_d2, tmp_path):
    affine = Affine(0.1, 0, 1000, 0, -0.1, 20)
    path = write_geotiff(tmp_path / "a.tif", build_annulus_image(), LOCAL_CRS, affine)
    assert not uw_d2("predict", "suim", path, "--format", "geojson", "-o", tmp_path / "out")[0]
    features, *_ = read_outputs(tmp_path / "out")
    assert sum(x["properties"]["area_m2"] for x in features) == pytest.approx(600 * 0.3048**2)
    assert shapely.union_all([shape(x["geometry"]) for x in features]).bounds == (1000, 0, 1030, 20)


@pytest.mark.parametrize("variant", ["12-bit", "gray", "palette", "bgr", "nodata", "extra band"])
def test_pixel_formats_read_as_rgb(tmp_path, variant):
    expected = np.random.default_rng(0).integers(1, 256, (20, 30, 3), np.uint8)
    path, is_valid, roles = tmp_path / "a.tif", np.ones((20, 30), bool), rasterio.enums.ColorInterp
    match variant:
        case "12-bit":
            write_geotiff(path, expected.astype(np.uint16) << 4)
        case "gray":
            expected[:] = expected[..., :1]
            write_geotiff(path, expected[..., :1])
        case "palette":
            expected[..., 1], expected[..., 2] = 255 - expected[..., 0], 7
            with rasterio.open(write_geotiff(path, expected[..., :1]), "r+") as dataset:
                dataset.write_colormap(1, {n: (n, 255 - n, 7) for n in range(256)})
        case "bgr":
            with rasterio.open(write_geotiff(path, expected[..., ::-1]), "r+") as dataset:
                dataset.colorinterp = roles.blue, roles.green, roles.red
        case "nodata":
            expected[:5], expected[5:10, :, 0], is_valid[:5] = 0, 0, False
            write_geotiff(path, expected, nodata=0)
        case "extra band":
            is_valid[:5] = False
            pixels = np.dstack([expected, expected[..., 0], is_valid * np.uint8(255)])
            with rasterio.open(write_geotiff(path, pixels), "r+") as dataset:
                dataset.colorinterp = (
                    roles.red,
                    roles.green,
                    roles.blue,
                    roles.undefined,
                    roles.alpha,
                )
    with open_mosaic(path) as mosaic:
        assert (mosaic.rgb[2:15, 3:30] == expected[2:15, 3:]).all()
        assert ((mosaic.valid_mask[0:20, 0:30] if mosaic.valid_mask else True) == is_valid).all()


def test_unsuitable_files_are_reported_and_others_processed(uw_d2, tmp_path):
    image, directory = build_annulus_image(), tmp_path / "in"
    save_image(directory / "photo.png", image)
    content = write_geotiff(directory / "a.tif", image).read_bytes()
    (directory / "truncated.tif").write_bytes(content[: len(content) // 2])
    write_geotiff(directory / "float.tif", np.float32(image))
    write_geotiff(directory / "no-crs.tif", image, None)
    write_geotiff(directory / "wrong-crs.tif", image, "EPSG:4326")
    message, _ = uw_d2("predict", "suim", directory, "--format", "geojson", "-o", tmp_path / "out")
    for expected in (
        "photo.png: has no geotransform",
        "truncated.tif: cannot be read",
        "float.tif: has float32 pixels",
        "no-crs.tif: has no CRS",
        "wrong-crs.tif: its coordinates are outside",
    ):
        assert expected in message
    assert [row["image"] for row in read_table(tmp_path / "out/cover.csv")] == ["a.tif"]


def test_photo_next_to_mosaic_does_not_affect_its_scale(uw_d2, tmp_path):
    photo = save_image(tmp_path / "in/preview.jpg", np.zeros((1500, 2000), np.uint8))
    write_geotiff(tmp_path / "in/a.tif", build_annulus_image())
    uw_d2("predict", "suim", photo.parent, "--format", "geojson", "-o", tmp_path / "out")
    (row,) = read_table(tmp_path / "out/cover.csv")
    assert (row["image"], row["scale_reason"]) == ("a.tif", "georeferenced")


def test_without_rasterio_message_names_the_extra(uw_d2, tmp_path, monkeypatch):
    path = write_geotiff(tmp_path / "a.tif", build_annulus_image())
    monkeypatch.setitem(sys.modules, "rasterio", None)
    assert (
        ".[geo]" in uw_d2("predict", "suim", path, "--format", "geojson", "-o", tmp_path / "a")[0]
    )
    assert not uw_d2("predict", "suim", path, "-o", tmp_path / "b")[0]
    assert (tmp_path / "b/masks/a.png").exists()
