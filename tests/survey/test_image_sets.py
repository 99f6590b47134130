import json

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.helpers import save_image, write_text
from tests.survey.synthetic_transects import read_table
from uw_d2.errors import UserError
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


def render_quadrat(count):
    """Draw `count` urchins from the left, at x = 50, 150, and so on."""
    image = np.full((360, 640, 3), 100, np.uint8)
    for index in range(count):
        cv2.circle(image, (50 + 100 * index, 180), 16, (255, 0, 0), -1)
    return image


def read_counts(output_directory):
    rows = read_table(output_directory / "images.csv")
    return [(row["image"], int(row["echinus count"])) for row in rows]


def test_each_readable_image_has_a_row_in_natural_order(model_calls, tmp_path, uw_d2):
    for number in (1, 2, 10):
        save_image(tmp_path / f"q/img{number}.png", render_quadrat(number % 7))
    (tmp_path / "q/img3.png").write_bytes((tmp_path / "q/img1.png").read_bytes()[:200])
    (tmp_path / "q/img4.jpg").touch()
    (tmp_path / "q/img1.cr2").touch()
    Image.new("RGBA", (64, 64)).save(tmp_path / "q/img5.png")
    for _ in range(2):
        message, _ = uw_d2("survey", "urpc", tmp_path / "q", "-o", tmp_path / "out")
        assert "img3.png" in message and "img4.jpg" in message and "img5" not in message
    assert read_counts(tmp_path / "out") == [("img1.png", 1), ("img2.png", 2), ("img10.png", 3)]
    row = read_table(tmp_path / "out/summary.csv")[0]
    assert (row["mean_count"], row["read_errors"], row["scale"]) == ("2.0", "2", "0.0")
    assert row["scale_reason"] and row["threshold"]
    report = (tmp_path / "out/report.html").read_text()
    assert "1 .cr2" in report and "without a valid pixel" in report and str(tmp_path) not in report


def test_transparent_pixels_are_in_no_count_or_denominator(tmp_path):
    rgb = np.random.default_rng(0).integers(0, 255, (12, 32, 3), np.uint8)
    rgb = cv2.resize(rgb, (640, 240), interpolation=cv2.INTER_CUBIC)
    save_image(tmp_path / "in/half/a.png", rgb[:, :320])
    alpha = np.broadcast_to(255 * (np.arange(640) < 320), (240, 640)).astype(np.uint8)
    (tmp_path / "in/transparent").mkdir()
    Image.fromarray(np.dstack([rgb, alpha])).save(tmp_path / "in/transparent/a.png")
    rows = survey("suim", [tmp_path / "in"], tmp_path / "out").rows
    half, transparent = np.reshape([row["cover_percent"] for row in rows], (2, -1))
    assert transparent == pytest.approx(half, abs=0.5)


def test_set_with_unknown_scale_fails_alone(model_calls, tmp_path):
    save_image(tmp_path / "in/mosaic/a.png", np.zeros((1000, 7000, 3), np.uint8))
    save_image(tmp_path / "in/photos/a.png", render_quadrat(1))
    summary = survey("urpc", [tmp_path / "in"], tmp_path / "out")
    assert {row["video"] for row in summary.rows} == {"photos"}
    assert "--scale" in summary.failures[0]


@pytest.mark.parametrize(
    ("boundary", "count"), [("0.2,0,0.6,1", 3), ("100,10,500,10,100,350", 2), ("0,0,100,360", 1)]
)
def test_nothing_counts_outside_boundary(model_calls, tmp_path, uw_d2, boundary, count):
    save_image(tmp_path / "q/a.png", render_quadrat(6))
    arguments = "survey", "urpc", tmp_path / "q", "-o", tmp_path / "out"
    assert not uw_d2(*arguments, "--boundary", boundary)[0]
    assert read_counts(tmp_path / "out") == [("a.png", count)]


def test_cover_is_relative_to_area_inside_boundary(tmp_path):
    save_image(tmp_path / "q/a.png", render_quadrat(6))
    rows = survey(
        "suim", [tmp_path / "q"], tmp_path / "out", Settings(boundary=(0, 0, 1, 0, 0, 1))
    ).rows
    with open_survey(tmp_path / "out").deployments[0].open_store() as store:
        class_map = cv2.imdecode(np.frombuffer(store.get_class_png(0), np.uint8), -1)
    assert (class_map == 255).mean() == pytest.approx(0.5, abs=0.01) and class_map[-1, -1] == 255
    expected = (
        np.bincount(class_map[class_map != 255], minlength=len(rows)) / (class_map != 255).sum()
    )
    assert [row["cover_percent"] for row in rows] == pytest.approx(100 * expected, abs=0.001)


def test_each_image_takes_boundary_from_labelme_or_cpce(model_calls, tmp_path):
    for name in "ab":
        save_image(tmp_path / f"q/{name}.png", render_quadrat(6))
    shape = {"label": "Quadrat", "shape_type": "rectangle", "points": [[200, 300], [0, 0]]}
    document = {"shapes": [shape], "imageWidth": 640, "imageHeight": 360}
    write_text(tmp_path / "q/a.json", json.dumps(document))
    arguments = "urpc", [tmp_path / "q"], tmp_path / "out"
    with pytest.raises(UserError, match=r"b\.png: expected one boundary file, found 0"):
        survey(*arguments, boundaries=tmp_path / "q")
    lines = '"c.txt","b.png",9600,5400,1,1', "1500,5000", "7500,5000", "7500,100", "1500,100", "0"
    write_text(tmp_path / "q/b.cpc", "\r\n".join(lines))
    survey(*arguments, boundaries=tmp_path / "q")
    assert read_counts(tmp_path / "out") == [("a.png", 2), ("b.png", 4)]


def test_exif_time_and_position_reach_tables_and_map(model_calls, tmp_path):
    exif, gps = Image.Exif(), ExifTags.GPS
    exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: "2027:01:09 10:00:05"}
    exif[ExifTags.IFD.GPSInfo] = {
        gps.GPSLatitudeRef: "S",
        gps.GPSLatitude: (16.0, 30.0, 0.0),
        gps.GPSLongitudeRef: "E",
        gps.GPSLongitude: (145.0, 15.0, 0.0),
    }
    save_image(tmp_path / "q/b.png", render_quadrat(2))
    Image.fromarray(render_quadrat(1)).save(tmp_path / "q/a.jpg", exif=exif)
    survey("urpc", [tmp_path / "q"], tmp_path / "out")
    assert [
        (row["recording_time"], row["latitude"]) for row in read_table(tmp_path / "out/images.csv")
    ] == [("2027-01-09T10:00:05.000", "-16.5"), ("", "")]
    (feature,) = json.loads((tmp_path / "out/individuals.geojson").read_bytes())["features"]
    assert feature["geometry"]["coordinates"] == [145.25, -16.5]


def test_same_named_images_do_not_share_boundary_file(model_calls, tmp_path):
    def write_boundary(day, right):
        shape = {"label": "quadrat", "shape_type": "rectangle", "points": [[right, 300], [0, 0]]}
        document = {"shapes": [shape], "imageWidth": 640, "imageHeight": 360}
        write_text(tmp_path / f"boundaries/{day}/bay/a.json", json.dumps(document))

    for day in ("day1", "day2"):
        save_image(tmp_path / f"q/{day}/bay/a.png", render_quadrat(6))
    arguments = "urpc", [tmp_path / "q"], tmp_path / "out"
    write_boundary("day1", 200)
    with pytest.raises(UserError, match=r"day2/bay/a\.png: expected one boundary file, found 0"):
        survey(*arguments, boundaries=tmp_path / "boundaries")
    write_boundary("day2", 640)
    survey(*arguments, boundaries=tmp_path / "boundaries")
    assert [count for _, count in read_counts(tmp_path / "out")] == [2, 6]
