"""``tools/train_net.py`` and Detectron2's own trainer, as a user starts them."""

import json
from pathlib import Path

import pytest
import timm
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.evaluation import COCOEvaluator

from tests.helpers import ROOT, SMALL, SMALL_IMAGES, python, write
from uw_d2 import Trainer, UserError, get_config, register_dataset
from uw_d2.engine.evaluation_setup import find_weights_to_evaluate
from uw_d2.utils import plugins

PLUGIN = """
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.data.datasets import register_coco_instances
from detectron2.modeling import META_ARCH_REGISTRY
from uw_d2 import register_dataset
from uw_d2.modeling import RealtimeSegmenter

for name in register_dataset("source", {seabed!r}):
    register_coco_instances(f"my_{{name}}", {{}}, MetadataCatalog.get(name).json_file, "")

def add_my_config(cfg):
    cfg.MODEL.MINE = CfgNode({{"OFFSET": 0.0}})

@META_ARCH_REGISTRY.register()
class MySegmenter(RealtimeSegmenter):
    @classmethod
    def from_config(cls, cfg):
        cls.offset = cfg.MODEL.MINE.OFFSET
        return super().from_config(cfg)

    def forward(self, inputs):
        outputs = super().forward(inputs)
        if self.training:
            outputs["loss_mine"] = 0 * outputs["loss_cls"] + self.offset
        return outputs
"""
PLUGIN_CONFIG = """
_BASE_: realtime.yaml
MODEL: {META_ARCHITECTURE: MySegmenter, MINE: {OFFSET: 7.0}}
DATASETS: {TRAIN: [my_source_train], TEST: [my_source_val]}
"""
DETECTRON2_SCRIPT = """
from uw_d2.interop import resolve_config
import json
from detectron2.config import get_cfg
from detectron2.engine import DefaultTrainer, default_argument_parser
from detectron2.evaluation import COCOEvaluator
from detectron2.utils.analysis import FlopCountAnalysis

args = default_argument_parser().parse_args()
cfg = get_cfg()
cfg.merge_from_file(args.config_file)
cfg.merge_from_list(args.opts)
resolve_config(cfg)
cfg.freeze()

class Trainer(DefaultTrainer):
    @classmethod
    def build_evaluator(cls, cfg, dataset_name):
        return COCOEvaluator(dataset_name)

trainer = Trainer(cfg)
trainer.resume_or_load(resume=False)
stem = next(trainer.model.backbone.bottom_up.parameters())
trainer.train()
model, inputs = trainer.model.eval(), next(iter(Trainer.build_test_loader(cfg, "seabed_val")))
print(json.dumps({
    "results": Trainer.test(cfg, model),
    "flops": FlopCountAnalysis(model, inputs).total(),
    "stem": stem.abs().sum().item(),
}))
"""
DATASETS = ["DATASETS.TRAIN", "('seabed_train',)", "DATASETS.TEST", "('seabed_val',)"]


def test_import_registers_datasets_components_and_keys(seabed, tmp_path):
    # The file has the name of another module, as users' files often do.
    write(tmp_path / "code/datasets.py", PLUGIN.format(seabed=str(seabed)))
    write(tmp_path / "mine.yaml", PLUGIN_CONFIG)
    command = [ROOT / "tools/train_net.py", "--config-file", "mine.yaml"]
    overrides = [*SMALL_IMAGES, "SOLVER.MAX_ITER", 2, "OUTPUT_DIR", "run"]
    done = python(*command, "--import", "code/datasets.py", *overrides, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "loss_mine: 7" in (tmp_path / "run/log.txt").read_text()

    write(tmp_path / "my_module.py", PLUGIN.format(seabed=str(seabed)))
    command = ["-m", "uw_d2.cli", "predict", "run", seabed / "val/val_000.jpg", "-o", "predicted"]
    done = python(*command, "--import", "my_module", cwd=tmp_path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("source", ["missing.py", "missing_module", "missing.package", "a/b"])
def test_import_names_a_missing_source(source):
    with pytest.raises(UserError, match=f"--import .*{source}: "):
        plugins.import_plugins([source])


def test_import_keeps_the_traceback_of_the_users_code(tmp_path):
    path = write(tmp_path / "broken_plugin.py", "import missing_dependency")
    with pytest.raises(ModuleNotFoundError, match="missing_dependency"):
        plugins.import_plugins([str(path)])


def test_eval_only_takes_the_checkpoints_image_size_unless_one_is_set(realtime, seabed, tmp_path):
    run, expected = realtime
    register_dataset("sized", seabed)
    overrides = ["MODEL.WEIGHTS", run, "DATASETS.TEST", ("sized_val",), "OUTPUT_DIR", tmp_path]
    results = Trainer.evaluate_checkpoint(get_config("realtime", overrides))
    assert results["segm"] == pytest.approx(expected["segm"], nan_ok=True)
    log = (tmp_path / "log.txt").read_text()
    assert "Environment info" in log and "MIN_SIZE_TEST: 192" in log
    assert json.loads((tmp_path / "inference/coco_instances_results.json").read_text())

    config = write(tmp_path / "large.yaml", "_BASE_: realtime.yaml\nINPUT: {MIN_SIZE_TEST: 360}")
    larger = Trainer.evaluate_checkpoint(get_config(config, overrides))
    assert larger["segm"]["AP"] != expected["segm"]["AP"]


def test_eval_only_asks_when_the_run_and_the_configs_weights_conflict(tmp_path):
    write(tmp_path / "run/model_final.pth", "")
    cfg = get_config("fw", ["OUTPUT_DIR", tmp_path / "run"])
    assert find_weights_to_evaluate(cfg, ()) == str(tmp_path / "run")
    cfg.MODEL.WEIGHTS = str(tmp_path / "run/model_best.pth")
    assert find_weights_to_evaluate(cfg, ()) == cfg.MODEL.WEIGHTS
    cfg.MODEL.WEIGHTS = "other.pth"
    assert find_weights_to_evaluate(cfg, ["MODEL.WEIGHTS"]) == "other.pth"
    with pytest.raises(UserError, match=r"holds a run.*other\.pth"):
        find_weights_to_evaluate(cfg, ())


def test_detectron2s_evaluator_gets_the_dataset_in_the_models_class_order(
    realtime, seabed, tmp_path
):
    class CocoTrainer(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            return COCOEvaluator(dataset_name)

    register_dataset("ordered", seabed)
    document = json.loads(Path(MetadataCatalog.get("ordered_val").json_file).read_text())
    for entry in document["categories"]:
        entry["id"] = 10 - entry["id"]
    for entry in document["annotations"]:
        entry["category_id"] = 10 - entry["category_id"]
    path = write(tmp_path / "reversed.json", json.dumps(document))
    register_coco_instances("reversed", {}, str(path), "")
    overrides = ["MODEL.WEIGHTS", realtime[0], "DATASETS.TEST", ("reversed",)]
    results = CocoTrainer.evaluate_checkpoint(
        get_config("realtime", [*overrides, "OUTPUT_DIR", tmp_path])
    )
    assert results["segm"]["AP"] == pytest.approx(realtime[1]["segm"]["AP"], abs=0.01)


def test_detectron2s_trainer_runs_fw_and_eval_only_takes_its_checkpoint(seabed, tmp_path):
    overrides = [*SMALL, *DATASETS, "SOLVER.MAX_ITER", 12, "OUTPUT_DIR", tmp_path / "run"]
    overrides += ["INPUT.MIN_SIZE_TRAIN", (96, 128), "MODEL.ROI_HEADS.SCORE_THRESH_TEST", "0.0"]
    arguments = ["--config-file", ROOT / "configs/fw.yaml", *overrides]
    environment = {"DETECTRON2_DATASETS": str(seabed.parent)}
    done = python("-c", DETECTRON2_SCRIPT, *arguments, env=environment)
    assert done.returncode == 0, done.stderr
    output = json.loads(done.stdout.splitlines()[-1])
    assert "INPUT.WINDOW.SIZE" in done.stderr and output["flops"] > 1e9
    pretrained = timm.create_model("resnet18.a1_in1k", pretrained=True)
    assert output["stem"] == pytest.approx(pretrained.conv1.weight.abs().sum().item())

    register_dataset("seabed", seabed)
    weights = Path(tmp_path, "run/model_final.pth")
    results = Trainer.evaluate_checkpoint(get_config("fw", [*overrides, "MODEL.WEIGHTS", weights]))
    expected = output["results"]["bbox"]
    assert expected["AP50"] > 0
    assert {key: results["bbox"][key] for key in expected} == pytest.approx(expected, nan_ok=True)
