import csv
import json
import shutil
from itertools import islice

import numpy as np
import pytest
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import (
    DatasetCatalog,
    DatasetMapper,
    MetadataCatalog,
    build_detection_test_loader,
)
from detectron2.evaluation import SemSegEvaluator, inference_on_dataset
from detectron2.modeling import build_model
from PIL import Image

from tests.helpers import (
    SMALL_IMAGES,
    build_patch_image,
    build_square_shape,
    save_image,
    write_labelme_sample,
    write_text,
)
from uw_d2 import Trainer, UserError, get_config, load_model, read_image, register_dataset
from uw_d2.annotations.reader import read_dataset
from uw_d2.cli.metrics_output import print_metrics
from uw_d2.config.loading import set_classes
from uw_d2.data.catalog import register_split
from uw_d2.data.dataset_mapper import UnderwaterMapper, convert_image_to_tensor
from uw_d2.data.samplers import build_mask_sampler
from uw_d2.engine.distillation import Teacher
from uw_d2.evaluation.sem_seg_evaluation import compute_sem_seg_metrics
from uw_d2.media.resize import resize_image
from uw_d2.modeling.meta_arch.semantic_seg import TEACHER_LOGITS
from uw_d2.workflows.evaluate import evaluate_model
from uw_d2.workflows.survey import survey
from uw_d2.workflows.train import train_model


def load_labels_and_predictions(run, data):
    model, image_paths = load_model(run), sorted((data / "val/images").iterdir())
    true = np.array([Image.open(data / "val/masks" / entry.name) for entry in image_paths])
    predicted = np.array([model(read_image(entry)).indices for entry in image_paths])
    return true[true != 255], predicted[true != 255]


def compute_mean_iou(true, predicted):
    pairs = [(true == n, predicted == n) for n in np.unique(true)]
    return 100 * np.mean([(a & b).sum() / (a | b).sum() for a, b in pairs])


def test_masks_train_the_default_model_and_metrics_match_numpy(semantic):
    run, trained, data = semantic
    true, predicted = load_labels_and_predictions(run, data)
    scores = evaluate_model(run, data)["sem_seg"]
    assert scores["mIoU"] == pytest.approx(compute_mean_iou(true, predicted))
    assert scores["OA"] == pytest.approx(100 * np.mean(true == predicted))
    assert scores["F1-sand"] == pytest.approx(200 / (1 + 100 / scores["IoU-sand"]))
    assert trained["sem_seg"]["mIoU"] == pytest.approx(scores["mIoU"], abs=0.1)
    assert scores["mIoU"] > 70
    merged = evaluate_model(run, data, merges={"Weed": "water"})["sem_seg"]
    assert merged["mIoU"] == pytest.approx(compute_mean_iou(true % 2, predicted % 2))


def test_sem_seg_evaluator_gives_the_same_miou(semantic):
    run, trained, data = semantic
    register_dataset("stock", data)
    cfg = get_config(run / "config.yaml")
    model = build_model(cfg)
    DetectionCheckpointer(model).load(str(run / "model_final.pth"))
    loader = build_detection_test_loader(cfg, "stock_val")
    scores = inference_on_dataset(model, loader, SemSegEvaluator("stock_val", distributed=False))
    assert scores["sem_seg"]["mIoU"] == pytest.approx(trained["sem_seg"]["mIoU"], abs=0.2)


def test_mappers_read_palette_indices_and_ignore_rotated_corners(semantic):
    register_dataset("mapped", semantic[2])
    record = DatasetCatalog.get("mapped_train")[0]
    rotated = ["INPUT.ROTATION.PROBABILITY", 1, "INPUT.ROTATION.DEGREES", [45]]
    cfg = get_config("semantic_realtime", [*rotated, "INPUT.WINDOW.SIZE", 0])
    for mapper in (DatasetMapper, UnderwaterMapper):
        labels = mapper(cfg, True)(record)["sem_seg"]
        assert labels.unique().tolist() == [0, 1, 2, 255]
    assert labels[0, 0] == labels[-1, -1] == 255


@pytest.mark.parametrize(
    ("value", "cause"), [(255, "only 0 and 255"), (2, r"\b2\b"), (3, r"\b3\b"), (200, "200")]
)
def test_registered_masks_with_invalid_values_are_refused(tmp_path, value, cause):
    rgb, indices = build_patch_image(0)
    record = {"file_name": str(save_image(tmp_path / "a.png", rgb)), "height": 120, "width": 160}
    record["sem_seg_file_name"] = str(
        save_image(tmp_path / "m.png", (indices > 0) * np.uint8(value))
    )
    DatasetCatalog.register(name := f"odd{value}", lambda: [record])
    MetadataCatalog.get(name).set(stuff_classes=["water", "fish"], ignore_label=255)
    cfg = get_config("semantic_realtime", ["DATASETS.TRAIN", [name], "DATASETS.TEST", []])
    with pytest.raises(UserError, match=cause):
        Trainer(cfg)


def test_class_without_ground_truth_has_zero_iou_and_absent_class_is_excluded():
    scores = compute_sem_seg_metrics(np.array([[3, 1, 0], [0, 0, 0], [0, 0, 0]]), "abc")
    assert (scores["IoU-a"], scores["IoU-b"], scores["mIoU"]) == (75, 0, 37.5)


def test_polygons_train_a_semantic_model(seabed, tmp_path):
    overrides = [*SMALL_IMAGES, "SOLVER.MAX_ITER", 2]
    results = train_model(seabed, tmp_path / "run", config="semantic_realtime", overrides=overrides)
    cover = {name: entry["true"] for name, entry in results["cover"]["classes"].items()}
    assert cover["background"] > 80 and cover["urchin"] > 0


def test_teacher_adds_a_distillation_loss(semantic, tmp_path):
    run, _, data = semantic
    overrides = ["MODEL.TEACHER", run, "INPUT.WINDOW.SIZE", 64, "SOLVER.MAX_ITER", 2]
    train_model(data, tmp_path / "run", overrides=overrides)
    assert '"loss_teacher"' in (tmp_path / "run/metrics.json").read_text()


def test_teachers_classes_are_matched_by_name(semantic):
    cfg = get_config(semantic[0] / "config.yaml", ["MODEL.TEACHER", semantic[0]])
    rgb, true = build_patch_image(99, (96, 128))
    set_classes(cfg, ["weed", "water", "sand"])
    (record,) = Teacher(cfg).add_logits([{"image": convert_image_to_tensor(rgb, "RGB")}])
    predicted = np.array([2, 0, 1])[record[TEACHER_LOGITS].argmax(0)]
    assert np.mean(predicted == true[4::8, 4::8]) > 0.8
    set_classes(cfg, ["kelp", "water", "sand"])
    with pytest.raises(UserError, match=r"MODEL\.TEACHER .* the classes .*weed.*kelp"):
        Teacher(cfg)


def test_summary_line_counts_the_classes_in_the_mean(capsys):
    print_metrics({"sem_seg": compute_sem_seg_metrics(np.diag([3, 0, 2]), ["a", "b", "c"])})
    assert "mIoU 100.0, OA 100.0: 2 of 3 classes" in capsys.readouterr().out


def test_export_predicts_and_surveys_cover(semantic, tmp_path, uw_d2):
    run, _, data = semantic
    model, image_paths, out = tmp_path / "m.onnx", data / "val/images", tmp_path / "out"
    assert not uw_d2("export", run, "-o", model)[0]
    assert not uw_d2("predict", model, image_paths, "-o", out)[0]
    rows = list(csv.DictReader((out / "cover.csv").read_text("utf-8-sig").splitlines()))
    for row in rows:
        mask = np.array(Image.open(out / "masks" / row["image"]))
        assert (
            np.mean(mask == load_model(run)(read_image(image_paths / row["image"])).indices) > 0.99
        )
        assert float(row["sand percent"]) == pytest.approx(100 * np.mean(mask == 1), abs=1e-3)
    sand = survey(model, [image_paths], tmp_path / "survey").rows[1]
    mean = np.mean([float(row["sand percent"]) for row in rows])
    assert (sand["class"], sand["cover_percent"]) == ("sand", pytest.approx(mean, abs=0.01))
    scores = json.loads(uw_d2("evaluate", model, data, "--json")[1])
    assert scores["sem_seg"]["mIoU"] == pytest.approx(semantic[1]["sem_seg"]["mIoU"], abs=0.3)


def test_tiles_merge_into_one_map_and_upsampled_image_is_not_tiled(semantic):
    rgb, true = build_patch_image(99, (480, 720))
    tiled = load_model(semantic[0], scale=0.8)(rgb)
    assert tiled.tile_count > 6
    assert np.mean(tiled.indices == true) > 0.85
    assert (
        load_model(semantic[0])(resize_image(build_patch_image(99)[0], (600, 800))).tile_count == 1
    )


def test_images_with_a_rare_class_are_sampled_more_often(tmp_path):
    write_text(tmp_path / "classes.txt", "water\nwreck\n")
    for seed in range(10):
        save_image(tmp_path / f"train/images/{seed}.png", build_patch_image(seed)[0])
        save_image(tmp_path / f"train/masks/{seed}.png", np.full((120, 160), seed == 0, np.uint8))
    register_split("rare", read_dataset(tmp_path, derive_validation=False), "train")
    drawn = islice(
        build_mask_sampler(get_config("semantic_realtime", ["DATASETS.TRAIN", ["rare"]])), 110
    )
    assert np.bincount(list(drawn)).tolist() == [20, *[10] * 9]  # sqrt(0.4 / 0.1) times as often


def test_corrected_frames_add_no_class_and_leak_nothing(semantic, tmp_path):
    run, _, data = semantic
    save_image(tmp_path / "new/new.png", build_patch_image(50)[0])
    shutil.copytree(data / "val/images", tmp_path / "new", dirs_exist_ok=True)
    survey(run, [tmp_path / "new"], tmp_path / "survey")
    options = {"start_from": run, "overrides": ["SOLVER.MAX_ITER", 1], "resume": True}
    train_model(data, tmp_path / "run", also=[tmp_path / "survey/review"], **options)
    assert "on 17 images of water, sand, weed for" in (tmp_path / "run/log.txt").read_text()

    write_labelme_sample(tmp_path / "more/a", [build_square_shape("sand")])
    with pytest.raises(UserError, match="would not train on the new images"):
        train_model(data, tmp_path / "run", also=[tmp_path / "more"], **options)
    write_labelme_sample(tmp_path / "more/a", [build_square_shape("crab")])
    with pytest.raises(UserError, match="none of the classes"):
        train_model(data, tmp_path / "other", also=[tmp_path / "more"], **options)
