"""Every use of Detectron2's private names, and the workarounds for its versions.

The 0.6 release and the main branch both call themselves 0.6, so differences are detected by
feature. Importing this module applies the workarounds.
"""

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from importlib import import_module
from operator import methodcaller
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import detectron2
import numpy as np
from detectron2.config import CfgNode
from detectron2.config import defaults as config_defaults
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.engine import SimpleTrainer, TrainerBase, defaults
from detectron2.engine.hooks import BestCheckpointer
from detectron2.evaluation import sem_seg_evaluation
from detectron2.utils import comm
from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

MAIN_BRANCH_DEFAULTS = {
    "DATALOADER.REPEAT_SQRT": True,
    "FLOAT32_PRECISION": "",
    "MODEL.ROI_BOX_HEAD.FED_LOSS_FREQ_WEIGHT_POWER": 0.5,
    "MODEL.ROI_BOX_HEAD.FED_LOSS_NUM_CLASSES": 50,
    "MODEL.ROI_BOX_HEAD.USE_FED_LOSS": False,
    "MODEL.ROI_BOX_HEAD.USE_SIGMOID_CE": False,
    "SOLVER.BASE_LR_END": 0.0,
    "SOLVER.NUM_DECAYS": 3,
    "SOLVER.RESCALE_INTERVAL": False,
}
"""Config keys that the release lacks, and would refuse in a stored config."""

# iopath's telemetry is broken, and prints a traceback at the first file access.
for manager in (PathManager, g_pathmgr):
    manager.set_logging(False)

# SemSegEvaluator uses aliases that NumPy has dropped. They are restored in its module only.
sem_seg_evaluation.np = SimpleNamespace(**vars(np), int=int, float=float)

# Notices about calls inside Detectron2, which users can do nothing about.
for message in (
    "torch.meshgrid: in an upcoming release",
    "`torch.cuda.amp.autocast",
    "pkg_resources is deprecated",
    "__array__ implementation doesn't accept a copy keyword",
):
    warnings.filterwarnings("ignore", message)


@contextmanager
def trace_lengths() -> Iterator[None]:
    """Keep ``len`` from fixing the number of detections in a trace, without Caffe2."""
    with ExitStack() as stack:
        for module in ("roi_heads", "mask_head", "fast_rcnn"):
            name = f"detectron2.modeling.roi_heads.{module}.len"
            stack.enter_context(patch(name, methodcaller("__len__")))
        yield


def make_tracing_adapter_importable() -> None:
    """The release's ``detectron2.export`` needs Caffe2, which PyTorch has dropped.

    Replace the package with one that has only ``TracingAdapter``, which ``utils.analysis`` needs.
    """
    try:
        import_module("detectron2.export")
    except ModuleNotFoundError:
        package: Any = ModuleType("detectron2.export")
        package.__path__ = [str(Path(detectron2.__file__).with_name("export"))]
        sys.modules[package.__name__] = package
        package.TracingAdapter = import_module("detectron2.export.flatten").TracingAdapter


def replace_trainer_components(
    *,
    wrap_model: Callable[..., Any],
    build_train_loop: Callable[..., SimpleTrainer],
    build_checkpointer: Callable[..., Any],
) -> AbstractContextManager[Any]:
    """Return a context in which ``DefaultTrainer.__init__`` calls these factories.

    It has no ``build_*`` method for them, and they must exist before it calls ``build_hooks``.
    They take the arguments of ``create_ddp_model``, ``SimpleTrainer`` and
    ``DetectionCheckpointer``. The logger is left as the caller set it up.
    """
    return patch.multiple(
        defaults,
        create_ddp_model=wrap_model,
        SimpleTrainer=build_train_loop,
        AMPTrainer=build_train_loop,
        DetectionCheckpointer=build_checkpointer,
        setup_logger=lambda: None,
    )


def get_batch_iterator(train_loop: SimpleTrainer) -> Iterator[Any]:
    """Return the iterator over ``train_loop.data_loader``, which users' ``run_step`` reads too."""
    iterator: Iterator[Any] = train_loop._data_loader_iter
    return iterator


def reset_batch_iterator(train_loop: SimpleTrainer) -> None:
    """Drop the iterator, which stops its workers. The next one starts when it is first used."""

    def iterate_lazily() -> Iterator[Any]:
        yield from train_loop.data_loader

    is_main_branch = hasattr(train_loop, "_data_loader_iter_obj")
    name = "_data_loader_iter_obj" if is_main_branch else "_data_loader_iter"
    setattr(train_loop, name, iterate_lazily())


def get_best_checkpointer_names(trainer: TrainerBase) -> set[str]:
    """Return the file names, less ``.pth``, that the trainer's ``BestCheckpointer`` hooks write."""
    return {hook._file_prefix for hook in trainer._hooks if isinstance(hook, BestCheckpointer)}


def set_local_process_group(group: Any) -> None:
    """Set Detectron2's local process group, which otherwise only ``launch`` sets."""
    comm._LOCAL_PROCESS_GROUP = group


def get_global_default_config() -> CfgNode:
    """Return the config that ``get_cfg`` copies, and not a copy."""
    return config_defaults._C


def call_before_catalog_lookup(callback: Callable[[str], None]) -> None:
    """Call ``callback`` with the name before each ``DatasetCatalog`` or ``MetadataCatalog.get``."""

    def wrap(get: Callable[[str], Any]) -> Callable[[str], Any]:
        def call_and_get(name: str) -> Any:
            callback(name)
            return get(name)

        return call_and_get

    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.get = wrap(catalog.get)
