import csv
import shutil

import cv2
import numpy as np
import pytest

from tests.survey.synthetic_transects import CLASSES, read_table
from uw_d2.errors import UserError
from uw_d2.media.image_io import write_image
from uw_d2.survey.audit import update_audit
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


def write_photos(directory, count, seed):
    """Return each photo's true count: twice the red discs, which are all that the stub detects."""
    disc_counts = np.random.default_rng(seed).integers(0, 5, count)
    for number, disc_count in enumerate(disc_counts):
        image = np.full((90, 160, 3), 100, np.uint8)
        image[0, 0] = number, seed, 100
        for index in range(disc_count):
            cv2.circle(image, (20 + 30 * index, 45), 8, (255, 0, 0), -1)
        write_image(directory / f"{number}.png", image)
    return {(directory.name, str(number)): 2 * int(n) for number, n in enumerate(disc_counts)}


@pytest.fixture(scope="module")
def template_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("audit")


@pytest.fixture
def truth(model_calls, template_directory, tmp_path):
    """Copy a survey with an audit of 30 frames to `tmp_path`, and return the true counts."""
    root = template_directory
    counts = write_photos(root / "in/a", 30, 0) | write_photos(root / "in/b", 30, 1)
    if not (root / "out").exists():
        (root / "sites.csv").write_text("video,site\na,north\nb,south\nc,south\n")
        run_survey(root, audit=30)
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    return counts


def run_survey(tmp_path, audit=None, **settings):
    arguments = "urpc", [tmp_path / "in"], tmp_path / "out", Settings(review=0, **settings)
    survey(*arguments, sites=tmp_path / "sites.csv", audit=audit)
    return {(row["site"], row["class"]): row for row in read_table(tmp_path / "out/estimates.csv")}


def fill_audit(tmp_path, truth, select=lambda index, row: True, delimiter=",", columns=None):
    rows = read_table(tmp_path / "out/audit.csv")
    for index, row in enumerate(rows):
        if select(index // len(CLASSES), row):
            row["verified"] = truth[row["video"], row["frame"]] if row["class"] == "echinus" else 0
    save_rows(tmp_path / "out/audit.csv", rows, delimiter, columns)


def save_rows(path, rows, delimiter=",", columns=None):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(
            file, columns or rows[0], extrasaction="ignore", delimiter=delimiter
        )
        writer.writeheader()
        writer.writerows(rows)


@pytest.mark.parametrize(
    "options",
    [{}, {"delimiter": ";", "columns": ["video", "frame", "class", "predicted", "verified"]}],
)
def test_spreadsheet_audit_corrects_a_model_that_misses_half(truth, tmp_path, options):
    assert run_survey(tmp_path)["", "echinus"]["estimate"] == ""
    fill_audit(tmp_path, truth, **options)
    estimates = run_survey(tmp_path)
    for site, videos in {"": "ab", "north": "a", "south": "b"}.items():
        expected = np.mean([count for (video, _), count in truth.items() if video in videos])
        row = estimates[site, "echinus"]
        assert float(row["predicted"]) == pytest.approx(expected / 2, abs=1e-4)
        assert float(row["estimate"]) == pytest.approx(expected, abs=0.05)
        assert expected - 0.5 < float(row["low"]) < expected < float(row["high"]) < expected + 0.5


def test_enlarged_audit_keeps_its_rows_and_notes_and_ends_exact(truth, tmp_path):
    fill_audit(tmp_path, truth)
    rows = [row | {"note": "murky"} for row in read_table(tmp_path / "out/audit.csv")]
    save_rows(tmp_path / "out/audit.csv", rows[::-1])
    assert run_survey(tmp_path, audit=500)["", "echinus"]["checked_frames"] == "30"
    enlarged_rows = read_table(tmp_path / "out/audit.csv")
    assert (enlarged_rows[:90], len(enlarged_rows)) == (rows, 180)
    fill_audit(tmp_path, truth)
    row = run_survey(tmp_path, audit=10)["", "echinus"]
    assert row["low"] == row["high"] == f"{np.mean(list(truth.values())):.6g}"


def test_verified_counts_survive_other_predictions_and_added_footage(truth, tmp_path):
    fill_audit(tmp_path, truth)
    row = run_survey(tmp_path, ignore=[(0, 0, 0.2, 1)])["", "echinus"]
    assert row["checked_frames"] == "30"
    truth |= write_photos(tmp_path / "in/c", 30, 2)
    estimates = run_survey(tmp_path)
    assert "skipped" in estimates["", "echinus"]["note"]
    fill_audit(tmp_path, truth, lambda _, row: row["video"] == "c")
    assert 43 <= int(run_survey(tmp_path)["", "echinus"]["checked_frames"]) <= 47


@pytest.mark.parametrize(
    ("select", "is_random"),
    [
        (lambda index, row: index < 15, True),
        (lambda index, row: index % 2, True),
        (lambda index, row: row["video"] == "a", False),
    ],
)
def test_half_finished_audit_is_used_only_while_random(truth, tmp_path, select, is_random):
    fill_audit(tmp_path, truth, select)
    row = run_survey(tmp_path)["", "echinus"]
    assert (row["checked_frames"] == "15", row["note"] == "") == (is_random, is_random)


def test_checking_only_the_busy_frames_gives_no_estimate(truth, tmp_path):
    fill_audit(tmp_path, truth, lambda _, row: truth[row["video"], row["frame"]] > 4)
    assert run_survey(tmp_path)["", "echinus"]["estimate"] == ""


def test_added_class_is_zero_in_the_other_checked_frames(truth, tmp_path):
    audit = update_audit(open_survey(tmp_path / "out"))
    for frame in audit.frames:
        audit.set_counts(frame.id, {"=crab": 1} if frame is audit.frames[0] else {})
    row = next(
        row for row in update_audit(audit._survey).compute_estimates() if row.label == "=crab"
    )
    assert (row.predicted, row.checked_count) == (0, 30)
    audit.set_counts(audit.frames[0].id, None)
    assert "crab" not in (tmp_path / "out/audit.csv").read_text()


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["three"], "line 2: verified is 'three'"),
        (["0", "-1"], "line 3: verified is '-1'"),
        (["2,5"], "line 2: verified is '2,5'"),
        (["1", "1", "", "2", "", "", "3", "", ""], "write 0 where there are none"),
    ],
)
def test_invalid_cell_is_named_and_the_file_is_kept(truth, tmp_path, cells, message):
    rows = read_table(path := tmp_path / "out/audit.csv")
    for row, cell in zip(rows, cells, strict=False):
        row["verified"] = cell
    save_rows(path, rows)
    content = path.read_bytes()
    with pytest.raises(UserError, match=message):
        run_survey(tmp_path)
    assert path.read_bytes() == content


def test_cover_is_estimated_from_points_on_valid_pixels(tmp_path):
    for number in range(12):
        write_image(tmp_path / f"in/{number}.png", np.full((60, 80, 3), (0, 90, 150 + number), "B"))
    settings = Settings(ignore=[(0, 0, 1, 0.5)], review=0)
    survey("suim", [tmp_path / "in"], tmp_path / "out", settings, audit=12)
    rows = read_table(path := tmp_path / "out/audit_points.csv")
    assert len(rows) == 120
    assert all(29 <= int(row["y"]) < 60 for row in rows)
    save_rows(path, [row | {"verified": "Kelp" if int(row["x"]) < 20 else "reef"} for row in rows])
    survey("suim", [tmp_path / "in"], tmp_path / "out", settings)
    estimates = {row["class"]: row for row in read_table(tmp_path / "out/estimates.csv")}
    kelp_percentage = 100 * np.mean([int(row["x"]) < 20 for row in rows])
    assert float(estimates["kelp"]["estimate"]) == pytest.approx(kelp_percentage, abs=1e-3)
    assert float(estimates["kelp"]["low"]) < 25 < float(estimates["kelp"]["high"])
    assert not (tmp_path / "out/audit.csv").exists()
