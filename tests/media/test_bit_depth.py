import cv2
import numpy as np
import pytest
from PIL import Image

from tests.helpers import build_image
from tests.media.test_image_io import write_geotiff
from uw_d2.errors import UserError
from uw_d2.media.image_io import is_readable_by_detectron2, read_image, read_image_and_valid_mask


def expand_to_bit_depth(image, bit_depth):
    return np.round(image * ((2**bit_depth - 1) / 255)).astype(np.uint16)


def write_with_opencv(path, samples):
    cv2.imwrite(
        str(path), samples[..., [2, 1, 0, 3][: samples.shape[2]]] if samples.ndim == 3 else samples
    )
    return path


@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("is_gray", [False, True])
def test_low_bits_of_16_bit_file_are_read_at_full_range(tmp_path, bit_depth, suffix, is_gray):
    image = build_image()[..., 0] if is_gray else build_image()
    path = write_with_opencv(tmp_path / f"a.{suffix}", expand_to_bit_depth(image, bit_depth))
    assert np.array_equal(read_image(path), np.dstack([image] * 3) if is_gray else image)
    assert not is_readable_by_detectron2(path)


@pytest.mark.parametrize("bit_depth", [12, 16])
def test_dark_image_has_bit_depth_of_its_directory(tmp_path, bit_depth):
    images = {"dark": build_image(1) // 20, "bright": build_image(2), "dim": build_image(3) // 5}
    for name, image in images.items():
        write_with_opencv(tmp_path / f"{name}.png", expand_to_bit_depth(image, bit_depth))
    write_with_opencv(tmp_path / "depth.png", np.full((48, 64), 60_000, np.uint16))
    write_with_opencv(tmp_path / "export.tif", expand_to_bit_depth(build_image(), 16))
    (tmp_path / "corrupt.png").write_bytes(b"\x89PNG")
    for name, image in images.items():
        assert np.array_equal(read_image(tmp_path / f"{name}.png"), image)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"photometric": "rgb", "endianness": "big"},
        {"photometric": "rgb", "interleave": "band"},
        {"tiled": True, "compress": "deflate", "predictor": 2, "endianness": "big"},
    ],
)
def test_gdal_layouts_are_read_and_nodata_does_not_raise_bit_depth(tmp_path, options):
    samples = expand_to_bit_depth(build_image(), 12)
    samples[:10] = 65535
    rgb, mask = read_image_and_valid_mask(
        write_geotiff(tmp_path / "a.tif", samples, nodata=65535, **options)
    )
    assert np.array_equal(mask, samples[..., 0] != 65535)
    assert np.array_equal(rgb, build_image() * mask[..., None])


def test_compressed_separate_bands_are_refused_with_remedy(tmp_path):
    samples = expand_to_bit_depth(build_image(), 12)
    write_geotiff(tmp_path / "a.tif", samples, photometric="rgb", interleave="band", compress="lzw")
    with pytest.raises(UserError, match="INTERLEAVE=PIXEL"):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("channels", [[0], [0, 1, 2]])
def test_opaque_alpha_does_not_raise_bit_depth(tmp_path, channels):
    is_valid, image = np.tri(48, 64, dtype=bool), build_image()[..., channels]
    samples = np.dstack([expand_to_bit_depth(image, 10), is_valid * np.uint16(65535)])
    rgb, mask = read_image_and_valid_mask(write_geotiff(tmp_path / "a.png", samples, driver="PNG"))
    assert np.array_equal(mask, is_valid)
    assert (rgb == image * is_valid[..., None]).all()


def test_exif_orientation_applies_to_16_bit_file(tmp_path):
    gray, exif = build_image()[..., 0], Image.Exif()
    exif[274] = 6
    Image.fromarray(expand_to_bit_depth(np.rot90(gray), 12)).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(read_image(tmp_path / "a.png")[..., 0], gray)


def test_training_cache_is_updated_when_bit_depth_of_directory_changes(tmp_path):
    pytest.importorskip("detectron2")
    from uw_d2.data.cache import PreprocessedImageCache

    dark_image, cache = build_image() // 5, PreprocessedImageCache(0, 0, "none")
    path = write_with_opencv(tmp_path / "dark.png", expand_to_bit_depth(dark_image, 12))
    bright_path = write_with_opencv(tmp_path / "other.png", expand_to_bit_depth(dark_image, 12))
    assert cache.load(path).max() > 200
    write_with_opencv(bright_path, expand_to_bit_depth(build_image(), 12))
    assert np.array_equal(cache.load(path), dark_image)


@pytest.mark.parametrize("opaque_value", [None, 255, 4095, 65535])
def test_invalid_pixels_do_not_decide_bit_depth(tmp_path, opaque_value):
    image, valid_mask = build_image(), np.tile(np.arange(64) < 40, (48, 1))
    samples = np.where(valid_mask[..., None], image.astype(np.uint16) * 16, np.uint16(65535))
    if opaque_value:
        alpha = valid_mask * np.uint16(opaque_value)
        path = write_with_opencv(tmp_path / "a.png", np.dstack([samples, alpha]))
    else:
        path = write_geotiff(tmp_path / "a.tif", samples, valid_mask)
    rgb, mask = read_image_and_valid_mask(path)
    assert np.array_equal(mask, valid_mask)
    assert np.array_equal(rgb, image * valid_mask[..., None])


def test_8_bit_rgb_stored_as_gray_with_extra_samples_is_read(tmp_path):
    path = write_geotiff(tmp_path / "a.tif", build_image(), photometric="minisblack")
    assert np.array_equal(read_image(path), build_image())
