import csv

import numpy as np
import pytest

from tests.media.synthetic_clips import decode_all_frames, overwrite_packet, remux_clip, write_clip
from tests.survey.synthetic_transects import (
    CLASSES,
    detect_by_color,
    read_table,
    write_transect_video,
)


def test_predict_on_video_writes_counts_viame_and_overlay(network_calls, tmp_path, uw_d2):
    video, output_directory = tmp_path / "dive.mp4", tmp_path / "out"
    write_transect_video(video, frame_count=6, frame_rate=10)
    assert not uw_d2(
        "predict", "urpc", video, "-o", output_directory, "--format", "viame", "--rate", 5
    )[0]
    outputs = [detect_by_color(rgb) for rgb in decode_all_frames(video)[::2]]
    counts = [
        [int(row[f"{name} count"]) for name in CLASSES]
        for row in read_table(output_directory / "counts.csv")
    ]
    assert counts == [np.bincount(output[2], minlength=3).tolist() for output in outputs]
    rows = list(csv.reader((output_directory / "viame/dive.mp4.csv").read_text().splitlines()))[2:]
    expected = [[index, *box] for index, output in enumerate(outputs) for box in output[0].tolist()]
    assert sorted([*map(int, row[2:7])] for row in rows) == sorted(expected)
    assert len(decode_all_frames(output_directory / "overlays/dive.mp4")) == 3


def test_every_frame_is_taken_when_timestamps_jitter(network_calls, tmp_path, uw_d2):
    times_ms = 40 * np.arange(25) + np.random.default_rng(0).integers(-15, 16, 25)
    times_ms[0] = 0
    video = write_clip(tmp_path / "a.mp4", indices=range(25), times_ms=times_ms.tolist())
    assert not uw_d2("predict", "urpc", video, "--scale", 1, "-o", tmp_path / "out")[0]
    rows = read_table(tmp_path / "out/counts.csv")
    assert [float(row["time_s"]) for row in rows] == pytest.approx(times_ms / 1000)
    assert len({row["frame"] for row in rows}) == 25


@pytest.mark.parametrize("cause", ["is damaged", "has no frames"])
def test_missing_time_is_reported_and_other_frames_are_kept(network_calls, tmp_path, uw_d2, cause):
    video = write_clip(tmp_path / "a.mkv")
    if cause == "is damaged":
        overwrite_packet(video, 40)
    else:
        video = remux_clip(video, tmp_path / "b.mkv", lambda index, _: not 40 <= index < 80)
    arguments = "predict", "urpc", video, "--rate", 5, "--scale", 1, "-o", tmp_path / "out"
    message, stdout = uw_d2(*arguments)
    assert f"{video}: {cause} from 1.60 s" in message
    missing_seconds = 0.4 if cause == "is damaged" else 1.6
    (row,) = read_table(tmp_path / "out/videos.csv")
    assert [float(row[key]) for key in ("end_s", "covered_s")] == [4, 4 - missing_seconds]
    assert f"{4 - missing_seconds:.2f} s, from 0.00 s to 4.00 s" in stdout
    expected_numbers = [n for n in range(20) if not 8 <= n < 8 + 5 * missing_seconds]
    assert [int(x["frame"]) for x in read_table(tmp_path / "out/counts.csv")] == expected_numbers
    assert len(decode_all_frames(tmp_path / f"out/overlays/{video.stem}.mp4")) == len(
        expected_numbers
    )
    assert uw_d2(*arguments) == (message, stdout)
