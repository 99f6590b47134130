"""What a user of ``DefaultTrainer`` expects of ours."""

import json
import math
import shutil
from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine.hooks import BestCheckpointer, CallbackHook, PeriodicWriter
from detectron2.evaluation import COCOEvaluator
from fvcore.common.param_scheduler import LinearParamScheduler
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from tests.helpers import ROOT, SMALL_IMAGES, build_image, run_python
from uw_d2 import Trainer, UserError, get_config, load_model, register_dataset
from uw_d2.checkpoint.serialization import read_checkpoint
from uw_d2.evaluation.instance_evaluation import InstanceEvaluator
from uw_d2.workflows.train import train_model

DEFAULT_SETUP_SCRIPT = """
import sys
from detectron2.engine import default_argument_parser, default_setup
from uw_d2 import Trainer, get_config

args = default_argument_parser().parse_args()
cfg = get_config(args.config_file, args.opts)
default_setup(cfg, args)
Trainer(cfg).train()
"""


def train_and_record(trainer, read_value):
    values = []
    trainer.register_hooks([CallbackHook(after_step=lambda _: values.append(read_value()))])
    trainer.train()
    return values


def test_best_checkpointer_keeps_its_own_best_model(tiny_cfg):
    class MinimizingTrainer(Trainer):
        def build_hooks(self):
            hooks = super().build_hooks()
            assert isinstance(hooks[-1], PeriodicWriter)
            hooks.insert(-1, BestCheckpointer(2, self.checkpointer, "segm/AP", mode="min"))
            return hooks

        @classmethod
        def test(cls, cfg, model, evaluators=None):
            return super().test(cfg, model, evaluators) | {"segm": {"AP": next(scores)}}

    scores = iter([5.0, 3.0, 9.0])
    tiny_cfg.SOLVER.MAX_ITER, tiny_cfg.TEST.EVAL_PERIOD = 6, 2
    trainer = MinimizingTrainer(tiny_cfg)
    trainer.train()
    assert isinstance(trainer.checkpointer, DetectionCheckpointer)
    best = Path(tiny_cfg.OUTPUT_DIR, "model_best.pth")
    assert read_checkpoint(best)["iteration"] == 3
    assert load_model(best).classes == ("sea cucumber", "starfish", "urchin")


@pytest.mark.parametrize(
    ("build", "factors"),
    [
        (lambda x: torch.optim.lr_scheduler.StepLR(x, 2, 0.5), [1, 1, 0.5, 0.5]),
        (lambda _: LinearParamScheduler(1, 0), [1, 0.75, 0.5, 0.25]),
    ],
)
def test_overridden_scheduler_is_used_and_resumed(tiny_cfg, build, factors):
    class ScheduledTrainer(Trainer):
        @classmethod
        def build_lr_scheduler(cls, cfg, optimizer):
            return build(optimizer)

    def train_from(start):
        trainer = ScheduledTrainer(tiny_cfg)
        trainer.resume_or_load(resume=True)
        rates = train_and_record(trainer, lambda: trainer.optimizer.param_groups[0]["lr"])
        assert rates == pytest.approx([tiny_cfg.SOLVER.BASE_LR * x for x in factors[start:]])

    tiny_cfg.DATASETS.TEST, tiny_cfg.SOLVER.CHECKPOINT_PERIOD = (), 3
    train_from(0)
    Path(tiny_cfg.OUTPUT_DIR, "last_checkpoint").write_text("model_0000002.pth")
    train_from(3)


def test_numbered_checkpoints_and_added_checkpointables_are_kept(tiny_cfg):
    tiny_cfg.DATASETS.TEST, tiny_cfg.SOLVER.CHECKPOINT_PERIOD = (), 2
    modules = [torch.nn.Linear(2, 2) for _ in range(2)]
    for module in modules:
        trainer = Trainer(tiny_cfg)
        trainer.checkpointer.add_checkpointable("discriminator", module)
        trainer.resume_or_load(resume=True)
        trainer.train()
    names = {path.stem for path in Path(tiny_cfg.OUTPUT_DIR).glob("*.pth")}
    assert names == {"model_0000001", "model_0000003", "model_last", "model_final"}
    assert torch.equal(*(module.weight for module in modules))


@pytest.mark.parametrize("worker_count", [0, 1])
def test_extra_keys_of_dataset_dicts_reach_the_batch(tiny_cfg, worker_count):
    records = [x | {"depth_m": x["file_name"]} for x in DatasetCatalog.get("tiny_train")]
    DatasetCatalog.register(name := f"with_depth_{worker_count}", lambda: records)
    MetadataCatalog.get(name).thing_classes = MetadataCatalog.get("tiny_train").thing_classes
    tiny_cfg.DATASETS.TRAIN, tiny_cfg.DATALOADER.NUM_WORKERS = (name,), worker_count
    for loader in (Trainer.build_train_loader(tiny_cfg), Trainer.build_test_loader(tiny_cfg, name)):
        assert all(record["depth_m"] == record["file_name"] for record in next(iter(loader)))


def test_hooks_see_the_loss_of_every_step(tiny_cfg):
    tiny_cfg.DATASETS.TEST = ()
    trainer, expected = Trainer(tiny_cfg), []
    trainer.model.register_forward_hook(lambda *call: expected.append(sum(call[2].values()).item()))
    latest = train_and_record(trainer, lambda: trainer.storage.latest()["total_loss"])
    assert latest == [(pytest.approx(loss), step) for step, loss in enumerate(expected)]


def test_run_writes_log_and_results_that_pycocotools_reproduces(realtime, seabed):
    directory, results = realtime
    log = (directory / "log.txt").read_text()
    for text in ("Environment info", "PyTorch", "BASE_LR: 0.004", "iter: 199", "loss_mask: "):
        assert text in log
    register_dataset("rescored", seabed)
    labels = COCO(MetadataCatalog.get("rescored_val").json_file)
    detections = labels.loadRes(str(directory / "inference/coco_instances_results.json"))
    for task in ("bbox", "segm"):
        evaluation = COCOeval(labels, detections, task)
        evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
        assert results[task]["AP"] == pytest.approx(100 * evaluation.stats[0])


def test_default_setup_does_not_double_the_log(seabed, tmp_path):
    arguments = [
        "--config-file",
        ROOT / "configs/realtime.yaml",
        *SMALL_IMAGES,
        "OUTPUT_DIR",
        tmp_path,
    ]
    arguments += ["DATASETS.TRAIN", "('seabed_train',)", "DATASETS.TEST", "()"]
    environment = {"DETECTRON2_DATASETS": str(seabed.parent)}
    done = run_python("-c", DEFAULT_SETUP_SCRIPT, *arguments, "SOLVER.MAX_ITER", 2, env=environment)
    assert done.returncode == 0, done.stderr
    log = (tmp_path / "log.txt").read_text()
    assert log.count("iter: 1 ") == log.count("Training on 24 images") == 1


def test_detectron2s_evaluator_gets_full_size_masks(tiny_cfg):
    class CocoTrainer(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return COCOEvaluator(dataset_name)

    tiny_cfg.MODEL.ROI_HEADS.SCORE_THRESH_TEST = 0.0
    assert math.isfinite(CocoTrainer(tiny_cfg).train()["segm"]["AP"])


def test_failed_validation_costs_neither_the_run_nor_the_model(tiny_cfg, monkeypatch):
    def fail(*arguments):
        raise MemoryError

    tiny_cfg.TEST.EVAL_PERIOD = 2
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(InstanceEvaluator, "process", fail)
        Trainer(tiny_cfg).train()
    assert read_checkpoint(tiny_cfg.OUTPUT_DIR)["iteration"] == 3
    assert "MemoryError" in Path(tiny_cfg.OUTPUT_DIR, "log.txt").read_text()
    trainer = Trainer(tiny_cfg)
    trainer.resume_or_load(resume=True)
    assert "counts" in trainer.train()


def test_one_stage_divergence_is_one_message(tiny_cfg):
    tiny_cfg.SOLVER.BASE_LR, tiny_cfg.SOLVER.MAX_ITER = 1e6, 15
    tiny_cfg.SOLVER.CHECKPOINT_PERIOD = 7
    with pytest.raises(UserError, match=r"diverged.*SOLVER\.BASE_LR"):
        Trainer(tiny_cfg).train()
    for path in Path(tiny_cfg.OUTPUT_DIR).glob("*.pth"):
        assert all(value.isfinite().all() for value in read_checkpoint(path)["model"].values())


def test_expected_results_are_verified_after_the_model_is_saved(tiny_cfg):
    tiny_cfg.TEST.EXPECTED_RESULTS = [["bbox", "AP", 0.0, 50.0], ["segm", "AP", 90.0, 1.0]]
    with pytest.raises(UserError, match=r"EXPECTED_RESULTS:\n  segm AP is [\d.]+, expected 90"):
        Trainer(tiny_cfg).train()
    assert Path(tiny_cfg.OUTPUT_DIR, "model_final.pth").exists()


@pytest.mark.parametrize("average_span", [0.0, 0.9])
def test_precise_bn_statistics_are_saved(tiny_cfg, average_span):
    tiny_cfg.SOLVER.MAX_ITER, tiny_cfg.SOLVER.AVERAGE_SPAN = 8, average_span
    tiny_cfg.TEST.PRECISE_BN.ENABLED, tiny_cfg.TEST.PRECISE_BN.NUM_ITER = True, 1
    trainer, batch_means = Trainer(tiny_cfg), []

    def record_mean(module, inputs):
        if module.training:
            batch_means.append(inputs[0].detach().float().mean((0, 2, 3)).cpu())

    trainer.model.prototypes.detail[1].register_forward_pre_hook(record_mean)
    trainer.train()
    saved = read_checkpoint(tiny_cfg.OUTPUT_DIR)["model"]["prototypes.detail.1.running_mean"]
    assert len(batch_means) == 9
    torch.testing.assert_close(saved, batch_means[-1], atol=1e-4, rtol=1e-3)


def evaluate_with_tta(run, output_directory, sizes, flip):
    overrides = ["MODEL.WEIGHTS", run, "OUTPUT_DIR", output_directory, "TEST.AUG.ENABLED", True]
    overrides += ["TEST.AUG.MIN_SIZES", sizes, "TEST.AUG.FLIP", flip, "MODEL.PRECISION", "fp32"]
    cfg = get_config(run / "config.yaml", overrides)
    return Trainer.evaluate_checkpoint(cfg, overrides[::2])


def test_instance_tta_merges_sizes_and_flips(any_run, tmp_path):
    single = evaluate_with_tta(any_run[0], tmp_path, (192,), False)
    assert single["segm_TTA"]["AP"] == pytest.approx(single["segm"]["AP"], abs=1)
    merged = evaluate_with_tta(any_run[0], tmp_path, (176, 208), True)
    assert single["segm"]["AP"] - 8 < merged["segm_TTA"]["AP"] != single["segm_TTA"]["AP"]
    assert json.loads((tmp_path / "inference_TTA/coco_instances_results.json").read_text())


def test_semantic_tta_averages_sizes_and_flips(semantic, tmp_path):
    single = evaluate_with_tta(semantic[0], tmp_path, (96,), False)
    assert single["sem_seg_TTA"]["mIoU"] == pytest.approx(single["sem_seg"]["mIoU"])
    merged = evaluate_with_tta(semantic[0], tmp_path, (96, 128), True)
    assert (
        single["sem_seg"]["mIoU"] - 3 < merged["sem_seg_TTA"]["mIoU"] != single["sem_seg"]["mIoU"]
    )


@pytest.mark.parametrize("name", ["mask_rcnn_1x", "fw_1x", "point_rend_1x", "cascade_1x"])
def test_protocol_config_trains_and_is_evaluated(name, seabed, tmp_path):
    protocol = get_config(name)
    assert (protocol.INPUT.MIN_SIZE_TEST, protocol.INPUT.MAX_SIZE_TEST) == (800, 1333)
    assert (protocol.SOLVER.EPOCHS, protocol.MODEL.FPN.OUT_CHANNELS) == (12, 256)
    overrides = ["INPUT.MIN_SIZE_TRAIN", (64,), "INPUT.MIN_SIZE_TEST", 64, "SOLVER.MAX_ITER", 2]
    overrides += ["MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE", 8, "MODEL.RPN.POST_NMS_TOPK_TEST", 2]
    results = train_model(seabed, tmp_path / "run", config=name, overrides=overrides)
    assert math.isfinite(results["segm"]["AP"])
    metrics = json.loads((tmp_path / "run/metrics.json").read_text().splitlines()[0])
    assert metrics["loss_mask"] > 0
    assert load_model(tmp_path / "run", threshold=0)(build_image(size=(64, 96))).size == (64, 96)


def test_unfinished_format_1_run_resumes(seabed, tmp_path):
    """The fixture is step 14 of 20 on the synthetic seabed, written by version 0.3.0."""
    directory = shutil.copytree(ROOT / "tests/fixtures/format_1_run", tmp_path / "run")
    stored = read_checkpoint(directory / "model_last.pth")
    register_dataset("seabed", seabed)
    trainer = Trainer(get_config(directory / "config.yaml", ["OUTPUT_DIR", directory]))
    trainer.resume_or_load(resume=True)
    assert trainer.start_iter == 14
    for actual, expected in (
        (
            trainer.optimizer.state_dict()["state"],
            stored["trainer"]["_trainer"]["optimizer"]["state"],
        ),
        (trainer.weight_average.state_dict(), stored["trainer"]["hooks"]["WeightAverage"]),
        (
            trainer.weight_average.averaged_weights["head.scores.bias"],
            stored["model"]["head.scores.bias"],
        ),
    ):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)
    rates = train_and_record(trainer, lambda: trainer.optimizer.param_groups[0]["lr"])
    assert rates == pytest.approx([0.002 * (1 + math.cos(math.pi * n / 20)) for n in range(14, 20)])
