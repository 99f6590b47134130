import shutil

import pytest

from tests.helpers import build_square_shape, write_labelme_sample
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError


def write_and_split(directory, names, seeds=None, labels=None):
    for index, name in enumerate(names):
        label = labels[index] if labels else "fish"
        write_labelme_sample(
            directory / name, [build_square_shape(label)], seeds[index] if seeds else index
        )
    splits = read_dataset(directory).splits
    return [
        {sample.source.relative_to(directory).with_suffix("").as_posix() for sample in splits[name]}
        for name in ("train", "val")
    ]


@pytest.mark.parametrize("pattern", ["dive{}/{}", "vid{}_frame{:04d}"])
def test_dive_or_video_is_in_one_split(tmp_path, pattern):
    dive_by_name = {pattern.format(dive, frame): dive for dive in range(7) for frame in range(5)}
    train, val = write_and_split(tmp_path, list(dive_by_name))
    assert not {dive_by_name[name] for name in train} & {dive_by_name[name] for name in val}
    assert len(train) + len(val) == 35
    assert 0.1 <= len(val) / 35 <= 0.35


def test_single_video_is_split_into_blocks_of_frames(tmp_path):
    _, val = write_and_split(tmp_path, [f"frame{index:03d}" for index in range(64)])
    is_val = [f"frame{index:03d}" in val for index in range(64)]
    assert 0 < sum(is_val) <= 24
    assert all(len(set(is_val[start : start + 8])) == 1 for start in range(0, 64, 8))


def test_renamed_duplicates_are_in_same_split(tmp_path):
    names = [first + second for first in "abcdefghijklmnopqrst" for second in "xy"]
    _, val = write_and_split(tmp_path, names, seeds=[index // 2 for index in range(40)])
    assert val == {name[0] + second for name in val for second in "xy"}


def test_adding_images_or_moving_dataset_keeps_assignments(tmp_path):
    names = [first + second for first in "abcdefgh" for second in "abcdefgh"]
    _, before = write_and_split(tmp_path / "first", names[:-3])
    shutil.move(tmp_path / "first", tmp_path / "second")
    _, after = write_and_split(tmp_path / "second", names)
    assert after - set(names[-3:]) == before


def test_directory_per_class_keeps_every_class_in_train(tmp_path):
    labels = [label for label in ("crab", "eel", "fish", "ray") for _ in range(10)]
    train, _ = write_and_split(
        tmp_path, [f"{label}/{index}" for index, label in enumerate(labels)], labels=labels
    )
    assert {name.partition("/")[0] for name in train} == set(labels)


def test_split_directories_are_recognized_by_common_names(tmp_path):
    assert write_and_split(tmp_path, ["Training/a", "valid/b", "test/c"]) == [
        {"Training/a"},
        {"valid/b"},
    ]


def test_image_outside_existing_splits_is_an_error(tmp_path):
    with pytest.raises(UserError, match=r"stray\.png"):
        write_and_split(tmp_path, ["train/a", "val/b", "stray"])


def test_roboflow_copies_of_video_are_in_one_split(tmp_path):
    names = [
        f"vid{video}_{index}_jpg.rf.{video * 31 + index:x}f{index}9"
        for video in range(7)
        for index in range(5)
    ]
    train, val = write_and_split(tmp_path, names)
    assert not {name[:4] for name in train} & {name[:4] for name in val}
