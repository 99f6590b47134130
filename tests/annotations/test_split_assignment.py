from pathlib import PureWindowsPath

import pytest

from tests.annotations.layouts import read_layout, write_coco_file, write_images
from tests.helpers import write_text
from uw_d2.annotations.dataset_yaml import DatasetYaml
from uw_d2.annotations.reader import inspect_dataset
from uw_d2.errors import UserError

ROW = "0 0.5 0.5 0.25 0.25"
XML = (
    "<annotation><object><name>fish</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax>"
    "<ymax>9</ymax></bndbox></object></annotation>"
)


def write_files(root, texts):
    for name, text in texts.items():
        write_text(root / name, text)


def write_labelme(root, *stems):
    write_images(root, *(f"{stem}.jpg" for stem in stems))
    write_files(root, {f"{stem}.json": '{"shapes": []}' for stem in stems})


def write_yolo(root, *stems):
    write_images(root, *(f"{stem}.jpg" for stem in stems))
    write_files(root, {f"{stem.replace('images/', 'labels/')}.txt": ROW for stem in stems})


def write_voc(root, *stems):
    write_images(root, *(f"JPEGImages/{stem}.jpg" for stem in stems))
    write_files(root, {f"Annotations/{stem}.xml": XML for stem in stems})


def read_stems(path):
    """Return the concatenated image stems of each split."""
    dataset, diagnostics = inspect_dataset(path)
    assert not diagnostics.errors
    return {
        name: "".join(sorted(sample.source.stem for sample in samples))
        for name, samples in dataset.splits.items()
    }


ABC = {"train": "a", "val": "b", "test": "c"}


@pytest.mark.parametrize(
    "directories",
    [
        "fish_train fish_val fish_test",
        "train-2021 Valid-2021 test-A",
        "ReefTrain ReefValidation ReefTest",
        "1_training 2_validation 3_testing",
        "train_v2/dive_test val_v2/train test_v2",
        "trainval/train trainval/val TEST",
        "training/train training/val training/test",
        "train_test_split/train train_test_split/val train_test_split/test",
        "reef reef_val reef_test",
        "train_val val test",
        "fishtrain fishval fishtest",
        "train validate holdout",
        "reef_train reef_dev reef_test",
        "train eval test",
        "train val eval",
        "train/train train/val test",
    ],
)
def test_directory_names_define_splits(tmp_path, directories):
    write_labelme(tmp_path, *map("{}/{}".format, directories.split(), "abc"))
    assert read_stems(tmp_path) == ABC


@pytest.mark.parametrize(
    "directories", ["dive1 pool_test", "empty valid", "contest interval", "larval strain"]
)
def test_incidental_words_define_no_split(tmp_path, directories):
    write_labelme(tmp_path, *map("{}/{}".format, directories.split(), "ab"))
    dataset, diagnostics = inspect_dataset(tmp_path)
    assert (len(dataset.splits["train"]), dataset.is_split) == (2, False)
    assert len(diagnostics.warnings) == ("pool_test" in directories)


def test_unknown_held_out_directory_is_not_trained_on(tmp_path):
    write_labelme(tmp_path, "fish_train/a", "fish_eval/b", "fish_eval/c")
    with pytest.raises(UserError, match=r"fish_eval/b\.jpg and 1 more.*in no split"):
        read_layout(tmp_path)


@pytest.mark.parametrize(
    "files",
    [
        {"train.txt": "a", "val.txt": "b.jpg\r\n\r\n", "test.txt": "\ufeffC:\\reef\\valid\\c.jpg"},
        {f"splits/{split}_list.txt": f"{stem}.jpg {stem}.png" for split, stem in ABC.items()},
        {f"reef_{split}.txt": stem for split, stem in ABC.items()},
        {f"{split}.csv": f"ID,labels\nvalid/{stem},1" for split, stem in ABC.items()},
        {f"{split}.csv": f'"";"depth";"file"\n1;1,5;"{stem}.jpg"' for split, stem in ABC.items()},
        {f"{split}.json": f'["{stem}.jpg"]' for split, stem in ABC.items()},
        {"metadata.csv": "Reef survey\nset,image\nTrain,a.jpg\nValidation,b.jpg\nTest,c.jpg"},
        {"meta/split.tsv": "a\ttrain\nb\tvalid\nc\ttest"},
        {"splits.json": '{"seed": 1, "train": ["a"], "val": ["b"], "test": ["c"]}'},
        {"val.txt": "b", "test.txt": "c"},
        {"trainval.txt": "a\nb", "val.txt": "b", "test.txt": "c"},
        {"train.txt": "a\nb\nc", "val.txt": "b", "test.txt": "c", "train_log.txt": "epoch 1"},
        {"train.lst": '"C:\\reef\\a.jpg"', "dev.lst": "'b.jpg',", "test.lst": "c_mask.png"},
        {f"reef{split}.txt": stem for split, stem in ABC.items()},
        {f"{split}.json": f'[{{"image": "{stem}.jpg"}}]' for split, stem in ABC.items()},
        {f"{split}.jsonl": f'{{"image": "{stem}.jpg"}}' for split, stem in ABC.items()},
        {"split.txt": "a.jpg train\nb.jpg dev\nc.jpg test"},
        {"split.json": '{"a.jpg": "train", "b.jpg": "val", "c.jpg": "test"}'},
        {"meta.json": '{"splits": {"train": ["a"], "val": ["b"], "test": [{"x": "c.jpg"}]}}'},
        {"meta.jsonl": "\n".join(f'{{"file": "{y}", "set": "{x}"}}' for x, y in ABC.items())},
        {"splits.yaml": "train: [a]\nval: [b]\ntest: [c]"},
        {"meta.csv": "file,is_valid,is_test\na,False,0\nb,True,0\nc,False,1"},
        {"meta.csv": "file,set\na,train_set\nb,val_set\nc,test_set"},
        {"meta.csv": "train,val,test\na.jpg,b.jpg,c.jpg"},
        {"obj.data": "train = data/x.txt\nvalid = y.txt\ntest = z.txt"}
        | {"x.txt": "a", "y.txt": "b", "z.txt": "c"},
    ],
)
def test_lists_and_tables_define_splits_for_any_format(tmp_path, files):
    write_labelme(tmp_path, "empty/a", "valid/b", "valid/c")
    write_files(tmp_path, files)
    assert read_stems(tmp_path) == ABC


def test_row_index_is_not_mistaken_for_numeric_names(tmp_path):
    write_labelme(tmp_path, *"0123")
    write_files(tmp_path, {"train.csv": ",id,y\n0,3,1\n1,2,0", "test.csv": ",id,y\n0,1,0\n1,0,1"})
    assert read_stems(tmp_path) == {"train": "23", "test": "01"}


@pytest.mark.parametrize("directory", ["ImageSets/Main", "ImageSets"])
def test_cvat_image_sets_with_subdirectories(tmp_path, directory):
    write_voc(tmp_path, "dive1/f", "dive2/f", "dive2/day 2/f")
    lists = {"Train": "dive1/f", "Validation": "dive2/f", "Test": "dive2/day 2/f"}
    lists |= {"fish_Train": "dive2/f -1", "fish_Test": "dive1/f  1"}
    write_files(tmp_path / directory, {f"{name}.txt": text for name, text in lists.items()})
    assert read_layout(tmp_path, tmp_path / "JPEGImages") == {
        "train": "dive1/f.jpg",
        "val": "dive2/f.jpg",
        "test": "dive2/day 2/f.jpg",
    }


def test_image_sets_apply_only_to_their_own_year(tmp_path):
    for year, train, val in (("VOC2007", "a", "b"), ("VOC2012", "b", "a")):
        write_voc(tmp_path / year, "a", "b")
        write_files(tmp_path / year / "ImageSets/Main", {"train.txt": train, "val.txt": val})
    assert read_layout(tmp_path)["val"] == "VOC2007/JPEGImages/b.jpg VOC2012/JPEGImages/a.jpg"
    assert read_stems(tmp_path / "VOC2012/Annotations") == {"train": "b", "val": "a"}


@pytest.mark.parametrize("keys", ["Train Validation Test", "train validation test"])
@pytest.mark.parametrize("prefix", ["./", "data/", "/content/reef/"])
def test_yaml_lists_define_splits(tmp_path, keys, prefix):
    write_yolo(tmp_path, "images/x/a", "images/y/b", "images/y/c", "images/y/a")
    text = "path: .\nnames: [fish]\n"
    for index, (key, name) in enumerate(zip(keys.split(), ("x/a", "y/b", "y/c"), strict=True)):
        write_text(tmp_path / f"list{index}.txt", f"{prefix}images/{name}.jpg\n")
        text += f"{key}: list{index}.txt\n"
    assert read_stems(write_text(tmp_path / "data.yaml", text)) == read_stems(tmp_path) == ABC


def test_list_entries_are_relative_to_their_list(tmp_path):
    write_yolo(tmp_path, "north/images/a", "south/images/a")
    write_files(tmp_path, {f"{x}/list.txt": "./images/a.jpg" for x in ("north", "south")})
    write_text(tmp_path / "data.yaml", "names: [fish]\ntrain: north/list.txt\nval: south/list.txt")
    assert read_layout(tmp_path) == {"train": "north/images/a.jpg", "val": "south/images/a.jpg"}


@pytest.mark.parametrize(
    ("yaml_name", "root"),
    [
        ("data.yaml", "reef"),
        ("cfg/a.yaml", "../reef"),
        ("cfg/a.yaml", "{}/reef"),
        ("a.yml", "C:/reef"),
    ],
)
def test_yaml_path_key_locates_the_dataset(tmp_path, yaml_name, root):
    write_yolo(tmp_path / "reef", "images/x/a", "images/y/b", "images/z/c")
    text = "names: [fish]\ntrain: images/x\nval: [images/y]\ntest: images/z"
    path = write_text(tmp_path / yaml_name, f"path: {root.format(tmp_path)}\n{text}")
    assert read_stems(path) == read_stems(tmp_path) == ABC
    assert inspect_dataset(path)[0].classes == inspect_dataset(tmp_path)[0].classes == ["fish"]


def test_yaml_with_absolute_directories_and_lists(tmp_path):
    write_yolo(tmp_path, "x/images/a", "y/images/b", "z/images/c", "other/images/d")
    write_text(tmp_path / "cfg/c.txt", f"{tmp_path}/z/images/c.jpg")
    text = f"names: [fish]\ntrain: {tmp_path}/x/images\nval: ../y/images\ntest: c.txt"
    assert read_stems(write_text(tmp_path / "cfg/a.yaml", text)) == ABC


def test_yaml_val_equal_to_train_is_no_split(tmp_path):
    write_yolo(tmp_path, "images/a", "images/b")
    write_text(tmp_path / "a.yaml", "names: [x]\ntrain: images\nval: images\ntest: ../test/images")
    assert read_stems(tmp_path) == {"train": "ab"}


def test_cvat_tasks_in_split_directories_keep_those_splits(tmp_path):
    for split, stem in ABC.items():
        write_yolo(tmp_path / split, f"obj_train_data/{stem}")
        files = {"obj.names": "fish", "train.txt": f"data/obj_train_data/{stem}.jpg"}
        write_files(tmp_path / split, files)
    assert read_stems(tmp_path) == ABC


def test_label_files_named_after_a_split_are_not_lists(tmp_path):
    write_yolo(tmp_path, "images/0", "images/test", "images/train_1", "images/val_1")
    assert list(read_stems(tmp_path)) == ["train"]


def test_single_coco_file_takes_splits_from_image_directories(tmp_path):
    names = [f"images/{split}/{stem}.jpg" for split, stem in ABC.items()]
    write_images(tmp_path, *names)
    assert read_stems(write_coco_file(tmp_path / "all.json", names)) == read_stems(tmp_path) == ABC


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"0/train.txt": "x/a", "0/val.txt": "y/a", "1/train.txt": "y/a", "1/val.txt": "x/a"},
            "disagree",
        ),
        ({"train.txt": "a", "val.txt": "a"}, "'a' is ambiguous"),
        ({"train.txt": "b", "test.txt": "c"}, r"test\.txt: none of its entries"),
        ({"train.txt": "x/a", "val.txt": "b"}, r"val\.txt: none of its entries"),
    ],
)
def test_inconsistent_lists_are_errors(tmp_path, files, message):
    write_labelme(tmp_path, "x/a", "y/a")
    write_files(tmp_path, files)
    with pytest.raises(UserError, match=message):
        read_layout(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "entry"), [("dive{}/{}", "dive{}"), ("frames/GX0{}_{}", "videos/GX0{}.MP4")]
)
def test_table_of_dives_or_videos_defines_splits(tmp_path, pattern, entry):
    stems = {dive: [pattern.format(dive, frame) for frame in range(2)] for dive in (1, 11)}
    write_labelme(tmp_path, *stems[1], *stems[11])
    write_text(
        tmp_path / "dives.csv", f"name,split\n{entry.format(1)},val\n{entry.format(11)},train"
    )
    assert read_layout(tmp_path) == {
        split: " ".join(f"{stem}.jpg" for stem in stems[dive])
        for split, dive in (("train", 11), ("val", 1))
    }


def test_entry_without_an_image_is_reported(tmp_path):
    write_labelme(tmp_path, "a", "b", "c")
    write_text(tmp_path / "val.csv", "name\nb\ncc")
    (warning,) = inspect_dataset(tmp_path)[1].warnings
    assert "1 of its entries, such as 'cc'" in warning


def test_yaml_selects_among_directories_of_one_split(tmp_path):
    write_yolo(tmp_path, "images/train/a", "images/val_v2/b", "images/val/d", "images/test/c")
    write_text(tmp_path / "a.yaml", "names: [x]\ntrain: images/train\nval: images/val_v2")
    assert read_stems(tmp_path) == ABC


def test_copied_dataset_ignores_the_original_that_its_lists_name(tmp_path):
    for name in ("original", "copy"):
        write_yolo(tmp_path / name, "images/train/a")
    write_text(tmp_path / "copy/train.txt", f"{tmp_path}/original/images/train/a.jpg\n/b.jpg")
    path = write_text(tmp_path / "copy/a.yaml", "names: [x]\ntrain: train.txt")
    assert read_layout(path, tmp_path) == {"train": "copy/images/train/a.jpg"}


@pytest.mark.parametrize(
    "files",
    [
        {"stats.csv": "split,count\ntrain,2\nval,1"},
        {"stats.csv": "train,val\n2,1"},
        {"run/train.txt": "epoch 1 loss 0.3", "run/val.txt": "epoch 1 AP 0.3"},
        {"log.jsonl": '{"mode": "train", "iter": 1}\n{"mode": "val", "iter": 2}'},
        {"info.json": '{"images": "train", "name": "reef"}'},
        {"quality.csv": "file,is_valid\n01,1\n02,1\n03,0"},
    ],
)
def test_logs_and_statistics_define_no_split(tmp_path, files):
    write_labelme(tmp_path, "images/01", "images/02", "images/03")
    write_files(tmp_path, files)
    assert read_stems(tmp_path) == {"train": "010203"}


def test_list_entries_may_have_lost_their_leading_zeros(tmp_path):
    write_labelme(tmp_path, "001", "002", "100")
    write_text(tmp_path / "splits.json", '{"train": [1, 100], "val": [2]}')
    assert read_stems(tmp_path) == {"train": "001100", "val": "002"}


def test_image_names_define_splits_only_with_a_common_pattern(tmp_path):
    write_labelme(tmp_path, "x/train_1", "x/test_1", "y/diver_training_1", "y/tank_test_1")
    assert read_stems(tmp_path / "x") == {"train": "train_1", "test": "test_1"}
    assert list(read_stems(tmp_path / "y")) == ["train"]


def test_coco_file_names_are_parsed_with_their_siblings(tmp_path):
    for name, stem in zip(("fishtrain", "fishval", "fishtest"), "abc", strict=True):
        write_images(tmp_path, f"images/{stem}.jpg")
        write_coco_file(tmp_path / f"{name}.json", [f"{stem}.jpg"])
    assert read_stems(tmp_path) == ABC


def test_cvat_task_subsets_define_splits(tmp_path):
    for subset, stem in ABC.items():
        write_images(tmp_path, f"task_{stem}/images/{stem}.jpg")
        meta = f"<meta><task><subset>{subset.title()}</subset></task></meta>"
        text = f'<annotations>{meta}<image name="{stem}.jpg"/></annotations>'
        write_text(tmp_path / f"task_{stem}/annotations.xml", text)
    assert read_stems(tmp_path) == ABC


def test_viame_tables_may_share_an_image_directory(tmp_path):
    write_images(tmp_path, *(f"images/{stem}.jpg" for stem in "abcd"))
    for index, (split, stem) in enumerate(ABC.items()):
        row = f"1,{stem}.jpg,{index},1,1,9,9,1,-1,fish,1"
        write_text(tmp_path / f"{split}.csv", f"# 1: Detection or Track-id\n{row}\n")
    assert read_stems(tmp_path) == ABC


def test_yaml_without_classes_defines_splits(tmp_path):
    write_yolo(tmp_path, "images/x/a", "images/y/b", "images/z/c")
    write_text(tmp_path / "a.yaml", "train: images/x\nval: images/y\ntest: images/z")
    assert read_stems(tmp_path) == ABC


def test_spreadsheet_of_splits_is_reported(tmp_path):
    write_labelme(tmp_path, "a")
    write_text(tmp_path / "splits.xlsx", "")
    (warning,) = inspect_dataset(tmp_path)[1].warnings
    assert "save it as CSV" in warning


def test_yaml_scope_with_windows_drives():
    def get_scope(*paths):
        split_paths = {"train": list(map(PureWindowsPath, paths))}
        root = PureWindowsPath("C:/cfg")
        return DatasetYaml(root / "a.yaml", {}, root, split_paths, []).scope

    assert get_scope("D:/reef/x", "D:/reef/y") == PureWindowsPath("D:/reef")
    with pytest.raises(UserError, match="on D: and E:"):
        get_scope("D:/reef/x", "E:/reef/y")
