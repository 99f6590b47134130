import pytest

from tests.helpers import write_coco_dataset
from uw_d2.annotations.label_maps import build_class_map
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError
from uw_d2.structures.types import IGNORE_INDEX


@pytest.fixture
def sample(tmp_path):
    objects = [("fish", 0, {}), ("school", 30, {"iscrowd": 1})]
    path = write_coco_dataset(tmp_path / "a.json", ["fish", "school"], [objects])
    return read_dataset(path, derive_validation=False).samples[0]


@pytest.mark.parametrize(
    ("classes", "crowd_index"),
    [(["background", "fish"], IGNORE_INDEX), (["background", "fish", "school"], 2)],
)
def test_crowd_is_ignored_only_if_its_class_is_unknown(sample, classes, crowd_index):
    assert build_class_map(sample, classes)[15, [5, 20, 35]].tolist() == [1, 0, crowd_index]


def test_instance_of_unknown_class_is_user_error(sample):
    with pytest.raises(UserError, match=r"a0\.png: has the class 'fish', expected one of .*'eel'"):
        build_class_map(sample, ["background", "eel"])
