"""What a person decides in the page reaches every output of the survey."""

import csv
from collections import Counter

import pytest
from dwca.read import DwCAReader

from tests.review.conftest import Client
from tests.survey.synthetic_transects import detect_by_color, read_table, write_transect_video
from uw_d2.inference import onnx_backend
from uw_d2.survey import frame_inference
from uw_d2.survey.settings import Settings
from uw_d2.workflows.review import serve_review
from uw_d2.workflows.survey import survey

SITES = """video,site,area_m2,date,latitude,longitude,depth,treatment
a.mp4,Bay,10,2027-01-05,-16.5,179.25,12.5,"fished, often"
b.mp4,Bay,20,,,,,=closed
"""
TAXA = """Class;Scientific name;AphiaID
Echinus;Echinoidea;123082
Diadema;Diadema setosum;https://www.marinespecies.org/aphia.php?p=taxdetails&id=213372
starfish;Asteroidea;urn:lsid:marinespecies.org:taxname:123080
"""


def run_survey(directory):
    tables = {name: directory / f"{name}.csv" for name in ("sites", "taxa")}
    return survey("urpc", [directory / "in"], directory / "out", Settings(review=0), **tables)


@pytest.fixture(scope="module")
def reviewed(tmp_path_factory):
    """Two transects. In `a.mp4`, one urchin is rejected, one renamed, and two are merged.

    Returns the directory, the true counts of `a.mp4`, and the summary of a repeated survey.
    """
    directory, open_onnx = tmp_path_factory.mktemp("reviewed"), onnx_backend.open_onnx
    counts = write_transect_video(directory / "in/a.mp4", 0, 12, 1000)
    write_transect_video(directory / "in/b.mp4", 1, 6, 800)
    (directory / "sites.csv").write_text(SITES)
    (directory / "taxa.csv").write_text(TAXA)
    with pytest.MonkeyPatch.context() as patch:
        stub = lambda image, *_: detect_by_color(image)  # noqa: E731
        patch.setattr(onnx_backend, "open_onnx", lambda *args: (stub, open_onnx(*args)[1]))
        frame_inference._load_predictor.cache_clear()
        run_survey(directory)
        frame_inference._load_predictor.cache_clear()
    assert "These numbers are unverified" in (directory / "out/report.html").read_text()
    with serve_review(directory / "out") as url:
        client = Client(url)
        tracks = [track for track in client.list_tracks() if track["deployment"] == 0]
        urchins = [track for track in tracks if track["label"] == "echinus"]
        client.decide("reject", urchins[:1])
        client.decide("rename", urchins[1:2], label="diadema")
        client.decide("merge", [urchins[2], urchins[-1]], label="echinus")
        client.decide("accept", [track for track in tracks if track not in urchins[:2]])
        check_max_n(client, directory, "starfish")
    return directory / "out", counts, run_survey(directory)


def check_max_n(client, directory, label):
    """Add one animal to the frame with the model's MaxN of `a.mp4`, and confirm it."""
    row = next(row for row in read_table(directory / "out/summary.csv") if row["class"] == label)
    frame = {"deployment": 0, "position": float(row["max_n_time_s"])}
    client.post("frame", action="add", label=label, box=[5, 5, 25, 25], **frame)
    animals = client.get("frame", **frame)["animals"]
    counts = Counter(animal["label"] for animal in animals if not animal["isRemoved"])
    client.post("frame", action="check", label=label, counts=list(counts.items()), **frame)


def test_summary_has_verified_figures_beside_the_models(reviewed):
    directory, counts, summary = reviewed
    rows = {(row["video"], row["class"]): row for row in summary.rows}
    urchins, starfish = rows["a.mp4", "echinus"], rows["a.mp4", "starfish"]
    assert urchins["individuals"] == counts["echinus"]
    assert urchins["verified_individuals"] == counts["echinus"] - 3
    assert urchins["verified_density_per_m2"] == (counts["echinus"] - 3) / 10
    assert (urchins["individuals_check"], urchins["max_n_check"]) == ("final", "unchecked")
    assert (starfish["verified_max_n"], starfish["max_n_check"]) == (starfish["max_n"] + 1, "final")
    added = rows["a.mp4", "diadema"]
    assert (added["individuals"], added["verified_individuals"]) == (None, 1)
    unchecked = rows["b.mp4", "echinus"]
    assert (unchecked["verified_individuals"], unchecked["individuals_check"]) == (
        None,
        "unchecked",
    )
    assert not any("verified" in row["measure"] for row in read_table(directory / "site_means.csv"))
    track_count = sum(counts.values())
    assert f"Checked: {track_count} of " in (directory / "report.html").read_text()


def test_frame_tables_have_each_verdict(reviewed):
    directory, counts, _ = reviewed
    individuals = read_table(directory / "individuals.csv")
    statuses = Counter(row["review_status"] for row in individuals if row["video"] == "a.mp4")
    assert statuses == {"accepted": sum(counts.values()) - 1, "rejected": 1}
    verdicts = {
        (row["video"], row["individual"]): (row["review_status"], row["verified_class"])
        for row in individuals
    }
    for row in read_table(directory / "detections.csv"):
        if row["individual"] and row["review_status"] != "rejected":
            expected = verdicts[row["video"], row["individual"]]
            assert (row["review_status"], row["verified_class"]) == expected
    (row,) = (row for row in read_table(directory / "frames.csv") if row["verified_count"])
    assert (row["class"], int(row["verified_count"])) == ("starfish", int(row["count"]) + 1)


def test_verified_viame_has_one_track_per_verified_animal(reviewed):
    directory, counts, _ = reviewed
    (path,) = directory.glob("videos/*/viame-verified.csv")
    rows = [row for row in csv.reader(path.read_text().splitlines()) if row[0].isdigit()]
    assert len({(row[0], row[2]) for row in rows}) == len(rows)
    classes = Counter(
        {row[0]: row[9] for row in rows if "(atr) review_status unchecked" not in row}.values()
    )
    changes = {"echinus": counts["echinus"] - 3, "starfish": counts["starfish"] + 1, "diadema": 1}
    assert classes == counts | changes
    assert all("(atr) model_class echinus" in row for row in rows if row[9] == "diadema")


def test_darwin_core_archive_opens_in_an_independent_reader(reviewed):
    directory, counts, summary = reviewed

    def get_terms(row):
        return {term.rsplit("/")[-1]: value for term, value in row.data.items()}

    with DwCAReader(str(directory / "darwin_core.zip")) as archive:
        assert archive.descriptor.core.type == "http://rs.tdwg.org/dwc/terms/Event"
        assert archive.metadata.find("dataset/title").text == "out"
        assert not any(archive.orphaned_extension_rows().values())
        events = {row.id: (get_terms(row), list(map(get_terms, row.extensions))) for row in archive}
    event, records = events["a.mp4"]
    assert (
        event.items()
        >= {
            "eventDate": "2027-01-05",
            "decimalLatitude": "-16.5",
            "decimalLongitude": "179.25",
            "maximumDepthInMeters": "12.5",
            "sampleSizeValue": "10.0",
        }.items()
    )
    occurrences = {row["scientificName"]: row for row in records if "scientificName" in row}
    assert occurrences.keys() == {"Echinoidea", "Diadema setosum", "Asteroidea"}
    assert occurrences["Diadema setosum"]["scientificNameID"].endswith("org:taxname:213372")
    urchins = occurrences["Echinoidea"]
    assert urchins["organismQuantity"] == str(counts["echinus"] - 3)
    assert urchins["identificationVerificationStatus"] == "ValidatedByHuman"
    values = {
        (row["occurrenceID"], row["measurementType"], row["measurementMethod"]): row[
            "measurementValue"
        ]
        for row in records
        if "measurementType" in row
    }
    assert values[urchins["occurrenceID"], "Count", "model"] == str(counts["echinus"])
    assert values["", "treatment", ""] == "fished, often"
    statuses = {row.get("identificationVerificationStatus") for row in events["b.mp4"][1]}
    assert statuses == {"PredictedByMachine", None}
    warnings = "\n".join(summary.warnings)
    assert "omits holothurian" in warnings
    assert "latitude and longitude of b.mp4" in warnings
