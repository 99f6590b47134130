import cv2
import numpy as np
import pytest

from tests.helpers import (
    SHARED,
    build_image,
    build_square_shape,
    needs_real_data,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2.annotations.reader import read_dataset
from uw_d2.errors import UserError

BOX_ROW = "1 0.5 0.25 0.25 0.5"


def write_yolo_sample(directory, name="a", rows=BOX_ROW, layout="{kind}", seed=0):
    save_image(directory / layout.format(kind="images") / f"{name}.png", build_image(seed))
    return write_text(directory / layout.format(kind="labels") / f"{name}.txt", rows)


def test_boxes_polygons_and_scores_are_read(tmp_path):
    write_yolo_sample(
        tmp_path, rows=f"\ufeff{BOX_ROW}\r\n\r\n0 0 0 0.5 0 0.5 0.5 0 0.5\r\n{BOX_ROW} 0.9 \r\n"
    )
    write_text(tmp_path / "data.yaml", "names: [no, 007]")
    box, polygon, detection = read_dataset(tmp_path).samples[0].instances
    assert (box.label, box.box, box.segmentation) == ("007", (24, 0, 40, 24), None)
    assert (polygon.label, polygon.area) == ("no", 32 * 24)
    assert (detection.box, detection.description) == (box.box, "model-labelled, score 0.90")


@pytest.mark.parametrize("layout", ["{split}/{{kind}}", "{{kind}}/{split}"])
@pytest.mark.parametrize("directories", [("train", "valid"), ("north", "south")])
def test_yaml_defines_splits_despite_foreign_root_path(tmp_path, layout, directories):
    text = "path: C:\\Users\\me\\reef\nnames:\n  0: eel\n  1: fish\n"
    for seed, (split, directory) in enumerate(zip(("train", "val"), directories, strict=True)):
        write_yolo_sample(tmp_path, layout=layout.format(split=directory), seed=seed)
        text += f"{split}: ../{layout.format(split=directory).format(kind='images')}\n"
    for path in (write_text(tmp_path / "reef.yaml", text), tmp_path):
        dataset = read_dataset(path)
        assert dataset.classes == ["fish"]
        for directory, (sample,) in zip(directories, dataset.splits.values(), strict=True):
            assert directory in sample.image.parts


def test_split_directory_uses_class_names_from_parent(tmp_path):
    write_yolo_sample(tmp_path / "val")
    write_text(tmp_path / "data.yaml", "names: [eel, fish]\nval: val/images")
    for path in ("val", "val/labels"):
        assert read_dataset(tmp_path / path).classes == ["fish"]


def test_darknet_lists_define_splits(tmp_path):
    for seed, name in enumerate("ab"):
        write_yolo_sample(tmp_path, name, layout="obj_data", seed=seed)
    write_text(tmp_path / "obj.names", "eel\nfish\n")
    write_text(tmp_path / "train.txt", "data/obj_data/b.png\n")
    write_text(tmp_path / "valid.txt", "data/obj_data/a.png\n")
    assert [sample.image.stem for sample in read_dataset(tmp_path).samples] == ["b", "a"]


@pytest.mark.parametrize(
    ("class_file", "image_count"), [("data.yaml", 3), ("labels/classes.txt", 2)]
)
def test_image_without_label_file_is_negative_only_with_yaml(tmp_path, class_file, image_count):
    write_yolo_sample(tmp_path)
    write_yolo_sample(tmp_path, "empty", "")
    write_yolo_sample(tmp_path, "none").unlink()
    write_text(tmp_path / class_file, "names:\n- eel\n- fish")
    assert len(read_dataset(tmp_path, derive_validation=False).samples) == image_count


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("2 0.5 0.5 0.1 0.1", "class 2"),
        ("0 10 10 20 20", r"normalized to \[0, 1\], got 10 to 20"),
        ("0 0,5 0,5 0,1 0,1", "expected numbers"),
        ("0 0.5 0.5", "a box or a polygon"),
        ("0 0.5 0.5 nan 0.1", "not a number"),
    ],
)
def test_invalid_row_is_reported(tmp_path, row, message):
    write_yolo_sample(tmp_path, rows=f"{BOX_ROW}\n{row}")
    write_text(tmp_path / "classes.txt", "eel\nfish")
    with pytest.raises(UserError, match=rf"a\.txt: .*{message}"):
        read_dataset(tmp_path)


def test_text_files_next_to_labelme_files_are_skipped(tmp_path):
    for name, text in {"a": BOX_ROW, "b": "Taken at dusk."}.items():
        write_labelme_sample(tmp_path / name, [build_square_shape()])
        write_text(tmp_path / f"{name}.txt", text)
    assert read_dataset(tmp_path, derive_validation=False).formats == ("LabelMe",)


@needs_real_data
def test_real_trashcan_export_is_read():
    directory = SHARED / "as-saved/trashcan-yolo"
    for name, samples in read_dataset(directory).splits.items():
        files = (directory / name / "labels").iterdir()
        expected_counts = {file.stem: len(file.read_text().splitlines()) for file in files}
        assert {sample.image.stem: len(sample.instances) for sample in samples} == expected_counts


def read_instances(directory, rows, config="names: [eel, fish]"):
    write_yolo_sample(directory, rows="\n".join(rows))
    write_text(directory / "data.yaml", config)
    return read_dataset(directory).samples[0].instances


@pytest.mark.parametrize("geometry", [BOX_ROW, "1 0.1 0.1 0.5 0.2 0.6 0.5 0.4 0.7 0.2 0.6"])
@pytest.mark.parametrize("track_id", ["0", "1", "2", "-1", "731", "7.0"])
@pytest.mark.parametrize("score", ["", "0.87"])
def test_score_and_track_id_do_not_change_geometry(tmp_path, geometry, track_id, score):
    (expected,) = read_instances(tmp_path, [geometry])
    (actual,) = read_instances(tmp_path, [f"{geometry} {score} {track_id}"])
    assert (actual.box, actual.segmentation) == (expected.box, expected.segmentation)
    assert actual.description == (score and "model-labelled, score 0.87")


def test_track_id_before_the_box(tmp_path):
    assert read_instances(tmp_path, ["1 12 0.5 0.25 0.25 0.5"])[0].box == (24, 0, 40, 24)


@pytest.mark.parametrize(
    "rows",
    [
        ["0 0.1 0.5 0.9 0.5 0.5 1"],
        ["0 0.4 0.4 0.6 0.4 0.5 1.000000"],
        ["0 0.2 0.5 0.8 0.5 0.7 1 0.4 1"],
        ["0 0.4 0.4 0.6 0.4 0.5 1", "0 0.1 0.1 0.5 0.1 0.3 0.4"],
    ],
)
def test_vertex_on_the_bottom_edge_is_not_a_track_id(tmp_path, rows):
    instance = read_instances(tmp_path, rows)[0]
    assert instance.segmentation[0][-1] == 48


@pytest.mark.parametrize("suffix", ["", " 0.9", " 0.9 4"])
def test_oriented_boxes_have_no_mask(tmp_path, suffix):
    corners = [cv2.boxPoints(((32, 24), (30, 8), degrees)) for degrees in (0, 25, 110)]
    rows = [
        f"0 {' '.join(f'{x:g}' for x in (points / (64, 48)).flat)}{suffix}" for points in corners
    ]
    for instance, points in zip(read_instances(tmp_path, rows), corners, strict=True):
        assert instance.segmentation is None
        assert np.allclose(instance.box, [*points.min(0), *points.max(0)], atol=1e-3)
    assert all(x.segmentation for x in read_instances(tmp_path, rows, "names: [a]\ntask: segment"))


@pytest.mark.parametrize("config", ["", "\nkpt_shape: [2, 3]"])
def test_keypoints_are_not_vertices(tmp_path, config):
    (instance,) = read_instances(tmp_path, [f"{BOX_ROW} 0.4 0.1 2 0 0 0"], f"nc: 2{config}")
    assert (instance.box, instance.segmentation) == ((24, 0, 40, 24), None)


def test_angle_column_is_rejected(tmp_path):
    with pytest.raises(UserError, match=r"score in \[0, 1\] or an integer track id.*1\.57"):
        read_instances(tmp_path, [f"{BOX_ROW} 1.57"])


@pytest.mark.parametrize(("class_list", "label"), [("", "class 1"), ("eel\nfish", "fish")])
def test_yaml_with_only_a_class_count_keeps_empty_images(tmp_path, class_list, label):
    write_yolo_sample(tmp_path)
    write_yolo_sample(tmp_path, "empty").unlink()
    write_text(tmp_path / "data.yaml", "nc: 2\ntrain: images")
    if class_list:
        write_text(tmp_path / "classes.txt", class_list)
    dataset = read_dataset(tmp_path, derive_validation=False)
    assert (len(dataset.samples), dataset.classes) == (2, [label])
