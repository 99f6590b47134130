"""The ``enhance``, ``quality`` and ``compare`` commands."""

import csv

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms

from tests.helpers import build_image, run_python, save_image, write_text
from tests.media.heic import write_heic
from tests.media.synthetic_clips import overwrite_packet, write_clip
from tests.media.test_video_io import write_test_video
from uw_d2.enhance import enhance, quality
from uw_d2.media.image_io import read_image
from uw_d2.media.video_source import VideoSource


@pytest.mark.parametrize("suffix", [".JPG", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", [1, 6])
def test_enhance_preserves_relative_path_format_and_exif(uw_d2, tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.Model] = orientation, "HERO"
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSAltitude: 12.5}
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2026:05:04 10:00:00"}
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    name = f"dive é/a{suffix}"
    source = save_image(
        tmp_path / "in" / name, build_image() // 2, exif=exif.tobytes(), icc_profile=profile
    )
    assert not uw_d2("enhance", tmp_path / "in", "-o", tmp_path / "out", "--method", "ucm")[0]

    written = Image.open(tmp_path / "out" / name)
    written_exif = written.getexif()
    assert (written.format, written.info["icc_profile"]) == (Image.open(source).format, profile)
    assert (written_exif[ExifTags.Base.Model], written_exif.get(ExifTags.Base.Orientation, 1)) == (
        "HERO",
        1,
    )
    assert written_exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAltitude] == 12.5
    assert written_exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal].startswith(
        "2026"
    )
    expected = enhance(read_image(source), "ucm").astype(int)
    assert np.abs(np.array(written) - expected).mean() < (
        8 if suffix in (".JPG", ".webp") else 0.01
    )


def test_enhance_preserves_alpha_channel_and_geotiff_tags(uw_d2, tmp_path):
    alpha = np.tri(48, 64, dtype=np.uint8) * 255
    pixel_scale = {33550: (0.01, 0.01, 0.0)}
    save_image(
        tmp_path / "a.tif",
        np.dstack([build_image(), alpha]),
        tiffinfo=pixel_scale,
        compression="tiff_lzw",
    )
    assert not uw_d2("enhance", tmp_path / "a.tif", "-o", tmp_path / "out")[0]
    written = Image.open(tmp_path / "out/a.tif")
    assert np.array_equal(np.array(written)[..., 3], alpha)
    assert written.tag_v2[33550] == pixel_scale[33550]


def test_transparent_pixels_affect_neither_enhancement_nor_quality(uw_d2, tmp_path):
    image = build_image(size=(96, 128)) // 2 + 60
    save_image(tmp_path / "in/valid.png", image)
    rgba = np.pad(np.dstack([image, np.full((96, 128), 255, np.uint8)]), [(0, 0), (0, 99), (0, 0)])
    save_image(tmp_path / "in/padded.png", rgba)
    _, padded_row, valid_row = csv.reader(uw_d2("quality", tmp_path / "in")[1].splitlines())
    assert padded_row[1:] == valid_row[1:]
    assert not uw_d2("enhance", tmp_path / "in", "-o", tmp_path / "out")[0]
    output = read_image(tmp_path / "out/padded.png")[:, :128]
    assert np.abs(output - enhance(image).astype(int)).mean() < 2


def test_enhance_reports_invalid_files_and_processes_valid_ones(uw_d2, tmp_path):
    save_image(tmp_path / "in/deep.png", build_image()[..., 0].astype(np.uint16) * 257)
    for name in ("a.jpg", "b.mp4"):
        write_text(tmp_path / "in" / name, "broken")
    write_test_video(tmp_path / "in/[dive].mov")
    write_test_video(tmp_path / "in/[dive].mp4")
    command = "enhance", tmp_path / "in", "-o", tmp_path / "out"
    message, stdout = uw_d2(*command)
    assert "a.jpg" in message
    assert "b.mp4" in message
    assert "2 videos and 1 image" in stdout
    assert {file.name for file in (tmp_path / "out").glob("[!.]*")} == {
        *("deep.png", "[dive].mp4", "[dive]-2.mp4")
    }
    input_frame, output_frame = (
        VideoSource([tmp_path / directory / "[dive].mp4"]).read_frame(0).load_image()
        for directory in ("in", "out")
    )
    assert (
        np.abs(output_frame - enhance(input_frame).astype(int)).mean()
        < 10
        < np.abs(output_frame - input_frame / 1).mean()
    )
    assert "already in use" in uw_d2(*command)[0]


def test_damaged_video_is_processed_and_reported(uw_d2, tmp_path):
    path = overwrite_packet(write_clip(tmp_path / "a.mp4"), 50)
    message, stdout = uw_d2("quality", path)
    assert "a.mp4: is damaged from 2.00 s to 2.40 s" in message
    assert [row["seconds"] for row in csv.DictReader(stdout.splitlines())] == [
        "0.0",
        "1.0",
        "2.4",
        "3.0",
    ]
    assert uw_d2("enhance", path, "-o", tmp_path / "out")[0] == message
    assert len(list(VideoSource([tmp_path / "out/a.mp4"]).iterate_frames())) == 90


def test_heic_is_enhanced_to_jpeg_with_distinct_name(uw_d2, tmp_path):
    save_image(tmp_path / "in/a.jpg", build_image(1))
    write_heic(tmp_path / "in/a.heic", build_image(size=(96, 128)))
    assert not uw_d2("enhance", tmp_path / "in", "-o", tmp_path / "out")[0]
    sizes = {path.name: Image.open(path).size for path in (tmp_path / "out").glob("a*")}
    assert sizes == {"a.jpg": (64, 48), "a-2.jpg": (128, 96)}


def test_quality_prints_csv_with_references_and_methods(uw_d2, tmp_path):
    for seed, name in enumerate(["=a", "sub/b,c", "unpaired"]):
        save_image(tmp_path / f"raw/{name}.png", build_image(seed) // 2)
        if name != "unpaired":
            save_image(tmp_path / f"clear/{name}.bmp", build_image(seed))
    options = "--reference", tmp_path / "clear", "--method", "none", "--method", "icm"
    message, stdout = uw_d2("quality", tmp_path / "raw", *options)
    assert "unpaired.png" in message
    rows = list(csv.DictReader(stdout.splitlines()))
    assert [row["file"] for row in rows[::2]] == ["'=a.png", "sub/b,c.png"]
    expected = quality(enhance(build_image(1) // 2, "icm"), build_image(1))
    assert {key: float(rows[3][key]) for key in expected} == pytest.approx(expected, abs=1e-4)
    _, stdout = uw_d2("quality", write_test_video(tmp_path / "a.mp4"))
    assert [row["seconds"] for row in csv.DictReader(stdout.splitlines())] == ["0.0", "1.0"]


def test_compare_draws_one_column_per_method(uw_d2, tmp_path):
    image = build_image(size=(200, 300)) // 2
    command = "compare", save_image(tmp_path / "a.png", image), "-o", tmp_path / "figure.png"
    assert not uw_d2(*command, "--method", "ucm", "--method", "wac")[0]
    figure = read_image(tmp_path / "figure.png")
    for column, method in enumerate(["none", "ucm", "wac"]):
        assert np.array_equal(figure[6:206, 6 + 306 * column :][:, :300], enhance(image, method))
    assert "Name a new" in uw_d2(*command)[0]


def test_default_enhancer_imports_no_heavy_dependencies(tmp_path):
    code = "import sys; sys.modules |= dict.fromkeys(['torch', 'detectron2', 'numba', 'av']);"
    code += "from uw_d2.cli.app import main; main()"
    process = run_python(
        "-c", code, "enhance", save_image(tmp_path / "a.jpg", build_image()), "-o", tmp_path / "out"
    )
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize("command", ["enhance", "quality", "compare"])
def test_image_above_limit_of_method_is_refused_from_its_header(uw_d2, tmp_path, command):
    save_image(tmp_path / "in/small.png", build_image())
    path = tmp_path / "in/large.png"
    Image.new("1", (9500, 8000)).save(path)
    path.write_bytes(path.read_bytes()[:200])
    output = {"enhance": ["-o", tmp_path / "out"], "compare": ["-o", tmp_path / "out.png"]}
    message, _ = uw_d2(command, path.parent, "--method", "clahe+msrcr", *output.get(command, []))
    assert "large.png: exceeds 75 megapixels" in message
    assert "small.png" not in message
