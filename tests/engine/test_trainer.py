import copy
import json
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import CallbackHook
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import build_square_shape, write_labelme_sample
from uw_d2 import Trainer, UserError, register_dataset
from uw_d2.checkpoint.serialization import read_checkpoint


def test_run_converges_and_writes_its_outputs(trained):
    directory, results = trained
    assert issubclass(Trainer, DefaultTrainer)
    assert results["segm"]["AP50"] > 50
    assert results["segm"]["AP-urchin"] > 30
    assert len(list((directory / "overlays").iterdir())) == 6
    assert (directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    scores = [event.value for event in EventAccumulator(str(directory)).Reload().Scalars("segm/AP")]
    assert len(scores) == 3
    assert scores[-1] == pytest.approx(results["segm"]["AP"])
    assert read_checkpoint(directory / "model_best.pth")["mask_ap"] == pytest.approx(max(scores))


def test_sigint_saves_and_resume_restores_weights_momentum_and_average(small_cfg):
    small_cfg.SOLVER.MAX_ITER, small_cfg.SOLVER.AVERAGE_SPAN = 20, 0.9
    first = Trainer(small_cfg)
    interrupt = CallbackHook(
        before_step=lambda t: t.iter == 13 and signal.raise_signal(signal.SIGINT)
    )
    first.register_hooks([interrupt])
    with pytest.raises(KeyboardInterrupt):
        first.train()

    small_cfg.SOLVER.BASE_LR = 0.001
    second = Trainer(small_cfg)
    second.resume_or_load(resume=True)
    assert second.start_iter == 14
    assert first.optimizer.state
    for part in (
        lambda t: dict(t.model.named_parameters()),
        lambda t: t.optimizer.state_dict()["state"],
        lambda t: t.weight_average.averaged_weights,
    ):
        torch.testing.assert_close(part(second), part(first), rtol=0, atol=0)
    second.train()
    assert second.iter == 20
    assert second.optimizer.param_groups[0]["lr"] == pytest.approx(0.0001)


def test_frozen_layers_are_unchanged(small_cfg):
    small_cfg.MODEL.BACKBONE.FREEZE_AT, small_cfg.SOLVER.AVERAGE_SPAN = 3, 0.9
    small_cfg.SOLVER.MAX_ITER = 12
    trainer = Trainer(small_cfg)
    trainer.resume_or_load(resume=False)
    before = copy.deepcopy(trainer.model.backbone.bottom_up.state_dict())
    trainer.train()
    after = read_checkpoint(small_cfg.OUTPUT_DIR)["model"]
    moved = [
        k for k, v in before.items() if not torch.equal(v.cpu(), after[f"backbone.bottom_up.{k}"])
    ]
    assert {key.split(".")[0] for key in moved} == {"res4", "res5"}
    assert not any("norm" in key for key in moved)


def test_timed_run_uses_its_budget_and_completes_the_schedule(small_cfg):
    small_cfg.SOLVER.MAX_ITER, small_cfg.SOLVER.MINUTES = 0, 0.05
    trainer = Trainer(small_cfg)
    start = time.monotonic()
    trainer.train()
    assert time.monotonic() - start >= 3
    last = Path(small_cfg.OUTPUT_DIR, "metrics.json").read_text().splitlines()[-1]
    assert json.loads(last)["lr"] == pytest.approx(0.0006)


def test_epoch_length_follows_the_dataset(small_cfg):
    small_cfg.SOLVER.MAX_ITER, small_cfg.INPUT.WINDOW.SIZE = 0, 0
    assert Trainer(small_cfg).max_iter == 26 * 24 / 4
    small_cfg.INPUT.WINDOW.SIZE = 128
    assert Trainer(small_cfg).max_iter == 26 * 24 / 4 * (192 * 256 / 128**2)


def test_crop_size_grows_for_large_instances(small_cfg, tmp_path):
    write_labelme_sample(tmp_path / "data" / "a", [build_square_shape(side=30)])
    register_dataset("large", tmp_path / "data")
    small_cfg.DATASETS.TRAIN = ("large_train",)
    assert Trainer(small_cfg).cfg.INPUT.WINDOW.SIZE >= 30 * 192 / 48


def test_earlier_run_is_never_overwritten(small_cfg, trained):
    shutil.copytree(trained[0], small_cfg.OUTPUT_DIR)
    with pytest.raises(UserError, match="earlier run"):
        Trainer(small_cfg).train()
    Path(small_cfg.OUTPUT_DIR, "model_last.pth").unlink()
    with pytest.raises(UserError, match=r"no model_last\.pth"):
        Trainer(small_cfg).resume_or_load(resume=True)


def test_two_runs_cannot_share_a_directory(small_cfg):
    with FileLock(Path(small_cfg.OUTPUT_DIR, ".lock")), pytest.raises(UserError, match="locked"):
        Trainer(small_cfg).train()


def test_resuming_with_another_enhancer_is_refused(small_cfg, trained):
    small_cfg.OUTPUT_DIR, small_cfg.INPUT.ENHANCER = str(trained[0]), "lac"
    with pytest.raises(UserError, match=r"INPUT\.ENHANCER wac"):
        Trainer(small_cfg).resume_or_load(resume=True)


def test_divergence_is_one_message_and_saves_no_model(small_cfg):
    small_cfg.SOLVER.BASE_LR, small_cfg.SOLVER.MAX_ITER = 1e20, 30
    with pytest.raises(UserError, match="diverged"):
        Trainer(small_cfg).train()
    assert not list(Path(small_cfg.OUTPUT_DIR).glob("*.pth"))


def test_all_truncated_images_are_named_before_training(small_cfg, seabed, tmp_path):
    data = shutil.copytree(seabed, tmp_path / "data")
    for path in (data / "train/train_003.jpg", data / "val/val_001.jpg"):
        path.write_bytes(path.read_bytes()[:3000])
    register_dataset("cut", data)
    small_cfg.DATASETS.TRAIN, small_cfg.DATASETS.TEST = ("cut_train",), ("cut_val",)
    with pytest.raises(UserError, match=r"(?s)train_003.*val_001"):
        Trainer(small_cfg)
    assert not Path(small_cfg.OUTPUT_DIR).exists()
