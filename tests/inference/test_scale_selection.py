import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.inference.fake_networks import CONFIG, FakeNetwork
from uw_d2.checkpoint.metadata import ModelMetadata, Thresholds
from uw_d2.errors import UserError
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.scale_selection import ScaleChoice, choose_scale, choose_video_scale

CAMERA = {ExifTags.Base.Make: "OLYMPUS", ExifTags.Base.Model: "TG-6"}


def build_metadata(training_scale=0.5):
    """Return the metadata of a model trained on images of ``640 / training_scale`` pixels."""
    inputs = {"MIN_SIZE_TEST": 360, "MAX_SIZE_TEST": 640, "PHOTO_SCALE": training_scale}
    config = CONFIG | {"INPUT": CONFIG["INPUT"] | inputs}
    return ModelMetadata(config, frozenset(), Thresholds.from_value(["patch"]))


def write_jpeg_header(path, width, height, tags=None):
    """Write a JPEG that declares a size but has few pixels, since only its header may be read."""
    exif = Image.Exif()
    exif.update(tags or {})
    Image.new("L", (8, 8)).save(path, exif=exif)
    content = path.read_bytes()
    start = content.index(b"\xff\xc0") + 5
    path.write_bytes(
        content[:start] + height.to_bytes(2) + width.to_bytes(2) + content[start + 4 :]
    )
    return path


def write_geotiff(path, width, height, **options):
    rasterio = pytest.importorskip("rasterio")
    options |= {"crs": "EPSG:32755", "transform": rasterio.Affine(0.001, 0, 5e5, 0, -0.001, 8e6)}
    options |= {"tiled": True, "sparse_ok": True}
    rasterio.open(path, "w", "GTiff", width, height, 3, dtype="uint8", **options).close()
    return path


@pytest.mark.parametrize(
    "size",
    [
        *((4000, 3000), (3024, 4032), (6000, 4000), (5568, 4872), (8256, 5504), (9504, 6336)),
        *((11648, 8736), (3840, 2160), (5312, 2988), (4032, 2268), (7680, 4320)),
        *((3871, 2904), (2704, 1520), (7900, 5300), (3790, 2100), (2560, 1707), (3000, 1688)),
    ],
)
def test_photo_without_exif_is_resized_as_in_training(size, tmp_path):
    path = write_jpeg_header(tmp_path / "a.jpg", *size)
    assert choose_scale(build_metadata(), [path]) == ScaleChoice(0, "camera image size")


@pytest.mark.parametrize(
    ("size", "tags"),
    [
        ((3200, 1800), None),
        ((3000, 3000), None),
        ((3500, 2200), None),
        ((2600, 1700), None),
        ((8320, 6120), None),
        ((15000, 11250), None),
        ((5000, 900), None),
        ((9000, 2000), CAMERA),
        ((14000, 9000), CAMERA),
        ((4000, 3000), CAMERA | {ExifTags.Base.Software: "Hugin 2024.0.1"}),
    ],
)
def test_possible_mosaic_requires_scale(size, tags, tmp_path):
    paths = [write_jpeg_header(tmp_path / "a.jpg", *size, tags)]
    with pytest.raises(UserError, match=rf"(?s)--scale 0\.5 .*a\.jpg.*{size[0]}x{size[1]}"):
        choose_scale(build_metadata(), paths, allow_undecided=True)
    assert choose_scale(build_metadata(), paths, 0.25) == ScaleChoice(0.25, "requested")


def test_camera_exif_and_training_size_decide_an_unusual_size(tmp_path):
    photo = write_jpeg_header(tmp_path / "a.jpg", 3200, 1800, CAMERA)
    assert choose_scale(build_metadata(), [photo]) == ScaleChoice(0, "camera EXIF")
    plain = write_jpeg_header(tmp_path / "b.jpg", 3200, 1800)
    assert choose_scale(build_metadata(0.2), [plain]) == ScaleChoice(0, "training image size")


@pytest.mark.parametrize(
    ("size", "options"),
    [((4000, 3000), {}), ((300, 200), {"endianness": "big"}), ((40000, 30000), {"bigtiff": "yes"})],
)
def test_geotiff_is_tiled_at_training_scale(size, options, tmp_path):
    path = write_geotiff(tmp_path / "a.tif", *size, **options)
    assert choose_scale(build_metadata(), [path]) == ScaleChoice(0.5, "georeferenced")


@pytest.mark.parametrize("name", ["a.jgw", "a.JGW", "a.jpgw", "a.wld", "a.jpg.aux.xml"])
def test_sidecar_georeferences_an_image(name, tmp_path):
    path = write_jpeg_header(tmp_path / "a.jpg", 4000, 3000, CAMERA)
    world_file = "0.001\n0\n0\n-0.001\n500000\n8000000\n"
    auxiliary = "<PAMDataset><GeoTransform>5e5, 1e-3, 0, 8e6, 0, -1e-3</GeoTransform></PAMDataset>"
    (tmp_path / name).write_text(auxiliary if name.endswith("xml") else world_file)
    assert choose_scale(build_metadata(), [path]).reason == "georeferenced"


def test_unreadable_files_and_strips_do_not_affect_a_set(tmp_path):
    write_jpeg_header(tmp_path / "photo.jpg", 4000, 3000, CAMERA)
    Image.new("L", (100_000, 8)).save(tmp_path / "strip.png")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "truncated.tif").write_bytes(b"II*\0\x08")
    paths = [*tmp_path.iterdir(), tmp_path / "missing.jpg"]
    assert choose_scale(build_metadata(), paths) == ScaleChoice(0, "camera EXIF")


def test_minority_that_needs_another_scale_is_reported_not_processed(tmp_path):
    photos = [write_jpeg_header(tmp_path / f"{n}.jpg", 4000, 3000) for n in range(2)]
    mosaics = [write_jpeg_header(tmp_path / "a.jpg", 3200, 1800)]
    mosaics += [write_geotiff(tmp_path / "b.tif", 3200, 1800)]
    choice = choose_scale(build_metadata(), photos + mosaics, allow_undecided=True)
    assert (choice.value, list(choice.undecided)) == (0, mosaics)
    assert all(x.name in choice.undecided[x] and "--scale" in choice.undecided[x] for x in mosaics)
    with pytest.raises(UserError, match="--scale"):
        choose_scale(build_metadata(), photos + mosaics)


def test_video_is_tiled_only_on_request():
    assert choose_video_scale() == ScaleChoice(0, "video frame")
    assert choose_video_scale(1) == ScaleChoice(1, "requested")
    with pytest.raises(UserError, match="scale is nan"):
        choose_video_scale(float("nan"))


def test_array_is_judged_by_its_size_alone():
    network = FakeNetwork()
    predictor = InstancePredictor(network, build_metadata())
    assert predictor(np.zeros((1440, 2560, 3), np.uint8)).scale == 0.25
    assert network.call_count == 1
    with pytest.raises(UserError, match=r"3200x1800.*scale=0\.5"):
        predictor(np.zeros((1800, 3200, 3), np.uint8))
