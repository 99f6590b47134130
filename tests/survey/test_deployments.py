import cv2
import numpy as np
import pytest

from reference.synthetic_video import write_video
from tests.helpers import write_text
from tests.survey.synthetic_transects import decode_video, read_table, write_transect_video
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


def render_seabed(width, seed=0):
    noise = np.random.default_rng(seed).integers(70, 150, (20, width // 9), dtype=np.uint8)
    return np.dstack([cv2.resize(noise, (width, 180), interpolation=cv2.INTER_CUBIC)] * 3)


def write_pan_video(path, offsets, text=""):
    seabed = render_seabed(max(offsets) + 320)
    frames = [seabed[:, offset : offset + 320].copy() for offset in offsets]
    for frame in frames:
        cv2.putText(frame, text, (4, 16), 0, 0.5, (255, 255, 255), 2)
    write_video(path, frames, 10)


def test_chapters_are_one_deployment_with_tracks_across_the_cut(model_calls, tmp_path):
    expected_counts = write_transect_video(tmp_path / "a.mp4", frame_count=12, jitter=5)
    frames = decode_video(tmp_path / "a.mp4")
    write_video(tmp_path / "in/GX010001.MP4", frames[:7], 5)
    write_video(tmp_path / "in/GX020001.MP4", frames[7:], 5)
    summary = survey("urpc", [tmp_path / "in"], tmp_path / "out", Settings(overlay=True))
    assert not summary.failures
    assert {row["class"]: row["individuals"] for row in summary.rows} == expected_counts
    assert {(row["video"], row["covered_s"]) for row in summary.rows} == {("GX010001.MP4", 2.4)}
    assert len(decode_video(tmp_path / "out/videos/GX010001/overlay.mp4")) == 12


def test_arrival_and_max_n_over_time_count_from_own_start(model_calls, tmp_path):
    counts = [5, 0, 0, 1, 0, 3, 1, 2, 4, 6]
    frames = [render_seabed(320) for _ in counts]
    for frame, count in zip(frames, counts, strict=True):
        for index in range(count):
            cv2.circle(frame, (30 + 50 * index, 90), 12, (255, 0, 0), -1)
    write_video(tmp_path / "bruv/a.mp4", [frame for frame in frames for _ in range(20)], 1)
    sites = write_text(tmp_path / "sites.csv", "video,site,start,end\nbruv,Bay,0:20,2:40")
    arguments = "urpc", [tmp_path / "bruv"], tmp_path / "out", Settings(rate=0.05)
    urchins, others, _ = survey(*arguments, sites=sites).rows
    keys = "first_arrival_time_s", "time_to_first_arrival_s", "max_n", "covered_s", "camera"
    assert [urchins[key] for key in keys] == [60, 40, 3, 140, "fixed"]
    assert others["time_to_first_arrival_s"] is None
    assert [
        [float(row[key]) for key in ("start_s", "end_s", "max_n", "cumulative_max_n")]
        for row in read_table(tmp_path / "out/max_n_over_time.csv")[::3]
    ] == [[20, 80, 1, 1], [80, 140, 3, 3], [140, 160, 2, 3]]


@pytest.mark.parametrize("rate", [0.5, 2, 10])
def test_camera_type_is_independent_of_rate(model_calls, tmp_path, rate):
    write_pan_video(tmp_path / "in/settles.mp4", [*range(0, 80, 10), *[80] * 42])
    write_pan_video(tmp_path / "in/transect.mp4", range(0, 200, 4), "2027-01-09 DEPTH 123.4 m")
    rows = survey("urpc", [tmp_path / "in"], tmp_path / "out", Settings(rate, review=0)).rows
    cameras = {row["video"]: row["camera"] for row in rows}
    assert cameras == {"settles.mp4": "fixed", "transect.mp4": "moving"}


def test_stated_camera_overrides_judgement_without_inference(model_calls, tmp_path, uw_d2):
    expected_counts = write_transect_video(tmp_path / "a.mp4", 0, 4, background_width=640, jitter=1)
    arguments = "survey", "urpc", tmp_path / "a.mp4", "-o", tmp_path / "out"
    assert "is fixed" in uw_d2(*arguments)[1]
    model_calls.clear()
    assert not uw_d2(*arguments, "--camera", "moving")[0] and not model_calls
    rows = read_table(tmp_path / "out/summary.csv")
    assert {(row["camera"], row["camera_reason"]) for row in rows} == {("moving", "requested")}
    assert {row["class"]: int(row["individuals"]) for row in rows} == expected_counts
    assert "fixed or moving" in uw_d2(*arguments, "--camera", "towed")[0]
