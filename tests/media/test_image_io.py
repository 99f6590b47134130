import errno

import numpy as np
import pytest
from PIL import Image

from tests.helpers import build_image
from tests.media.heic import write_heic
from uw_d2.errors import UserError
from uw_d2.media.image_io import (
    is_readable_by_detectron2,
    read_image,
    read_image_and_valid_mask,
    read_image_size,
    write_image,
    write_image_with_metadata,
)

# The transform from the displayed image to the stored one, by EXIF orientation.
STORAGE_TRANSFORMS = {
    1: lambda image: image,
    2: np.fliplr,
    3: lambda image: np.rot90(image, 2),
    4: np.flipud,
    5: lambda image: image.transpose(1, 0, 2),
    6: np.rot90,
    7: lambda image: np.rot90(image, 2).transpose(1, 0, 2),
    8: lambda image: np.rot90(image, -1),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", STORAGE_TRANSFORMS)
def test_exif_orientation_is_applied(tmp_path, orientation, suffix):
    expected, path, exif = build_image(), tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    Image.fromarray(STORAGE_TRANSFORMS[orientation](expected)).save(
        path, exif=exif, **options.get(suffix, {})
    )
    assert read_image_size(path) == (48, 64)
    assert np.abs(read_image(path).astype(int) - expected).mean() < 1


def write_geotiff(path, samples, valid_mask=None, driver="GTiff", **options):
    """Write ``(H, W, C)`` ``samples`` with GDAL."""
    rasterio = pytest.importorskip("rasterio")
    height, width, band_count = samples.shape
    options |= {"crs": "EPSG:32633", "transform": rasterio.Affine(0.01, 0, 5, 0, -0.01, 9)}
    with rasterio.open(
        path, "w", driver, width, height, band_count, dtype=samples.dtype, **options
    ) as dataset:
        dataset.write(samples.transpose(2, 0, 1))
        if valid_mask is not None:
            dataset.write_mask(valid_mask)
            dataset.build_overviews([2])
    return path


@pytest.mark.parametrize("suffix", ["png", "tif", "webp"])
def test_transparent_pixels_are_black_and_invalid(tmp_path, suffix):
    rgba = np.dstack([build_image(), np.full((48, 64), 255, np.uint8)])
    Image.fromarray(rgba).save(tmp_path / f"opaque.{suffix}")
    rgba[:10, :, 3] = 0
    Image.fromarray(rgba).save(tmp_path / f"a.{suffix}", lossless=True)
    rgb, mask = read_image_and_valid_mask(tmp_path / f"a.{suffix}")
    assert np.array_equal(mask, rgba[..., 3] > 0)
    assert np.array_equal(rgb, build_image() * mask[..., None])
    assert read_image_and_valid_mask(tmp_path / f"opaque.{suffix}")[1] is None


@pytest.mark.parametrize("marker", [0, 255, "internal mask", "external mask"])
def test_valid_mask_of_geotiff_equals_that_of_gdal(tmp_path, marker):
    rasterio = pytest.importorskip("rasterio")
    samples, is_valid = build_image(), np.tri(48, 64, dtype=bool)
    samples[-1, 0] = 0, 255, 7  # A pixel has data if any band has.
    if isinstance(marker, int):
        samples[~is_valid] = marker
        path = write_geotiff(tmp_path / "a.tif", samples, nodata=marker, compress="lzw")
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=marker == "internal mask"):
            path = write_geotiff(tmp_path / "a.tif", samples, is_valid, tiled=True)
    rgb, mask = read_image_and_valid_mask(path)
    with rasterio.open(path) as dataset:
        assert np.array_equal(mask, dataset.dataset_mask() > 0)
    assert np.array_equal(rgb, samples * is_valid[..., None])
    assert not is_readable_by_detectron2(path)

    write_image_with_metadata(tmp_path / "copy.tif", rgb, path, mask)
    with rasterio.open(tmp_path / "copy.tif") as copy:
        assert np.array_equal(copy.dataset_mask() > 0, is_valid)
        assert copy.crs.to_epsg() == 32633


@pytest.mark.parametrize("name", ["a.HEIC", "misnamed.jpg"])
def test_heic_is_read_and_rotated(tmp_path, name):
    image = build_image(size=(192, 256)) // 2 + 60
    path = write_heic(tmp_path / name, image, quarter_rotations=1)
    assert read_image_size(path) == (256, 192)
    assert np.abs(read_image(path).astype(int) - np.rot90(image)).mean() < 3
    path.write_bytes(path.read_bytes()[:40] + bytes(2000) + path.read_bytes()[2040:])
    with pytest.raises(UserError, match=name):
        read_image(path)


def test_image_of_several_strips_is_read_exactly(tmp_path):
    image = np.tile(build_image(), (1, 1600, 1))
    write_image(tmp_path / "wide.bmp", image)
    assert np.array_equal(read_image(tmp_path / "wide.bmp"), image)
    with pytest.raises(UserError, match="102400x48 pixels cannot be written as JPEG"):
        write_image(tmp_path / "wide.jpg", image)


@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.8])
def test_truncated_file_error_names_path(tmp_path, kept_fraction):
    path = tmp_path / "truncated.jpg"
    Image.fromarray(build_image()).save(path, quality=95)
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(UserError, match=r"truncated\.jpg"):
        read_image(path)


def test_gigapixel_header_is_rejected(tmp_path):
    path = tmp_path / "huge.bmp"
    Image.fromarray(build_image()).save(path)
    content = bytearray(path.read_bytes())
    content[18:26] = (40_000).to_bytes(4, "little") * 2
    path.write_bytes(content)
    with pytest.raises(UserError, match="250 megapixels"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_write_error_is_not_reported_as_unreadable_source(tmp_path, limit_file_size, suffix):
    source_path, rgb = tmp_path / f"source.{suffix}", build_image()
    Image.fromarray(rgb).save(source_path)
    with pytest.raises(OSError) as raised, limit_file_size(100):
        write_image_with_metadata(tmp_path / f"output.{suffix}", rgb, source_path)
    assert raised.value.errno == errno.EFBIG
    assert list(tmp_path.iterdir()) == [source_path]
