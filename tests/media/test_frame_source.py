from datetime import datetime

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.helpers import build_image, save_image, write_text
from uw_d2.errors import UserError
from uw_d2.media.capture_metadata import CaptureMetadata
from uw_d2.media.frame_source import ImageSource
from uw_d2.media.inputs import find_media


def test_images_are_numbered_in_natural_order_and_failures_keep_their_number(tmp_path):
    names = ["7.png", "IMG3.png", "img1.png", "img2.jpg", "img10.png", "img10b.png", "img11.png"]
    paths = [save_image(tmp_path / name, build_image(seed)) for seed, name in enumerate(names)]
    paths[3].write_bytes(paths[3].read_bytes()[:-200])
    paths[5].write_bytes(b"")
    source = ImageSource(sorted(paths, reverse=True))
    frames = list(source.iterate_frames(1))
    assert [(frame.number, frame.image_path) for frame in frames] == [
        (n, paths[n]) for n in (1, 2, 4, 6)
    ]
    assert np.array_equal(frames[2].load_image(), build_image(4))
    assert [names[number] in message for number, message in source.failures.items()] == [True] * 2


def test_valid_mask_is_resized_with_image(tmp_path):
    alpha = np.tile(np.repeat(np.uint8([255, 0]), 32), (48, 1))
    frame = ImageSource(
        [save_image(tmp_path / "a.png", np.dstack([build_image(), alpha]))]
    ).read_frame(0)
    assert frame.load_valid_mask((1, 4)).tolist() == [[True, True, False, False]]
    assert frame.load_image((1, 4)).shape == (1, 4, 3)


@pytest.mark.parametrize("suffix", ["jpg", "tif", "png"])
def test_exif_time_and_position_are_read(tmp_path, suffix):
    base, gps, exif = ExifTags.Base, ExifTags.GPS, Image.Exif()
    exif[ExifTags.IFD.Exif] = {
        base.DateTimeOriginal: "2026:05:04 10:00:01",
        base.SubsecTimeOriginal: "25",
        base.OffsetTimeOriginal: "+10:00",
    }
    exif[ExifTags.IFD.GPSInfo] = {
        gps.GPSLatitudeRef: "S",
        gps.GPSLatitude: (16.0, 30.0, 36.0),
        gps.GPSLongitudeRef: "E",
        gps.GPSLongitude: (145.0, 45.0, 0.0),
    }
    source = ImageSource(
        [
            save_image(tmp_path / f"a.{suffix}", build_image(), exif=exif.tobytes()),
            save_image(tmp_path / f"b.{suffix}", build_image()),
        ]
    )
    metadata = source.read_metadata(0)
    assert metadata.recording_time == datetime.fromisoformat("2026-05-04T00:00:01.25Z")
    assert metadata.position == pytest.approx((-16.51, 145.75))
    assert source.read_metadata(1) == CaptureMetadata(None, None)


def test_skipped_files_are_counted_once_by_suffix(tmp_path):
    for name in ("a.jpg", "raw/a.CR2", "raw/b.cr2", "raw/notes", "log.txt", ".DS_Store"):
        write_text(tmp_path / name, "")
    media = find_media([tmp_path, tmp_path])
    assert list(media.files.values()) == [tmp_path / "a.jpg"]
    assert media.format_skipped() == (
        "Skipped 4 files with an unsupported suffix: 2 .cr2, 1 without a suffix, 1 .txt."
    )
    with pytest.raises(UserError, match=r"It contains 2 \.cr2"):
        find_media([tmp_path / "raw"])
