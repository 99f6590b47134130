import numpy as np
import pytest

from tests.survey.synthetic_transects import write_transect_video
from uw_d2.errors import UserError
from uw_d2.survey.settings import Settings
from uw_d2.workflows.survey import survey


@pytest.mark.parametrize(
    "ignore", [[(0, 0, 320, 360)], [[0, 0, 320, 360]], np.array([[0, 0, 320, 360]])]
)
def test_ignore_as_list_or_array_is_equivalent_to_tuple(model_calls, tmp_path, ignore):
    inputs, output_directory = [tmp_path / "in"], tmp_path / "out"
    for seed in range(2):
        write_transect_video(tmp_path / f"in/{seed}.mp4", seed, frame_count=2, background_width=800)
    actual = survey("urpc", inputs, output_directory, Settings(ignore=ignore))
    assert {row["video"] for row in actual.rows} == {"0.mp4", "1.mp4"}
    model_calls.clear()
    assert actual == survey("urpc", inputs, output_directory, Settings(ignore=((0, 0, 320, 360),)))
    assert not model_calls


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"rate": 0}, "--rate .* got 0"),
        ({"start": 3, "end": 2}, "got --start 3 and --end 2"),
        ({"pixel_size": -1}, "--pixel-size .* got -1"),
        ({"boundary": (0, 0, 1)}, "--boundary"),
        ({"boundary": (0, 0, 1, 1, 1, 0, 0, 1)}, "--boundary .* in order"),
        ({"review": 1001}, "--review .* got 1001"),
        ({"ignore": [(5, 0, 1, 1)]}, r"--ignore .* got \(5, 0, 1, 1\)"),
        ({"ignore": [(0, 0, 1)]}, r"--ignore .* got \(0, 0, 1\)"),
        ({"ignore": [0, 0, 1, 0.1]}, "--ignore .* for each region"),
    ],
)
def test_invalid_value_is_reported_with_its_option(parameters, message):
    with pytest.raises(UserError, match=message):
        Settings(**parameters)
