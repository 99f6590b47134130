import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import av
import numpy as np
import pytest
from distributed import LocalCluster

from reference.synthetic_video import write_video
from tests.helpers import run_python
from tests.survey.synthetic_transects import read_table, write_transect_video
from uw_d2.errors import UserError
from uw_d2.media.image_io import read_image
from uw_d2.survey import frame_store
from uw_d2.survey.settings import Settings
from uw_d2.utils.locking import lock_directory
from uw_d2.workflows.survey import survey


def test_resumed_survey_matches_uninterrupted_survey(model_calls, tmp_path, monkeypatch):
    video = tmp_path / "a.mp4"
    write_transect_video(video, frame_count=30)
    survey("urpc", [video], tmp_path / "uninterrupted")
    add_frame = frame_store.FrameStore.add_frame

    def add_frame_or_interrupt(self, observation, *args):
        if observation.number == 20:
            raise KeyboardInterrupt
        add_frame(self, observation, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(frame_store, "_COMMIT_INTERVAL_SECONDS", -1)
        patch.setattr(frame_store.FrameStore, "add_frame", add_frame_or_interrupt)
        survey("urpc", [video], tmp_path / "out")
    model_calls.clear()
    survey("urpc", [video], tmp_path / "out")
    assert len(model_calls) == 11
    for name in ("summary.csv", "detections.csv", "individuals.csv"):
        assert read_table(tmp_path / "out" / name) == read_table(tmp_path / "uninterrupted" / name)


def test_video_is_reprocessed_only_if_content_or_settings_change(model_calls, tmp_path):
    def count_processed_frames(**settings):
        model_calls.clear()
        survey("urpc", [tmp_path / "in"], tmp_path / "out", Settings(**settings))
        return len(model_calls)

    for seed in (0, 1):
        write_transect_video(tmp_path / f"in/{seed}.mp4", seed, frame_count=4, background_width=800)
    assert count_processed_frames() == 8
    corrected = next((tmp_path / "out/review").rglob("*.json"))
    corrected.write_text("corrected")
    (tmp_path / "in/0.mp4").touch()
    assert count_processed_frames(rate=5) == 0
    write_transect_video(tmp_path / "in/1.mp4", 2, frame_count=3, background_width=800)
    assert count_processed_frames() == 3
    assert count_processed_frames(threshold=0.8) == 7
    assert corrected.read_text() == "corrected"


def test_corrupt_videos_are_reported_and_others_complete(model_calls, tmp_path, uw_d2):
    write_transect_video(tmp_path / "in/good.mp4", frame_count=3)
    content = (tmp_path / "in/good.mp4").read_bytes()
    (tmp_path / "in/cut.mp4").write_bytes(content[: len(content) // 2])
    (tmp_path / "in/empty.mov").touch()
    message, stdout = uw_d2("survey", "urpc", tmp_path / "in", "-o", tmp_path / "out")
    assert "cut.mp4" in message and "empty.mov" in message and "good.mp4" in stdout
    assert {row["video"] for row in read_table(tmp_path / "out/summary.csv")} == {"good.mp4"}
    assert "cut.mp4" in (tmp_path / "out/report.html").read_text()


def test_output_directory_with_unrelated_files_is_rejected(tmp_path):
    write_transect_video(tmp_path / "a.mp4", frame_count=2)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/summary.csv").write_text("user data")
    with pytest.raises(UserError, match="out"):
        survey("urpc", [tmp_path / "a.mp4"], tmp_path / "out")
    assert (tmp_path / "out/summary.csv").read_text() == "user data"


def test_survey_with_exported_model_does_not_import_torch(tmp_path):
    write_transect_video(tmp_path / "a.mp4", frame_count=3)
    code = "import atexit, sys; from uw_d2.cli.app import main;"
    code += "atexit.register(lambda: print('torch' in sys.modules)); main()"
    process = run_python("-c", code, "survey", "urpc", tmp_path / "a.mp4", "-o", tmp_path / "out")
    assert (process.returncode, process.stdout.split()[-1]) == (0, "False"), process.stderr


def test_cluster_survey_completes_after_worker_is_killed(tmp_path):
    for seed in range(3):
        write_transect_video(tmp_path / f"in/{seed}.mp4", seed, frame_count=12)
    expected = survey("urpc", [tmp_path / "in"], tmp_path / "local")
    options = {"host": "127.0.0.1", "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, ThreadPoolExecutor() as pool:
        address = cluster.scheduler_address
        future = pool.submit(survey, "urpc", [tmp_path / "in"], tmp_path / "out", scheduler=address)
        while not any((tmp_path / "out").glob("journals/*.sqlite")):
            assert not future.done()
            time.sleep(0.01)
        os.kill(cluster.workers[0].pid, signal.SIGKILL)
        assert future.result(120) == expected
    assert read_table(tmp_path / "out/detections.csv") == read_table(
        tmp_path / "local/detections.csv"
    )


def test_review_frames_are_written_once_with_ignored_regions_masked(model_calls, tmp_path):
    video, output_directory = tmp_path / "a.mp4", tmp_path / "out"
    write_video(video, [np.full((360, 640, 3), 90, np.uint8)] * 2, 5)
    settings = Settings(ignore=((0, 0, 0.5, 1),), overlay=True)
    survey("urpc", [video], output_directory, settings)
    (frame,) = output_directory.glob("review/a/*.jpg")
    assert read_image(frame)[0, [100, 500], 0].tolist() == pytest.approx([0, 90], abs=3)
    frame.unlink()
    frame.with_suffix(".json").unlink()
    survey("urpc", [video], output_directory, replace(settings, pixel_size=1, overlay=False))
    assert not frame.exists() and (output_directory / "videos/a/overlay.mp4").exists()


def test_truncated_transport_stream_is_reported(model_calls, tmp_path):
    write_transect_video(tmp_path / "a.mp4", frame_count=4)
    with av.open(tmp_path / "a.mp4") as source, av.open(tmp_path / "complete.mts", "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in filter(lambda packet: packet.size, source.demux()):
            packet.stream = stream
            target.mux(packet)
    (tmp_path / "cut.mts").write_bytes((tmp_path / "complete.mts").read_bytes()[:-3001])
    summary = survey("urpc", list(tmp_path.glob("*.mts")), tmp_path / "out")
    assert summary.failures and all(text.startswith("cut.mts: ") for text in summary.failures)
    rows = {row["video"]: row for row in summary.rows}
    assert 0 < rows["cut.mts"]["covered_s"] < rows["complete.mts"]["covered_s"] == 0.8
    assert rows["cut.mts"]["read_errors"] and not rows["complete.mts"]["read_errors"]


def test_results_of_other_footage_are_never_replaced(model_calls, tmp_path):
    first, second = (tmp_path / f"day{day}/GX010001.MP4" for day in (1, 2))
    for seed, path in enumerate((first, second)):
        write_transect_video(path, seed, frame_count=2, background_width=700)
    survey("urpc", [first], output_directory := tmp_path / "out")
    expected = (output_directory / "detections.csv").read_bytes()
    with pytest.raises(UserError, match=r"day1.* other footage"):
        survey("urpc", [second], output_directory)
    assert (output_directory / "detections.csv").read_bytes() == expected

    # A memory card is mounted at the same path every day.
    first.write_bytes(second.read_bytes())
    survey("urpc", [first], output_directory)
    assert (output_directory / "detections.csv").read_bytes() != expected
    for name in ("tables-1", "GX010001-1"):
        assert (output_directory / "earlier" / name / "detections.csv").read_bytes() == expected
    survey("urpc", [first], output_directory, Settings(threshold=0.5))
    assert len(list((output_directory / "earlier").iterdir())) == 2


def test_locked_output_directory_is_rejected(tmp_path):
    write_transect_video(tmp_path / "a.mp4", frame_count=2)
    with lock_directory(tmp_path / "out"), pytest.raises(UserError, match="locked"):
        survey("urpc", [tmp_path / "a.mp4"], tmp_path / "out")
