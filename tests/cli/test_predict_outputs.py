"""The output files of `uw-d2 predict` for images."""

import csv
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.cli.predict_helpers import build_disc_image, write_disc_images
from tests.helpers import build_image, save_image, write_text
from tests.survey.synthetic_transects import read_table
from uw_d2.annotations.reader import read_dataset
from uw_d2.workflows.predict import image_outputs, predict_files

pytestmark = pytest.mark.usefixtures("network_calls")


def write_ground_truth(path, disc_counts, image_ids):
    images = [
        {"id": image_id, "file_name": name, "height": 360, "width": 640}
        for name, image_id in zip(disc_counts, image_ids, strict=True)
    ]
    boxes = [
        {"image_id": image_id, "category_id": 7, "bbox": [20 + 60 * index, 80, 41, 41]}
        for image_id, disc_count in zip(image_ids, disc_counts.values(), strict=True)
        for index in range(disc_count)
    ]
    annotations = [{"id": n, "area": 1681, "iscrowd": 0} | x for n, x in enumerate(boxes, 1)]
    categories = [{"id": 1, "name": "crab"}, {"id": 7, "name": "Echinus"}]
    document = {"images": images, "annotations": annotations, "categories": categories}
    return write_text(path, json.dumps(document))


def compute_box_ap(ground_truth_path, results_path):
    ground_truth = COCO(ground_truth_path)
    evaluation = COCOeval(ground_truth, ground_truth.loadRes(str(results_path)), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[1]


def test_results_list_loads_against_predictions_file(uw_d2, tmp_path):
    images = write_disc_images(tmp_path / "in", {"a.png": 1, "b.png": 0, "c.png": 3})
    assert not uw_d2("predict", "urpc", images, "-o", tmp_path / "out")[0]
    dataset = COCO(tmp_path / "out/predictions.json")
    results = dataset.loadRes(str(tmp_path / "out/coco_instances_results.json"))
    assert [len(results.imgToAnns[image_id]) for image_id in (1, 2, 3)] == [1, 0, 3]
    assert (results.annToMask(results.anns[4]) == dataset.annToMask(dataset.anns[4])).all()


def test_results_have_the_ids_of_ground_truth_in_sibling_directory(uw_d2, tmp_path):
    splits = {"train": {"1.png": 3, "2.png": 1}, "val": {"1.png": 1, "2.png": 2}}
    for (split, disc_counts), image_ids in zip(splits.items(), [(0, 5), (9, 0)], strict=True):
        write_disc_images(tmp_path / "data" / split, disc_counts)
        write_ground_truth(tmp_path / f"data/annotations/{split}.json", disc_counts, image_ids)
    write_text(tmp_path / "data/invalid.json", '{"categories": ')

    assert not uw_d2("predict", "urpc", tmp_path / "data/val", "-o", tmp_path / "val")[0]
    for path in ("data/annotations/val.json", "val/predictions.json"):
        results_path = tmp_path / "val/coco_instances_results.json"
        assert compute_box_ap(tmp_path / path, results_path) == pytest.approx(1)
    categories = COCO(tmp_path / "val/predictions.json").cats
    assert categories[7]["name"] == "echinus"
    assert len(categories.keys() - {1}) == 3

    # The ids of the two splits collide, so each gets its own list.
    assert not uw_d2("predict", "urpc", tmp_path / "data", "-o", tmp_path / "all")[0]
    for name in ("train.json", "val.json"):
        paths = tmp_path / "data/annotations" / name, tmp_path / "all/coco_results" / name
        assert compute_box_ap(*paths) == pytest.approx(1)


def test_viame_numbers_images_in_natural_order_including_unreadable_one(uw_d2, tmp_path):
    images = write_disc_images(tmp_path / "in", {f"img{n}.png": 1 for n in (1, 10, 11)})
    write_text(images / "img2.png", "not an image")
    arguments = *sorted(images.iterdir()), "--format", "viame", "-o", tmp_path / "out"
    assert "img2.png" in uw_d2("predict", "urpc", *arguments)[0]
    _, *rows = csv.reader((tmp_path / "out/viame/photos.csv").read_text().splitlines())
    expected = [["img1.png", "0"], ["img10.png", "2"], ["img11.png", "3"]]
    assert [row[1:3] for row in rows] == expected


def test_viame_output_reads_back_as_dataset(uw_d2, tmp_path):
    disc_counts = {"img2.png": 2, "img10.png": 3}
    images = write_disc_images(tmp_path / "in", disc_counts)
    assert not uw_d2("predict", "urpc", images, "--format", "viame", "-o", tmp_path / "out")[0]
    samples = read_dataset(tmp_path / "out/viame", derive_validation=False).samples
    assert {sample.image.name: len(sample.instances) for sample in samples} == disc_counts


@pytest.mark.parametrize("model", ["urpc", "suim"])
def test_oddly_shaped_images_do_not_stop_batch(uw_d2, tmp_path, model):
    sizes = {"a.png": (8, 100_000), "b.png": (70_000, 1), "c.png": (1, 1), "d.png": (48, 64)}
    for name, size in sizes.items():
        save_image(tmp_path / "in" / name, np.full((*size, 3), 100, np.uint8))
    save_image(tmp_path / "in/panorama.png", np.zeros((700, 5000), np.uint8))
    message, _ = uw_d2("predict", model, tmp_path / "in", "-o", tmp_path / "out")
    assert "panorama.png" in message
    assert "--scale" in message
    (table_path,) = (tmp_path / "out").glob("*.csv")
    assert [row["image"] for row in read_table(table_path)] == list(sizes)
    assert Image.open(tmp_path / "out/overlays/a.jpg").size == (65_500, 5)


def test_transparent_pixels_are_in_no_denominator(uw_d2, tmp_path):
    rgba = np.zeros((120, 320, 4), np.uint8)
    rgba[:, :40, 0] = rgba[:, 40:160, 1] = rgba[:, 160:, 2] = rgba[:, :160, 3] = 255
    save_image(tmp_path / "in/half.png", rgba)
    save_image(tmp_path / "in/none.png", rgba * np.uint8([1, 1, 1, 0]))
    _, stdout = uw_d2("predict", "suim", tmp_path / "in", "-o", tmp_path / "out")
    half, none = read_table(tmp_path / "out/cover.csv")
    cover = [float(half[f"{name} percent"]) for name in ("water", "diver", "plant")]
    assert cover == pytest.approx([25, 75, 0], abs=0.7)
    assert (half["valid_fraction"], none["water percent"]) == ("0.5", "")
    assert f"{cover[1]:.1f}% diver" in stdout


def test_labelme_regions_of_large_image_are_in_its_coordinates(uw_d2, tmp_path, monkeypatch):
    monkeypatch.setattr(image_outputs, "_MAX_TRACED_PIXELS", 360 * 640 // 4)
    image = save_image(tmp_path / "a.png", build_disc_image(1, channel=1))
    assert not uw_d2("predict", "suim", image, "--format", "labelme", "-o", tmp_path / "out")[0]
    (sample,) = read_dataset(tmp_path / "out/labelme", derive_validation=False).samples
    (disc,) = (instance for instance in sample.instances if instance.label == "diver")
    assert disc.box == pytest.approx((20, 80, 61, 121), abs=4)


def test_scale_threshold_device_and_skipped_files_are_stated(tmp_path, capsys):
    save_image(tmp_path / "in/a.png", build_disc_image(2))
    for name in ("a.CR2", "b.cr2", "notes.txt"):
        write_text(tmp_path / "in" / name, "")
    predict_files("urpc", [tmp_path / "in"], tmp_path / "out", threshold=0.25, scale=0.5)
    stderr = capsys.readouterr().err
    assert "2 .cr2, 1 .txt" in stderr
    assert "Running on cpu" in stderr
    (row,) = read_table(tmp_path / "out/counts.csv")
    keys = "echinus count", "scale", "scale_reason", "echinus threshold"
    assert [row[key] for key in keys] == ["2", "0.5", "requested", "0.25"]


def test_viame_format_is_rejected_for_semantic_model(uw_d2, tmp_path):
    image = save_image(tmp_path / "a.png", build_image())
    message, _ = uw_d2("predict", "suim", image, "--format", "viame", "-o", tmp_path / "out")
    assert "suim is a semantic model" in message
    assert not (tmp_path / "out").exists()
