import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

from tests.helpers import (
    build_image,
    build_square_shape,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2.annotations.formats.viame import build_viame_row, open_viame
from uw_d2.annotations.formats.viame_media import write_media_reference
from uw_d2.annotations.reader import inspect_dataset, read_dataset
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image
from uw_d2.structures.masks import rasterize_segmentation

HEADER = "# 1: Detection or Track-id,2: Video or Image Identifier,3: Unique Frame Identifier\n"
BOX = "10,20,30,40,1,-1"
IMAGE_NAMES = ["img1.jpg", "img2.jpg", "img10.jpg", "img11.jpg"]


def write_images(directory):
    return [save_image(directory / x, build_image(seed)) for seed, x in enumerate(IMAGE_NAMES)]


def write_ramp_video(path, rate=10, first_index=0, frame_count=30):
    """The gray level of frame ``index`` is ``4 * index``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate, {"qp": "0"}, width=64, height=48)
        for index in range(first_index, first_index + frame_count):
            image = np.full((48, 64, 3), 4 * index, np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
        container.mux(stream.encode())
    return path


def write_video_table(path, frame_rate, frame_indices):
    metadata = f'# metadata,fps: {frame_rate},"exported_by: ""dive:python"""\n'
    rows = (f"7,00:00:00.000000,{index},{BOX},fish,1\n" for index in frame_indices)
    return write_text(path, HEADER + metadata + "".join(rows))


def read_ramp_indices(path):
    samples = read_dataset(path, derive_validation=False).samples
    return [round(read_image(sample.image).mean() / 4) for sample in samples]


def read_labels(path):
    samples = read_dataset(path, derive_validation=False).samples
    return {sample.image.name: [x.label for x in sample.instances] for sample in samples}


def test_dive_export_gives_masks_boxes_and_negatives(tmp_path):
    write_images(tmp_path)
    rows = [
        f"1,img10.jpg,2,{BOX},crab,0.2,Fish,0.9,(atr) sex male,(poly) 0 0 20 0 20 20 0 20,"
        "(hole) 5 5 10 5 10 10 5 10,(poly) 30 30 40 30 40 40 30 40,(kp) head 3 4",
        f"2,img10.jpg,2,{BOX},crab,1.0,(+poly) 0 0 9 0 9 9",
        "3,img2.jpg,1,-5,20,30,90,0.5,-1",
    ]
    write_text(tmp_path / "reef.csv", HEADER + "\n".join(rows))
    dataset, diagnostics = inspect_dataset(tmp_path)
    instances = {sample.image.name: sample.instances for sample in dataset.samples}
    fish, crab = instances["img10.jpg"]
    expected = np.zeros((48, 64), bool)
    expected[:20, :20], expected[5:10, 5:10], expected[30:40, 30:40] = True, False, True
    assert np.array_equal(rasterize_segmentation(fish.segmentation, (48, 64)), expected)
    assert (fish.label, fish.description) == ("fish", "model-labelled, score 0.90")
    assert (crab.box, crab.segmentation, crab.description) == ((10, 20, 30, 40), None, "")
    assert [(x.label, x.box) for x in instances["img2.jpg"]] == [("unknown", (0, 20, 30, 48))]
    assert instances["img1.jpg"] == instances["img11.jpg"] == ()
    assert "(+poly), (atr), (kp) are not used" in diagnostics.warnings[0]
    assert "no row for 2 images" in diagnostics.warnings[1]


@pytest.mark.parametrize(
    "text",
    [
        f"{HEADER}1,,2,{BOX},fish,1",
        f"1,img10.jpg,2,{BOX},fish,1",
        f"{HEADER}1,C:\\dives\\img10.png,2,{BOX},fish,1",
        f"{HEADER}# metadata,fps: 1\n1, img10.jpg, 2, {BOX}, fish, 1",
        f"\ufeff{HEADER}1,img10.jpg,2,{BOX},fish,1|0,,\r\n,,,".replace(",", ";").replace("|", ","),
    ],
)
def test_row_belongs_to_named_image_or_else_to_natural_index(tmp_path, text):
    write_images(tmp_path)
    table = write_text(tmp_path / "reef.csv", text)
    for path in (tmp_path, table):
        assert read_labels(path) == {x: ["fish"] * (x == "img10.jpg") for x in IMAGE_NAMES}


def test_index_that_contradicts_name_is_reported(tmp_path):
    write_images(tmp_path)
    write_text(tmp_path / "reef.csv", f"{HEADER}1,img10.jpg,1,{BOX},fish,1")
    assert read_labels(tmp_path)["img10.jpg"] == ["fish"]
    assert "DIVE would show" in inspect_dataset(tmp_path)[1].warnings[0]


@pytest.mark.parametrize(
    ("video_rate", "annotation_rate", "indices", "expected"),
    [
        (10, 10, [0, 7, 29], [0, 7, 29]),
        (10, 5, [14, 0, 3], [0, 6, 28]),
        (10, 20, [8], [4]),
        (Fraction(30000, 1001), 29.97, [1, 29], [1, 29]),
        (1, 1, [1, 28], [1, 28]),
    ],
)
def test_column_3_counts_at_annotation_rate(
    tmp_path, video_rate, annotation_rate, indices, expected
):
    write_ramp_video(tmp_path / "dive.mp4", video_rate)
    write_video_table(tmp_path / "dive.csv", annotation_rate, indices)
    assert read_ramp_indices(tmp_path) == expected


def test_each_table_finds_its_video_and_split(tmp_path):
    write_ramp_video(tmp_path / "train/dive.mp4")
    write_ramp_video(tmp_path / "train/tank test.mov", first_index=10)
    write_ramp_video(tmp_path / "val/other.mp4", first_index=20)
    for name in ("train/dive_tracks", "train/tank test", "val/annotations"):
        write_video_table(tmp_path / f"{name}.csv", 10, [1])
    assert read_ramp_indices(tmp_path) == [1, 11, 21]
    assert list(map(len, read_dataset(tmp_path).splits.values())) == [2, 1]


def test_frames_continue_over_chapters(tmp_path):
    write_ramp_video(tmp_path / "GX010007.MP4")
    write_ramp_video(tmp_path / "GX020007.MP4", first_index=30)
    write_video_table(tmp_path / "GX010007.csv", 5, [2, 20])
    assert read_ramp_indices(tmp_path) == [4, 40]


def test_cache_follows_video_content(tmp_path):
    write_video_table(tmp_path / "dive.csv", 10, [1])
    for first_index in (0, 20):
        write_ramp_video(tmp_path / "dive.mp4", first_index=first_index)
        assert read_ramp_indices(tmp_path) == [first_index + 1]


def test_reference_finds_inputs_after_a_move_and_overlays_are_never_used(tmp_path):
    images = write_images(tmp_path / "drive/photos")
    write_images(tmp_path / "drive/out/overlays")
    table = tmp_path / "drive/out/viame/photos.csv"
    with open_viame(table, None) as write_rows:
        write_rows([build_viame_row(1, "img2.jpg", 1, "=fish", 0.5, (1, 2, 9, 9), [])])
    with pytest.raises(UserError, match="are missing"):
        read_dataset(tmp_path / "drive/out")
    write_media_reference(table, images[:3])
    shutil.move(tmp_path / "drive", tmp_path / "moved")
    samples = read_dataset(tmp_path / "moved/out", derive_validation=False).samples
    assert {sample.image.parent for sample in samples} == {tmp_path / "moved/photos"}
    assert not any("overlays/" in x for x in inspect_dataset(tmp_path / "moved/out")[1].warnings)
    assert read_labels(tmp_path / "moved/out") == {
        "img1.jpg": [],
        "img2.jpg": ["=fish"],
        "img10.jpg": [],
    }


def test_uncorrected_predictions_do_not_join_other_labels(tmp_path):
    write_labelme_sample(tmp_path / "out/review/a", [build_square_shape()])
    table = tmp_path / "out/videos/dive/viame.csv"
    write_text(table, f"{HEADER}# metadata,fps: 10\n1,00:00:00.1,1,{BOX},fish,0.5")
    write_media_reference(table, [write_ramp_video(tmp_path / "dive.mp4")])
    assert read_dataset(tmp_path / "out").formats == ("LabelMe",)
    write_video_table(table, 10, [1])
    assert read_dataset(tmp_path / "out").formats == ("LabelMe", "VIAME")


def test_only_latest_version_of_a_table_is_read(tmp_path):
    write_media_reference(tmp_path / "out/viame.csv", [write_ramp_video(tmp_path / "dive.mp4")])
    for index, suffix in enumerate(["", "-verified", "-corrected"]):
        write_video_table(tmp_path / f"out/viame{suffix}.csv", 10, [index])
        assert read_ramp_indices(tmp_path / "out") == [index]


@pytest.mark.parametrize("command", ["predict", "survey"])
def test_command_output_is_read_back(uw_d2, tmp_path, command):
    write_images(tmp_path / "in/photos")
    video = write_ramp_video(tmp_path / "in/dive.mp4")
    options = ["--format", "viame"] * (command == "predict")
    arguments = tmp_path / "in", "-o", tmp_path / "out", "--rate", 2, *options
    assert not uw_d2(command, "urpc", *arguments)[0]
    tables = [x for x in (tmp_path / "out").rglob("*.csv") if "viame" in (*x.parts, x.stem)]
    (video_table,) = (x for x in tables if "fps: 2" in x.read_text())
    (image_table,) = set(tables) - {video_table}
    video_table.write_text(f"{video_table.read_text()}999,,3,{BOX},added,1\n")
    samples = read_dataset(video_table, derive_validation=False).samples
    (sample,) = (x for x in samples if x.instances[-1].label == "added")
    assert sample.source.parent == video.parent
    assert round(read_image(sample.image).mean() / 4) == 15
    assert sorted(read_labels(image_table)) == sorted(IMAGE_NAMES)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("dive.csv", f"1,00:00:01.0,5,{BOX},fish,1", "does not state the frame rate"),
        ("dive.csv", f"# metadata,fps: 5\n1,,15,{BOX},fish,1", "line 3: .* no frame 15 at 5 fps"),
        ("photos/a.csv", f"# metadata,fps: 5\n1,00:00:00.0,0,{BOX},fish,1", "video is missing"),
        ("photos/a.csv", f"1,,4,{BOX},fish,1", "column 3 is 4, but .* has 4 images"),
        ("photos/a.csv", f"1,img3.jpg,0,{BOX},fish,1", "no such image"),
        ("photos/a.csv", f"1,,-1,{BOX},fish,1", "line 2: expected a frame index"),
        ("photos/a.csv", "1,,0,1,2,nan,4,1,-1,fish,1", "number in column 6"),
        ("photos/a.csv", "1,,0,1,2", "at least 9 columns"),
        ("photos/a.csv", f"1,,0,{BOX},fish", "a confidence after each class"),
        ("photos/a.csv", f"1,,0,{BOX},fish,1,(poly) 1 2 3", "pairs of x and y"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, name, text, message):
    write_images(tmp_path / "photos")
    write_ramp_video(tmp_path / "dive.mp4")
    write_text(tmp_path / name, HEADER + text)
    with pytest.raises(UserError, match=message):
        read_dataset(tmp_path)
