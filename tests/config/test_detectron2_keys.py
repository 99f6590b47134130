"""Every key of Detectron2 and of the projects that we load is read, or refused by name."""

import pytest
from detectron2.config import CfgNode, get_cfg
from detectron2.projects.deeplab import add_deeplab_config
from detectron2.projects.point_rend import add_pointrend_config

from uw_d2 import Trainer, UserError, get_config
from uw_d2.config.loading import flatten_config
from uw_d2.config.unused_keys import record_key_reads, report_unused_keys
from uw_d2.config.validation import validate_run_config

# Together, these switch on every feature that makes further keys matter.
FEATURES = [
    ["TEST.AUG.ENABLED", True, "TEST.AUG.MIN_SIZES", (64,), "SOLVER.OPTIMIZER", "SGD"],
    ["TEST.PRECISE_BN.ENABLED", True, "TEST.PRECISE_BN.NUM_ITER", 1, "SOLVER.STEPS", (1,)],
    ["DATALOADER.SAMPLER_TRAIN", "RepeatFactorTrainingSampler", "SOLVER.WARMUP_ITERS", 2],
]
SCHEDULERS = ["WarmupMultiStepLR", "WarmupStepWithFixedGammaLR", "WarmupCosineLR", "WarmupPolyLR"]
# Only Detectron2's own mapper reads it. Ours takes both formats, whatever it says.
ACCEPTS_ALL_VALUES = {"INPUT.MASK_FORMAT"}


def get_detectron2_defaults():
    cfg = get_cfg()
    add_deeplab_config(cfg)
    add_pointrend_config(cfg)
    return flatten_config(cfg)


def change_value(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, list | tuple):
        return type(value)([*value, 12345])
    return value + ("other" if isinstance(value, str) else 12345)


def find_nodes(node, prefix=""):
    yield prefix, node
    for name, child in node.items():
        if isinstance(child, CfgNode):
            yield from find_nodes(child, f"{prefix}{name}.")


def test_every_key_is_read_or_named_in_a_message(tiny_cfg, monkeypatch, capsys):
    # A node is known by its keys, which survive cloning.
    prefixes, read_keys = {}, set()
    for prefix, node in find_nodes(tiny_cfg):
        prefixes.setdefault(frozenset(node), []).append(prefix)

    def get_or_default(node, name, default=None):
        read_keys.update(prefix + name for prefix in prefixes.get(frozenset(node), ()))
        return dict.get(node, name, default)

    def get_attribute(node, name):
        if name not in node:
            raise AttributeError(name)
        return get_or_default(node, name)

    cfg = tiny_cfg.clone()
    cfg.merge_from_list([item for feature in FEATURES for item in feature])
    with record_key_reads(tiny_cfg) as (recording_cfg, model_keys):
        Trainer.build_model(recording_cfg)
    with monkeypatch.context() as patch:
        # Attribute access is how keys are used; cloning and dumping do not go through it.
        patch.setattr(CfgNode, "__getattr__", get_attribute)
        patch.setattr(CfgNode, "get", get_or_default)
        trainer = Trainer(cfg)
        trainer.train()
        for name in SCHEDULERS:
            cfg.SOLVER.LR_SCHEDULER_NAME = name
            Trainer.build_lr_scheduler(cfg, trainer.optimizer)

    defaults, silent_keys = get_detectron2_defaults(), []
    for key in sorted(defaults.keys() - read_keys - ACCEPTS_ALL_VALUES):
        changed = tiny_cfg.clone()
        changed.merge_from_list([key, change_value(flatten_config(changed)[key])])
        try:
            validate_run_config(changed)
            report_unused_keys(changed, model_keys)
            message = capsys.readouterr().err
        except UserError as error:
            message = str(error)
        if key not in message and not key.endswith("NUM_CLASSES"):  # These come from the data.
            silent_keys.append(key)
    assert silent_keys == []
    assert 40 < len(defaults.keys() & read_keys) < len(defaults) / 2


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("MODEL.KEYPOINT_ON", True),
        ("INPUT.CROP.ENABLED", True),
        ("DATALOADER.SAMPLER_TRAIN", "Other"),
        ("MODEL.RETINANET.NUM_CONVS", 2),
    ],
)
def test_trainer_refuses_an_unsupported_key(tiny_cfg, key, value):
    tiny_cfg.merge_from_list([key, value])
    with pytest.raises(UserError, match=key):
        Trainer(tiny_cfg)


def test_trainer_names_only_the_keys_that_its_model_does_not_read(tiny_cfg, capsys):
    tiny_cfg.MODEL.RPN.NMS_THRESH = tiny_cfg.MODEL.ROI_HEADS.NMS_THRESH_TEST = 0.123
    Trainer(tiny_cfg)
    assert "has no component that reads MODEL.RPN.NMS_THRESH.\n" in capsys.readouterr().err


def test_explicit_values_turn_automatic_fitting_off(tmp_path):
    (tmp_path / "mine.yaml").write_text("_BASE_: fw.yaml\nTEST: {DETECTIONS_PER_IMAGE: 100}")
    flags = [
        (cfg.INPUT.AUTO_SIZE, cfg.TEST.AUTO_DETECTIONS)
        for cfg in (
            get_config("semantic_accurate"),
            get_config(tmp_path / "mine.yaml"),
            get_config("fw", ["INPUT.MIN_SIZE_TEST", 360]),
        )
    ]
    assert flags == [(True, True), (True, False), (False, True)]
