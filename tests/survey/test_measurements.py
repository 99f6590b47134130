import csv
import math

import numpy as np
import pytest

from reference.synthetic_video import write_video
from tests.helpers import save_image
from tests.survey.synthetic_transects import (
    CLASSES,
    RADIUS,
    decode_video,
    detect_by_color,
    read_table,
    write_transect_video,
)
from uw_d2.annotations.reader import read_dataset
from uw_d2.media.video_source import VideoSource
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


def count_instances(frames):
    return np.array([np.bincount(detect_by_color(image)[2], minlength=3) for image in frames])


@pytest.mark.parametrize("seed", range(2))
def test_counts_match_ground_truth_with_jitter_and_dropouts(model_calls, tmp_path, seed):
    video = tmp_path / "dive.mp4"
    expected_counts = write_transect_video(
        video, seed, frame_count=80, background_width=4200, jitter=40, dropout_probability=0.06
    )
    rows = survey("urpc", [video], tmp_path / "out").rows
    counts = count_instances(decode_video(video))
    assert [row["max_n"] for row in rows] == counts.max(0).tolist()
    assert [row["max_n_time_s"] for row in rows] == pytest.approx(counts.argmax(0) / 5)
    assert [row["mean_count"] for row in rows] == pytest.approx(counts.mean(0))
    assert {row["class"]: row["individuals"] for row in rows} == pytest.approx(
        expected_counts, rel=0.05
    )


def test_tables_overlay_and_review_frames_match_video(model_calls, tmp_path):
    video, output_directory = tmp_path / "dive.mp4", tmp_path / "out"
    write_transect_video(video, frame_count=60, frame_rate=20, jitter=5)
    survey("urpc", [video], output_directory, Settings(5, 0.4, 2.6, pixel_size=2, overlay=True))
    counts, times = count_instances(decode_video(video)[8:52:4]), np.arange(8, 52, 4) / 20

    frames, detections = (
        read_table(output_directory / "frames.csv"),
        read_table(output_directory / "detections.csv"),
    )
    assert [int(row["count"]) for row in frames] == counts.ravel().tolist()
    assert [float(row["time_s"]) for row in frames[::3]] == pytest.approx(times)
    assert len(detections) == counts.sum()
    measured = [row for row in read_table(output_directory / "individuals.csv") if row["length_mm"]]
    assert np.median([float(row["length_mm"]) for row in measured]) == pytest.approx(
        4 * RADIUS, abs=4
    )
    areas = [float(row["area_mm2"]) for row in measured]
    assert np.median(areas) == pytest.approx(math.pi * (2 * RADIUS) ** 2, rel=0.12)

    (video_directory,) = (output_directory / "videos").iterdir()
    _, metadata, *viame = csv.reader((video_directory / "viame.csv").read_text().splitlines())
    assert metadata == ["# metadata", "fps: 5"]
    assert [(row[2], row[9]) for row in viame] == [
        (row["frame"], row["class"]) for row in detections
    ]
    assert len({(row[0], row[2]) for row in viame}) == len(viame)
    corrected = read_dataset(video_directory / "viame.csv", derive_validation=False).samples
    assert sum(len(sample.instances) for sample in corrected) == len(viame)
    overlay_times = [
        frame.time for frame in VideoSource([video_directory / "overlay.mp4"]).iterate_frames()
    ]
    assert overlay_times == pytest.approx(times - times[0])
    review = read_dataset(output_directory / "review", derive_validation=False).samples
    assert [len(sample.instances) for sample in review] == [counts.sum(1).max()]
    assert "model-labelled" in review[0].instances[0].description


@pytest.mark.parametrize("region", [(0, 0, 0.5, 1), (0, 0, 320, 360)])
def test_detections_in_ignored_region_are_excluded(model_calls, tmp_path, region):
    write_transect_video(tmp_path / "a.mp4", frame_count=4, background_width=800)
    rows = survey("urpc", [tmp_path / "a.mp4"], tmp_path / "out", Settings(ignore=(region,))).rows
    boxes = np.vstack([detect_by_color(image)[0] for image in decode_video(tmp_path / "a.mp4")])
    keep_count = (boxes[:, 0] + boxes[:, 2] >= 640).sum()
    assert 0 < keep_count < len(boxes)
    assert sum(row["mean_count"] for row in rows) == pytest.approx(keep_count / 4)


def test_fixed_camera_reports_no_individuals(model_calls, tmp_path):
    expected_counts = write_transect_video(
        tmp_path / "a.mp4", frame_count=8, background_width=640, jitter=1
    )
    rows = survey("urpc", [tmp_path / "a.mp4"], tmp_path / "out").rows
    assert {(row["camera"], row["individuals"]) for row in rows} == {("fixed", None)}
    assert {row["class"]: row["max_n"] for row in rows} == expected_counts


def test_video_without_detections_has_zero_counts(model_calls, tmp_path):
    write_video(tmp_path / "a.mp4", [np.full((360, 640, 3), 90, np.uint8)] * 3, 5)
    rows = survey("urpc", [tmp_path / "a.mp4"], tmp_path / "out").rows
    assert {(row["max_n"], row["mean_count"], row["individuals"]) for row in rows} == {(0, 0, None)}


def test_individuals_are_summed_over_image_set(model_calls, tmp_path):
    write_transect_video(tmp_path / "a.mp4", frame_count=3)
    for index, image in enumerate(images := decode_video(tmp_path / "a.mp4")):
        save_image(tmp_path / f"quadrats/{index}.png", image)
    rows = survey("urpc", [tmp_path / "quadrats"], tmp_path / "out").rows
    assert [(row["video"], row["class"]) for row in rows] == [
        ("quadrats", name) for name in CLASSES
    ]
    assert [row["individuals"] for row in rows] == count_instances(images).sum(0).tolist()
