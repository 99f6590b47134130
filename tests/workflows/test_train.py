import json

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import build_image, build_square_shape, save_image, write_labelme_sample
from uw_d2 import load_model
from uw_d2.checkpoint.metadata import ModelMetadata
from uw_d2.utils.locking import lock_directory

SIZE = 96, 128
TINY = [
    *("MODEL.TIMM.NAME", "test_efficientnet", "MODEL.FPN.OUT_CHANNELS", 8, "SOLVER.MAX_ITER", 1),
    *("SOLVER.IMS_PER_BATCH", 2, "DATALOADER.NUM_WORKERS", 0, "MODEL.PRECISION", "fp32"),
    *("INPUT.MIN_SIZE_TEST", 96, "INPUT.MIN_SIZE_TRAIN", "(96, 96)", "INPUT.WINDOW.SIZE", 96),
]
FROM_SCRATCH = [*TINY, "MODEL.WEIGHTS", ""]


def write_dataset(directory, labels_by_name, first_seed=0):
    for seed, (name, label) in enumerate(labels_by_name.items(), first_seed):
        write_labelme_sample(directory / name, [build_square_shape(label)], seed, SIZE)
    return directory


def test_fine_tuned_model_records_stages_and_excludes_copies_of_both(tmp_path, uw_d2):
    labels = {"train/a": "fish", "train/b": "eel", "train/c": "fish", "val/d": "fish"}
    first = write_dataset(tmp_path / "first", labels)
    # The initial weights have eel, so it needs no training example.
    second = write_dataset(tmp_path / "second", {"train/e": "fish", "val/f": "eel"}, 10)
    assert not uw_d2("train", first, "-o", tmp_path / "run1", *FROM_SCRATCH)[0]
    command = "train", second, "-o", tmp_path / "run2", "--start-from", tmp_path / "run1", *TINY
    assert not uw_d2(*command)[0]
    assert not uw_d2(*command, "--resume")[0]
    checkpoint = torch.load(tmp_path / "run2/model_final.pth", weights_only=True)
    description = ModelMetadata.from_checkpoint(checkpoint, "run2").describe_training()
    assert description == "Trained on 3 images, then fine-tuned on 1 image"

    mixed = tmp_path / "mixed"
    for source in (first / "train/a.png", second / "train/e.png", first / "val/d.png"):
        write_labelme_sample(mixed / source.stem, [build_square_shape()], size=(192, 256))
        Image.open(source).resize((256, 192)).save(mixed / source.name, "JPEG", quality=80)
    status, stdout = uw_d2("evaluate", tmp_path / "run2", mixed, "--json")
    assert not status
    results = json.loads(stdout)
    assert results["counts"]["classes"]["fish"]["true"] == 1
    assert results["counts"]["classes"]["fish"]["recall_interval"] == pytest.approx([0, 97.5])
    assert results["protocol"]["scale"] == 0 and results["protocol"]["scale_reason"]
    stdout = uw_d2("evaluate", tmp_path / "run2", mixed, "--scale", 0.5)[1]
    assert "0% (0 to 98)" in stdout or "0% (0 to 97)" in stdout
    assert "Scale: 0.5 (requested)" in stdout


def test_format_1_count_is_described_as_a_total_if_it_may_include_earlier_stages():
    stored = load_model("urpc").metadata.state_dict() | {"format": 1, "seen": ["a", "b"]}
    del stored["stages"], stored["fingerprints"]
    for weights, is_total in (("hf://timm/resnet50", False), ("urpc", True)):
        stored["config"]["MODEL"]["WEIGHTS"] = weights
        description = ModelMetadata.from_checkpoint({"uw_d2": stored}, "").describe_training()
        assert description.startswith("Trained on 2 images")
        assert ("in total" in description) == is_total


@pytest.mark.parametrize("split", ["val", "test"])
def test_class_without_training_example_stops_training(tmp_path, uw_d2, split):
    labels = {"train/a": "fish", "val/b": "fish", f"{split}/c": "eel"}
    data = write_dataset(tmp_path / "data", labels)
    status, _ = uw_d2("train", data, "-o", tmp_path / "run", *FROM_SCRATCH)
    assert "No training image contains eel" in status
    assert not (tmp_path / "run").exists()


def test_mask_class_without_training_pixels_stops_training(tmp_path, uw_d2):
    data = tmp_path / "data"
    for index, split in enumerate(["train", "val"]):
        save_image(data / split / f"images/{index}.png", build_image(index))
        save_image(data / split / f"masks/{index}.png", np.full((48, 64), index, np.uint8))
    (data / "classes.txt").write_text("water\nfish\nunused\n")
    status, _ = uw_d2("train", data, "-o", tmp_path / "run", "MODEL.WEIGHTS", "")
    assert "No training image contains fish," in status


def test_commands_refuse_a_locked_directory(tmp_path, uw_d2):
    data = write_dataset(tmp_path / "data", {"train/a": "fish", "val/b": "fish"})
    commands = ["train", data], ["evaluate", "urpc", data], ["study", data], ["generate", data]
    with lock_directory(tmp_path / "out"):
        for command in (*commands, ["demo"]):
            assert "locked by another" in uw_d2(*command, "-o", tmp_path / "out")[0]
    assert not list((tmp_path / "out").glob("[!.]*"))


def test_transparent_pixels_are_in_no_semantic_metric(tmp_path, uw_d2):
    rgb, classes = build_image(0, (240, 320)), load_model("suim").classes
    labels = np.tile(np.arange(8, dtype=np.uint8)[::-1].repeat(40), (240, 1))
    alpha = np.where(labels >= 4, 255, 0).astype(np.uint8)
    results = []
    for name, image in (("alpha", np.dstack([rgb, alpha])), ("cropped", rgb[:, :160])):
        save_image(tmp_path / name / "val/images/a.png", image)
        save_image(tmp_path / name / "val/masks/a.png", labels[:, : image.shape[1]])
        (tmp_path / name / "classes.txt").write_text("\n".join(classes))
        results.append(json.loads(uw_d2("evaluate", "suim", tmp_path / name, "--json")[1]))
    assert np.sum(results[0]["cover"]["confusion"]) == 240 * 160
    assert results[0]["sem_seg"] == results[1]["sem_seg"]
