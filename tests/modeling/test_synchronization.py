"""Counting, on any device, the operations that would make the host wait for a GPU."""

from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from detectron2.engine.hooks import CallbackHook
from detectron2.utils.events import EventStorage
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from tests.helpers import SMALL_IMAGES, build_training_record
from uw_d2 import Trainer, get_config, register_dataset
from uw_d2.data.dataset_mapper import ENHANCED

BLOCKING_OPERATIONS = {
    *("_local_scalar_dense", "equal", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "nms"),
}


class BlockingOperationCounter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__
        indices = args[1] if name in ("index", "index_put", "index_put_") else ()
        has_boolean_index = any(x is not None and x.dtype == torch.bool for x in indices)
        has_unknown_size = name == "repeat_interleave" and not (kwargs or {}).get("output_size")
        if name in BLOCKING_OPERATIONS or has_boolean_index or has_unknown_size:
            self.names.append(name)
        return operation(*args, **kwargs or {})


class HostReadCounter(TorchFunctionMode):
    """These reads of a CPU tensor never reach the dispatcher."""

    def __init__(self, names):
        super().__init__()
        self.names = names

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (torch.Tensor.tolist, torch.Tensor.cpu):
            self.names.append(function.__name__)
        return function(*args, **kwargs or {})


def count_blocking_operations(name, batch_size):
    torch.manual_seed(0)
    overrides = ["MODEL.DEVICE", "cpu", "MODEL.DINO.DEPTH", 0.25, "MODEL.PIXEL_STD", [255.0] * 3]
    model = Trainer.build_model(get_config(name, overrides))
    batch = [
        build_training_record(n % 3) | {ENHANCED: model.enhancer} for n in range(1, batch_size + 1)
    ]
    with EventStorage(), BlockingOperationCounter() as counter, HostReadCounter(counter.names):
        sum(model(batch).values()).backward()
    return counter.names


@pytest.mark.parametrize(
    "name",
    ["realtime", "accurate", "semantic", "semantic_realtime", "semantic_accurate", "deeplabv3plus"],
)
def test_forward_and_backward_never_block(name):
    assert count_blocking_operations(name, 3) == []


@pytest.mark.parametrize("name", ["realtime", "semantic_realtime"])
def test_training_step_runs_on_a_device_that_holds_no_values(name):
    """On the meta device, reading a value or mixing in a CPU tensor raises an error."""
    cfg = get_config(name, ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"])
    model = Trainer.build_model(cfg).to("meta")
    model.enter_autocast = nullcontext
    with patch("torch.autocast"), patch("torch.is_autocast_enabled", return_value=False):
        sum(model([build_training_record(2), build_training_record(0)]).values()).backward()
    assert all(p.grad.is_meta for p in model.parameters() if p.requires_grad)


def test_fw_blocks_at_most_50_times_whatever_the_batch_size():
    counts = [len(count_blocking_operations("fw", batch_size)) for batch_size in (2, 8)]
    assert 0 < counts[1] <= counts[0] + 2 <= 50


def test_counter_detects_detectron2s_blocking_operations():
    assert len(count_blocking_operations("mask_rcnn_1x", 2)) > 50


def test_trainer_reads_metrics_only_periodically(seabed, tmp_path):
    register_dataset("periodic", seabed)
    cfg = get_config("realtime", [*SMALL_IMAGES, "SOLVER.MAX_ITER", 41, "OUTPUT_DIR", tmp_path])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("periodic_train",), ()
    cfg.MODEL.DEVICE, cfg.SOLVER.IMS_PER_BATCH, cfg.DATALOADER.NUM_WORKERS = "cpu", 2, 1
    trainer, counts = Trainer(cfg), []
    with BlockingOperationCounter() as counter, HostReadCounter(counter.names):
        record_count = CallbackHook(before_step=lambda _: counts.append(len(counter.names)))
        trainer.register_hooks([record_count])
        trainer.train()
    # Steps 21 to 40, with the optimizer and all hooks. The progress line may be due.
    assert 1 <= counts[40] - counts[20] <= 2
