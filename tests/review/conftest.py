import json
import secrets
import shutil
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

from tests.survey.synthetic_transects import detect_by_color, write_transect_video
from uw_d2.inference import onnx_backend
from uw_d2.survey import frame_inference
from uw_d2.survey.settings import Settings
from uw_d2.workflows.review import serve_review
from uw_d2.workflows.survey import survey

VIDEO_NAME = "=1+<img src=x onerror=alert(1)>.mp4"


def run_survey(video, directory, cover=None, **settings):
    """Survey `video` with `detect_by_color` in place of the instance model's network."""
    open_onnx = onnx_backend.open_onnx

    def open_stub(*args, **kwargs):
        network, metadata, *rest = open_onnx(*args, **kwargs)
        if not metadata.is_semantic:
            network = lambda image, *_: detect_by_color(image)  # noqa: E731
        return network, metadata, *rest

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnx_backend, "open_onnx", open_stub)
        frame_inference._load_predictor.cache_clear()
        survey("urpc", [video], directory, Settings(review=0, **settings), cover=cover)
        frame_inference._load_predictor.cache_clear()


class Client:
    """Calls the API of the server at `url`, as the page does."""

    def __init__(self, url):
        self.url, self.survey_id = url, ""
        self.survey_id = self.get("survey")["id"]

    def send_request(self, method, target, body=None, headers=None):
        connection = HTTPConnection(urlsplit(self.url).netloc, timeout=60)
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        content = response.read()
        connection.close()
        return response.status, content

    def get(self, name, status=200, **parameters):
        query = urlencode(parameters | {"survey": self.survey_id})
        return self._parse_response(*self.send_request("GET", f"/api/{name}?{query}"), status)

    def post(self, name, /, status=200, **fields):
        body = json.dumps({"requestId": secrets.token_hex(8)} | fields)
        target, headers = (
            f"/api/{name}?survey={self.survey_id}",
            {"Content-Type": "application/json"},
        )
        return self._parse_response(*self.send_request("POST", target, body, headers), status)

    def list_tracks(self):
        table = self.get("tracks")
        return [dict(zip(table["columns"], row, strict=True)) for row in table["rows"]]

    def decide(self, action, tracks, **fields):
        rows = [[track[key] for key in ("deployment", "id", "status", "label")] for track in tracks]
        return self.post("tracks", action=action, tracks=rows, **fields)

    def _parse_response(self, status, content, expected_status):
        assert status == expected_status, content
        return json.loads(content) if content.startswith(b"{") else content


@pytest.fixture(scope="session")
def transect(tmp_path_factory):
    """The video, its number of animals by class, and the directory of its survey with cover."""
    directory = tmp_path_factory.mktemp("transect")
    counts = write_transect_video(directory / VIDEO_NAME, frame_count=12, background_width=1000)
    run_survey(directory / VIDEO_NAME, directory / "survey", "suim")
    return directory / VIDEO_NAME, counts, directory / "survey"


@pytest.fixture
def survey_directory(transect, tmp_path):
    return shutil.copytree(transect[2], tmp_path / "survey")


@pytest.fixture
def client(survey_directory):
    with serve_review(survey_directory) as url:
        yield Client(url)
