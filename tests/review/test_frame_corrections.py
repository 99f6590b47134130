"""Corrections of frames, on the page or in a spreadsheet, reach MaxN and individuals."""

import csv
import shutil

import pytest

from tests.review.conftest import Client, run_survey
from tests.survey.synthetic_transects import read_table
from tests.survey.test_audit import write_photos
from uw_d2.cli.survey_command import _print_survey_summary
from uw_d2.errors import UserError
from uw_d2.survey.audit import update_audit
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.results import write_results
from uw_d2.workflows.review import serve_review


@pytest.fixture(scope="module")
def photo_survey(tmp_path_factory):
    """The directory of a survey of eight photos, and the number of urchins in each."""
    directory = tmp_path_factory.mktemp("photos")
    counts = [count // 2 for count in write_photos(directory / "photos", 8, 0).values()]
    run_survey(directory / "photos", directory / "survey")
    return directory / "survey", counts


@pytest.fixture
def directory(photo_survey, tmp_path):
    return shutil.copytree(photo_survey[0], tmp_path / "survey")


def read_summary(directory, label):
    return next(row for row in write_results(directory).summary_rows if row["class"] == label)


def confirm_frame(client, frame, **fields):
    labels = [x["label"] for x in client.get("frame", **frame)["animals"] if not x["isRemoved"]]
    counts = [[label, labels.count(label)] for label in set(labels)]
    return client.post("frame", action="check", counts=counts, **frame, **fields)


def fill_audit(directory, urchin_counts, extra_rows=()):
    """Write `urchin_counts` by frame number, and 0 for the other classes of those frames."""
    rows = read_table(path := directory / "audit.csv")
    for row in rows:
        if (number := int(row["frame"])) in urchin_counts:
            row["verified"] = urchin_counts[number] if row["class"] == "echinus" else 0
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows([*rows, *(rows[0] | cells for cells in extra_rows)])


def test_edits_of_an_image_change_its_individuals(directory, photo_survey, capsys):
    counts = photo_survey[1]
    frame = {"deployment": 0, "position": counts.index(max(counts))}
    with serve_review(directory) as url:
        client = Client(url)
        first, second, *_ = client.get("frame", **frame)["animals"]
        client.post("frame", action="remove", index=0, box=first["box"], **frame)
        client.post("frame", action="rename", index=1, box=second["box"], label="diadema", **frame)
        for left in (5, 30, 55):
            client.post("frame", action="add", label="echinus", box=[left, 5, left + 9, 9], **frame)
        confirm_frame(client, frame)
        row = read_summary(directory, "echinus")
        assert row["verified_individuals"] == max(counts) + 1
        assert row["unchecked_tracks"] == sum(counts) - max(counts)
        assert row["individuals_check"] == "lower bound"
        tracks = client.list_tracks()
        client.decide("accept", [x for x in tracks if x["position"] != frame["position"]])
    row = read_summary(directory, "echinus")
    assert (row["verified_individuals"], row["individuals_check"]) == (sum(counts) + 1, "final")
    assert read_summary(directory, "diadema")["verified_individuals"] == 1
    statuses = [row["review_status"] for row in read_table(directory / "individuals.csv")]
    assert sorted(statuses) == ["accepted"] * (sum(counts) - 1) + ["rejected"]
    _print_survey_summary(write_results(directory).summary_rows)
    assert "diadema" in capsys.readouterr().out


def test_tracks_merged_across_confirmed_images_count_once(directory, photo_survey):
    with serve_review(directory) as url:
        tracks = (client := Client(url)).list_tracks()
        client.decide("merge", [tracks[0], tracks[-1]], label="echinus")
        for position in range(8):
            confirm_frame(client, {"deployment": 0, "position": position})
    assert read_summary(directory, "echinus")["verified_individuals"] == sum(photo_survey[1]) - 1


def test_spreadsheet_counts_reach_max_n_and_individuals(directory):
    write_results(directory, 8)
    fill_audit(directory, dict.fromkeys(range(8), 1), [{"class": "crab", "verified": 2}])
    row = read_summary(directory, "echinus")
    assert (row["verified_max_n"], row["max_n_check"]) == (1, "final")
    assert (row["verified_individuals"], row["individuals_check"]) == (8, "final")
    row = read_summary(directory, "crab")
    assert (row["verified_max_n"], row["verified_individuals"]) == (2, 2)
    with serve_review(directory) as url:
        series = {row["label"]: row for row in Client(url).get("maxn")["series"]}
    assert (series["echinus"]["count"], series["echinus"]["pendingCount"]) == (1, 0)


def test_later_count_of_an_audited_frame_wins(directory, photo_survey):
    counts = photo_survey[1]
    frame = {"deployment": 0, "position": (number := counts.index(max(counts)))}
    write_results(directory, 8)
    with serve_review(directory) as url:
        confirm_frame(client := Client(url), frame, label="echinus")
        fill_audit(directory, {number: 1})
        confirm_frame(client, frame, label="starfish")
        assert read_summary(directory, "echinus")["verified_max_n"] == 1
        action_id = confirm_frame(client, frame, label="echinus")["actionId"]
        assert read_summary(directory, "echinus")["verified_max_n"] == max(counts)
        client.post("undo", actionId=action_id)
    assert read_summary(directory, "echinus")["verified_max_n"] == 1


def test_animal_added_to_a_video_frame_is_an_individual(client, survey_directory):
    frame, tracks = {"deployment": 0, "position": 0.6}, client.list_tracks()
    client.decide("reject", tracks[:1])
    client.decide("accept", tracks[1:])
    client.post("frame", action="add", label="crab", box=[5, 5, 25, 25], **frame)
    confirm_frame(client, frame, label="crab")
    assert read_summary(survey_directory, "crab")["verified_individuals"] == 1
    report = (survey_directory / "report.html").read_text()
    assert report.count('<figure class="rejected">') == 1


def test_reformatted_numbers_and_a_total_row_do_not_change_an_audit(survey_directory):
    write_results(survey_directory, 5)
    rows = read_table(path := survey_directory / "audit_points.csv")
    for row in rows:
        cells = {column: f"{row[column]}.0" for column in ("frame", "point")}
        row.update(cells, verified="reef", id="#VALUE!")
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows([*rows, {"video": "Total", "predicted": 50, "verified": 50}])
    tables = write_results(survey_directory)
    (reef,) = (item for item in tables.estimates if item.label == "reef")
    assert (reef.checked_count, reef.estimate) == (5, pytest.approx(100, abs=5))
    assert len(update_audit(open_survey(survey_directory)).frames) == 5
    assert not tables.warnings
    with path.open("a") as file:
        file.write("dive.mp4,,1,,,,reef\n")
    with pytest.raises(UserError, match="line 53: frame is ''"):
        write_results(survey_directory)


def test_verified_viame_keeps_the_accepted_animals_that_a_later_run_misses(
    transect, survey_directory
):
    def read_boxes():
        (path,) = survey_directory.glob("videos/*/viame-verified.csv")
        rows = [row for row in csv.reader(path.read_text().splitlines()) if row[0].isdigit()]
        rows = [row for row in rows if "(atr) review_status accepted" in row]
        return len({row[0] for row in rows}), sorted((*row[2:7], row[9]) for row in rows)

    with serve_review(survey_directory) as url:
        tracks = (client := Client(url)).list_tracks()
        client.decide("accept", tracks)
        confirm_frame(client, {"deployment": 0, "position": 0.6})
    expected = read_boxes()
    run_survey(transect[0], survey_directory, threshold=0.999)
    assert read_summary(survey_directory, "echinus")["max_n"] == 0
    assert read_boxes() == expected
