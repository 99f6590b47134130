import shutil

import numpy as np
import pytest

from tests.survey.synthetic_transects import decode_video, read_table, write_transect_video
from uw_d2.errors import UserError
from uw_d2.media.image_io import decode_image
from uw_d2.survey import tracking
from uw_d2.survey.manifest import open_survey
from uw_d2.survey.results import write_results
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


@pytest.fixture
def output_directory(model_calls, tmp_path):
    write_transect_video(tmp_path / "drive/a.mp4", frame_count=6, background_width=800)
    survey("urpc", [tmp_path / "drive/a.mp4"], tmp_path / "drive/out", Settings(start=0.2))
    return tmp_path / "drive/out"


def test_results_are_rebuilt_without_footage_stores_or_tracker(output_directory, monkeypatch):
    paths = [*output_directory.glob("*.csv"), output_directory / "report.html"]
    expected = [path.read_bytes() for path in paths]
    for path in (*paths, output_directory.parent / "a.mp4"):
        path.unlink()
    shutil.rmtree(output_directory / "journals")
    monkeypatch.delattr(tracking, "Tracker")
    write_results(output_directory)
    assert [path.read_bytes() for path in paths] == expected


def test_index_matches_tables_with_and_without_manifest(output_directory):
    detections = read_table(output_directory / "detections.csv")
    individuals = read_table(output_directory / "individuals.csv")
    for has_manifest in (True, False):
        opened = open_survey(output_directory)
        (deployment,) = opened.deployments
        index = deployment.index
        assert opened.has_manifest == has_manifest
        assert index.individual_ids.tolist() == [int(row["individual"] or 0) for row in detections]
        assert index.frame_numbers[index.frame_indices].tolist() == [
            int(row["frame"]) for row in detections
        ]
        assert [(item.label, item.first_number) for item in index.individuals.values()] == [
            (row["class"], int(row["frame"])) for row in individuals
        ]
        individual = next(item for item in index.individuals.values() if item.has_thumbnail)
        thumbnail = decode_image(deployment.read_thumbnail(individual.id))
        assert opened.instance_classes[thumbnail.mean((0, 1)).argmax()] == individual.label
        for name in ("survey.json", "videos/a/index.npz"):
            (output_directory / name).unlink(missing_ok=True)


def test_frames_are_read_from_moved_but_not_from_changed_footage(output_directory, tmp_path):
    drive = output_directory.parent.rename(tmp_path / "moved")
    actual = open_survey(drive / "out").deployments[0].read_frame(3)
    errors = [np.abs(actual - image.astype(int)).mean() for image in decode_video(drive / "a.mp4")]
    assert np.argmin(errors) == 3
    write_transect_video(drive / "a.mp4", seed=1, frame_count=6)
    with pytest.raises(UserError, match="has changed"):
        open_survey(drive / "out").deployments[0].read_frame(3)
