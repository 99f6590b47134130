import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest

from tests.review.conftest import Client, run_survey
from tests.survey.synthetic_transects import CLASSES, read_table
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.media.image_io import decode_image, read_image
from uw_d2.survey.verification.decision_log import DecisionLog
from uw_d2.workflows.review import serve_review

FRAME = {"deployment": 0, "position": 0.6}
SERVER_PROGRAM = """
import sys
sys.modules.update(torch=None, detectron2=None, onnxruntime=None)
from uw_d2.cli.app import main
main()
"""


def count_animals(client):
    animals = client.get("frame", **FRAME)["animals"]
    labels = [animal["label"] for animal in animals if not animal["isRemoved"]]
    return [[label, labels.count(label)] for label in set(labels)]


def get_center_color(jpeg, box=None):
    image = decode_image(jpeg)
    x, y = np.reshape(box or [0, 0, *image.shape[1::-1]], (2, 2)).mean(0).astype(int)
    assert np.ptp(image[y, x]) > 150
    return CLASSES[image[y, x].argmax()]


def test_decisions_survive_kill_and_a_survey_at_another_rate(transect, survey_directory):
    command = [sys.executable, "-c", SERVER_PROGRAM, "review", survey_directory]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(process.stdout.readline().strip())
            tracks = client.list_tracks()
            client.decide("reject", [track for track in tracks if track["label"] == "starfish"])
            urchins = [track for track in tracks if track["label"] == "echinus"]
            client.decide("rename", urchins, label=" Diadema ")
            client.post("frame", **FRAME, action="check", counts=count_animals(client))
        finally:
            process.kill()

    run_survey(transect[0], survey_directory, rate=2.5)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            client = Client(process.stdout.readline().strip())
            tracks, series = client.list_tracks(), client.get("maxn")["series"]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0
    assert {(track["modelLabel"], track["status"], track["label"]) for track in tracks} == {
        ("starfish", "rejected", "starfish"),
        ("echinus", "accepted", "diadema"),
        ("holothurian", "unchecked", "holothurian"),
    }
    assert sum(track["label"] == "diadema" for track in tracks) == transect[1]["echinus"]
    assert next(row["count"] for row in series if row["label"] == "diadema") > 0
    rows = {row["class"]: row for row in read_table(survey_directory / "summary.csv")}
    assert int(rows["diadema"]["verified_individuals"]) == transect[1]["echinus"]
    assert rows["starfish"]["verified_max_n"] == "0" != rows["starfish"]["max_n"]
    # The new rate does not sample 0.6 s.
    assert [path.name for path in survey_directory.glob("verified/labelme/*/*.jpg")] == [
        "frame_00000600.jpg"
    ]


def test_other_hosts_and_origins_are_refused(client, survey_directory):
    assert urlsplit(client.url).hostname == "127.0.0.1"
    track = client.list_tracks()[0]
    row = [0, track["id"], "unchecked", track["label"]]
    body = json.dumps({"requestId": "1", "action": "reject", "tracks": [row]})
    target, json_type = (
        f"/api/tracks?survey={client.survey_id}",
        {"Content-Type": "application/json"},
    )
    for headers in (
        {"Host": "other.example"},
        {"Host": "localhost.other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "same-site"},
    ):
        assert client.send_request("GET", target, None, headers)[0] == 403
        assert client.send_request("POST", target, body, json_type | headers)[0] == 403
    assert client.send_request("POST", target, body, {"Content-Type": "text/plain"})[0] == 403
    assert not DecisionLog(survey_directory).decisions
    own_origin = {"Origin": client.url.rstrip("/")}
    for _ in range(2):  # The page repeats a request that had no response.
        assert client.send_request("POST", target, body, json_type | own_origin)[0] == 200
    assert len(DecisionLog(survey_directory).decisions) == 1


def test_no_other_file_is_served(client, survey_directory):
    (private_path := survey_directory.parent / "private.txt").write_text("private")
    assert client.send_request("GET", "/report.html")[0] == 200
    (survey_directory / "report.html").unlink()
    (survey_directory / "report.html").symlink_to(private_path)
    for target in ("/report.html", "/../private.txt", "/%2e%2e/app.py", f"/{private_path}"):
        assert client.send_request("GET", target)[0] == 404


def test_invalid_requests_are_refused_without_a_decision(client, survey_directory):
    track = client.list_tracks()[0]
    for label in ("", "  ", "x" * 101, "__ignore__", "\ud800", 5, None):
        client.decide("rename", [track], label=label, status=400)
    client.decide("accept", [track | {"id": 10**6}], status=400)
    client.decide("accept", [track | {"deployment": -1}], status=400)
    for box in ([0, 0, 641, 5], [5, 5, 1, 1], [0, 0, "nan", 1], [1, 2], "box"):
        client.post("frame", **FRAME, action="add", label="fish", box=box, status=400)
    client.get("frame-image", deployment=0, position=0.7, status=400)
    client.post("undo", actionId="unknown", status=400)
    assert not DecisionLog(survey_directory).decisions


def test_two_tabs_lose_no_decision(client):
    tracks = client.list_tracks()
    first_action = client.decide("reject", tracks[:1])["actionId"]
    # Another tab still shows the first track as unchecked.
    assert client.decide("accept", tracks[:3])["conflictCount"] == 1
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda track: client.decide("rename", [track], label="new"), tracks[3:]))
    statuses = [track["status"] for track in client.list_tracks()]
    assert statuses == ["rejected"] + ["accepted"] * (len(tracks) - 1)
    client.decide("accept", client.list_tracks()[:1])
    client.post("undo", actionId=first_action, status=409)

    def add_animal(x):
        client.post("frame", **FRAME, action="add", label="crab", box=[x, 9, x, 9])

    stale_counts = count_animals(client)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_animal, range(8)))
    assert ["crab", 8] in count_animals(client)
    client.post("frame", **FRAME, action="check", counts=stale_counts, status=409)


def test_images_show_their_animals(client):
    for track in client.list_tracks()[::4]:
        assert (
            get_center_color(client.get("thumbnail", deployment=0, track=track["id"]))
            == track["label"]
        )
    jpeg = client.get("frame-image", **FRAME)
    animals = client.get("frame", **FRAME)["animals"]
    assert len(animals) > 5
    assert all(get_center_color(jpeg, animal["box"]) == animal["label"] for animal in animals)


def test_complete_frames_are_exported_for_training(survey_directory):
    with serve_review(survey_directory) as url:
        client = Client(url)
        animals = client.get("frame", **FRAME)["animals"]
        client.post("frame", **FRAME, action="remove", index=0, box=animals[0]["box"])
        client.post("frame", **FRAME, action="add", label="crab", box=[10, 10, 50, 40])
        client.post("frame", **FRAME, action="add", label="snail", box=[300, 30, 300, 30])
        action_id = client.post("frame", **FRAME, action="check", counts=count_animals(client))
    (json_path,) = (directory := survey_directory / "verified/labelme").glob("*/*.json")
    shapes = json.loads(json_path.read_bytes())["shapes"]
    shape_types = {shape["label"]: shape["shape_type"] for shape in shapes}
    assert (shape_types["crab"], shape_types["snail"]) == ("rectangle", "point")
    (sample,) = read_dataset(directory).samples
    masks = [instance for instance in sample.instances if "model-labelled" in instance.description]
    assert [mask.label for mask in masks] == [animal["label"] for animal in animals[1:]]
    image = read_image(sample.image)
    for mask in masks:
        x, y = np.reshape(mask.box, (2, 2)).mean(0).astype(int)
        assert CLASSES[image[y, x].argmax()] == mask.label
    (ignored,) = (instance for instance in sample.instances if instance.is_crowd)
    assert ignored.box[0] < 300 - 10 and ignored.box[2] > 300 + 10

    # A person's own edit stays, even when the frame is no longer checked.
    original = json_path.read_bytes()
    json_path.write_bytes(original + b"\n")
    with serve_review(survey_directory) as url:
        Client(url).post("undo", actionId=action_id["actionId"])
    assert json_path.read_bytes() == original + b"\n"
    json_path.write_bytes(original)
    with serve_review(survey_directory):
        pass
    assert not list(directory.glob("*/*"))


def test_audit_follows_a_spreadsheet_and_later_renames(client, survey_directory):
    def get_frames():
        return client.get("audit", mode="counts", site="", precision=20)["frames"]

    client.post("audit-size", frameCount=6)
    first, second = get_frames()[:2]
    rows = read_table(path := survey_directory / "audit.csv")
    counts = [[row["class"], int(row["predicted"])] for row in rows if row["id"] == first["id"]]
    client.post("audit-counts", frame=first["id"], counts=counts, expected=[])
    urchins = [track for track in client.list_tracks() if track["label"] == "echinus"]
    client.decide("rename", urchins, label="diadema")
    assert dict(get_frames()[0]["counts"])["diadema"] == dict(counts)["echinus"] > 0

    rows = read_table(path)
    rows = [row | {"verified": "7"} if row["id"] == second["id"] else row for row in rows]
    path.write_text("".join(",".join(row) + "\n" for row in [rows[0], *map(dict.values, rows)]))
    client.post("audit-counts", frame=second["id"], counts=counts, expected=[], status=409)
    assert {count for _, count in get_frames()[1]["counts"]} == {7}


def test_open_page_is_told_of_a_repeated_survey(client, transect, survey_directory):
    track = client.list_tracks()[0]
    run_survey(transect[0], survey_directory, rate=2.5)
    client.decide("reject", [track], status=410)
    assert Client(client.url).survey_id != client.survey_id


def test_mistakes_are_named(client, transect, survey_directory, tmp_path):
    other_directory = tmp_path / "other"
    other_directory.mkdir()
    for directory, port, message in (
        (survey_directory, 0, "already open in another"),
        (other_directory, 0, "holds no finished survey"),
        (transect[2], urlsplit(client.url).port, "is not available"),
        (transect[2], 70000, "--port must be"),
    ):
        with pytest.raises(UserError, match=message), serve_review(directory, port):
            pass
    assert not list(other_directory.iterdir())
