"""`uw-d2 predict` when it is interrupted, repeated, or given a directory that is in use."""

import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.predict_helpers import build_disc_image, read_files, write_disc_images
from tests.helpers import build_image, save_image, write_text
from tests.survey.synthetic_transects import read_table, write_transect_video
from uw_d2.utils.locking import lock_directory
from uw_d2.workflows.predict import runner


def interrupt_at(monkeypatch, should_interrupt):
    """Simulate Ctrl-C before the outputs of the frames that `should_interrupt` selects."""
    write_frame_outputs = runner.write_frame_outputs

    def write_or_interrupt(job, file, frame, prediction):
        if should_interrupt(frame):
            raise KeyboardInterrupt
        return write_frame_outputs(job, file, frame, prediction)

    monkeypatch.setattr(runner, "write_frame_outputs", write_or_interrupt)


@pytest.fixture
def images(tmp_path):
    return write_disc_images(tmp_path / "in", {"a.png": 1, "b.png": 2, "c.png": 3})


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_killed_process_keeps_results_and_resumes(uw_d2, tmp_path, signal_number, expected_status):
    for index in range(24):
        save_image(tmp_path / f"in/{index}.png", build_image(index))
    arguments = ["predict", "urpc", tmp_path / "in", "--threshold", "0.2", "--scale", "2", "-o"]
    output_directory, deadline = tmp_path / "out", time.monotonic() + 120
    table_path = output_directory / "counts-unfinished.csv"
    with subprocess.Popen(
        [sys.executable, "-m", "uw_d2.cli", *arguments, output_directory]
    ) as process:
        while not (table_path.exists() and read_table(table_path)) and time.monotonic() < deadline:
            time.sleep(0.002)
        process.send_signal(signal_number)
    assert process.returncode == expected_status
    rows = read_table(table_path)
    assert 0 < len(rows) < 24
    has_predictions = (output_directory / "predictions-unfinished.json").exists()
    assert has_predictions == (signal_number == signal.SIGTERM)
    overlay_path = (output_directory / "overlays" / rows[0]["image"]).with_suffix(".jpg")
    modification_time = overlay_path.stat().st_mtime_ns

    assert (
        uw_d2(*arguments, output_directory)[0] == uw_d2(*arguments, tmp_path / "expected")[0] == 0
    )
    assert read_files(output_directory) == read_files(tmp_path / "expected")
    assert overlay_path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("model", "output_format", "expected"),
    [
        ("urpc", "coco", {"counts-unfinished.csv", "predictions-unfinished.json"}),
        ("urpc", "viame", {"counts-unfinished.csv", "viame/photos-unfinished.csv"}),
        ("suim", "labelme", {"cover-unfinished.csv", "classes.txt", "masks/a.png"}),
    ],
)
def test_interrupted_images_resume_to_the_same_files(
    uw_d2, network_calls, images, tmp_path, model, output_format, expected
):
    arguments = "predict", model, images, "--format", output_format, "-o"
    with pytest.MonkeyPatch.context() as monkeypatch:
        interrupt_at(monkeypatch, lambda frame: frame.path.name != "a.png")
        assert uw_d2(*arguments, tmp_path / "out")[0] == 130
    assert expected <= read_files(tmp_path / "out").keys()
    with (tmp_path / "out/predict-journal.jsonl").open("a") as journal:
        journal.write('{"name": "b.png", "ima')
    network_calls.clear()
    assert not uw_d2(*arguments, tmp_path / "out")[0]
    assert len(network_calls) == 2
    assert not uw_d2(*arguments, tmp_path / "expected")[0]
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


@pytest.mark.parametrize("model", ["urpc", "suim"])
def test_interrupted_video_resumes_at_the_next_frame(uw_d2, network_calls, tmp_path, model):
    write_transect_video(tmp_path / "dive.mp4", frame_count=5)
    arguments = "predict", model, tmp_path / "dive.mp4", "-o"
    with pytest.MonkeyPatch.context() as monkeypatch:
        interrupt_at(monkeypatch, lambda frame: frame.number == 3)
        assert uw_d2(*arguments, tmp_path / "out")[0] == 130
    (row,) = read_table(tmp_path / "out/videos-unfinished.csv")
    assert (row["frames"], row["missing"]) == ("3", "Not processed after 0.40 s.")
    network_calls.clear()
    assert not uw_d2(*arguments, tmp_path / "out")[0]
    assert len(network_calls) == 2
    assert not uw_d2(*arguments, tmp_path / "expected")[0]
    assert read_files(tmp_path / "out") == read_files(tmp_path / "expected")


@pytest.mark.parametrize(
    ("model", "options", "changed_name", "expected_message"),
    [
        ("suim", [], None, "different model"),
        ("urpc", ["--threshold", 0.5], None, "different --threshold"),
        ("urpc", ["--scale", 1], None, "different --scale"),
        ("urpc", ["--format", "viame"], None, "different --format"),
        ("urpc", ["--rate", 2], None, "different --rate"),
        ("urpc", [], "d.png", "different list of input files"),
        ("urpc", [], "b.png", "different b.png"),
    ],
)
def test_other_job_does_not_overwrite_results(
    uw_d2, network_calls, images, tmp_path, model, options, changed_name, expected_message
):
    assert not uw_d2("predict", "urpc", images, "-o", tmp_path / "out")[0]
    expected = read_files(tmp_path / "out"), (tmp_path / "out/predict-journal.jsonl").read_bytes()
    if changed_name:
        save_image(images / changed_name, build_disc_image(5))
    assert expected_message in uw_d2("predict", model, images, *options, "-o", tmp_path / "out")[0]
    actual = read_files(tmp_path / "out"), (tmp_path / "out/predict-journal.jsonl").read_bytes()
    assert actual == expected


def test_repeat_retries_failed_file_and_keeps_edits(uw_d2, network_calls, images, tmp_path):
    arguments = "predict", "urpc", images, "--format", "labelme", "-o", tmp_path / "out"
    write_text(images / "b.png", "damaged")
    assert "b.png" in uw_d2(*arguments)[0]
    labels_path = write_text(tmp_path / "out/labelme/a.json", "corrected")
    table_path = write_text(tmp_path / "out/counts.csv", "edited")
    assert "b.png" in uw_d2(*arguments)[0]
    assert table_path.read_text() == "edited"

    shutil.copy(images / "c.png", images / "b.png")
    assert not uw_d2(*arguments)[0]
    assert [row["echinus count"] for row in read_table(table_path)] == ["1", "3", "3"]
    assert (labels_path.read_text(), len(network_calls)) == ("corrected", 3)


def test_outputs_inside_input_directory_are_not_inputs(uw_d2, network_calls, images):
    for name in ("out", "out", "other"):
        status, stdout = uw_d2("predict", "urpc", images, "-o", images / name)
        assert (status, "6 echinus" in stdout, "in 3 images" in stdout) == (0, True, True)


def test_directory_without_results_accepts_another_job(uw_d2, network_calls, images, tmp_path):
    path = write_text(tmp_path / "damaged.png", "")
    assert "damaged.png" in uw_d2("predict", "urpc", path, "-o", tmp_path / "out")[0]
    assert not uw_d2("predict", "suim", images, "-o", tmp_path / "out")[0]


def test_locked_directory_is_rejected(uw_d2, images, tmp_path):
    with lock_directory(tmp_path / "out"):
        assert "locked" in uw_d2("predict", "urpc", images, "-o", tmp_path / "out")[0]
    assert not read_files(tmp_path / "out")
