"""CPU throughput, from Detectron2's default Mask R-CNN to ``fw`` one change at a time."""

import logging
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from typing import Any

from detectron2.config import CfgNode
from detectron2.engine import DefaultPredictor, DefaultTrainer
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventStorage

from benchmarks.timing import Table, time_function, time_interleaved
from uw_d2.checkpoint.loading import load_initial_weights
from uw_d2.config.loading import get_config
from uw_d2.data.catalog import get_samples
from uw_d2.engine.data_preparation import fit_config_to_data
from uw_d2.engine.trainer import Trainer
from uw_d2.inference.instance_predictor import InstancePredictor
from uw_d2.inference.torch_backend import TorchNetwork
from uw_d2.media.image_io import read_image
from uw_d2.structures.types import ImageArray
from uw_d2.utils.progress import track_progress

DETECTRON2_OVERRIDES = [
    *("MODEL.META_ARCHITECTURE", "GeneralizedRCNN", "MODEL.ROI_HEADS.NAME", "StandardROIHeads"),
    *("INPUT.MASK_FORMAT", "polygon", "SOLVER.CLIP_GRADIENTS.ENABLED", False),
    *("SOLVER.MAX_ITER", 1000),
]
_NO_P6 = [
    *("MODEL.BACKBONE.NAME", "build_resnet_fpn_without_p6"),
    *("MODEL.RPN.IN_FEATURES", ["p2", "p3", "p4", "p5"]),
    *("MODEL.ANCHOR_GENERATOR.SIZES", [[32], [64], [128], [256]]),
]
_NO_ENHANCER = ["INPUT.ENHANCER", "none"]
_ROWS: dict[str, tuple[str, list[Any]]] = {
    "`baseline`, Detectron2's defaults, fp32": ("baseline", DETECTRON2_OVERRIDES),
    "+ uw_d2's runtime, fp32": ("baseline", ["MODEL.PRECISION", "fp32"]),
    "+ mixed precision": ("baseline", []),
    "+ no P6": ("baseline", _NO_P6),
    "+ narrow FPN and heads": ("fw", [*_NO_ENHANCER, "MODEL.BACKBONE.FREEZE_AT", 2]),
    "+ res3 frozen": ("fw", _NO_ENHANCER),
    "+ WAC: `fw`": ("fw", []),
    "`fw` in fp32": ("fw", ["MODEL.PRECISION", "fp32"]),
    "`fw_mobilenet`": ("fw_mobilenet", []),
    "`realtime`": ("realtime", []),
}
# Equal workloads: full images at the test size, and ten masks per image regardless of the weights.
_WORKLOAD_OVERRIDES = [
    *("INPUT.WINDOW.SIZE", 0, "INPUT.MIN_SIZE_TRAIN", (360, 360), "INPUT.MAX_SIZE_TRAIN", 640),
    *("INPUT.ROTATION.PROBABILITY", 0, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.BASE_LR", 1e-5),
    *("MODEL.ROI_HEADS.SCORE_THRESH_TEST", 0, "SEED", 0),
]
_MAX_DETECTIONS = 10


def measure_throughput(dataset: str, seconds: float) -> Table:
    """Time training on ``dataset`` for ``seconds`` per row, and prediction for half as long.

    Every row runs in a new process, since uw_d2's allocator options would speed up the baseline.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        throughputs = [
            pool.submit(_measure_row, row, dataset, seconds).result()
            for row in track_progress(_ROWS, "Timing")
        ]
    return [
        {
            "model": row,
            "training, images/s": f"{train:.2f}",
            "training speedup": f"{train / throughputs[0][0]:.1f}x",
            "inference, images/s": f"{predict:.2f}",
            "inference speedup": f"{predict / throughputs[0][1]:.1f}x",
        }
        for row, (train, predict) in zip(_ROWS, throughputs, strict=True)
    ]


def measure_cached_training(dataset: str, seconds: float) -> Table:
    """Time a training step of ``fw`` on ``dataset`` with and without WAC, for ``seconds`` each.

    The two trainers alternate, so that changes in machine load affect both equally.
    """
    with ExitStack() as stack, EventStorage():
        trainers = {}
        for enhancer in ("none", "wac"):
            cfg = get_config("fw", ["INPUT.ENHANCER", enhancer, "SOLVER.BASE_LR", 1e-5, "SEED", 0])
            cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (f"{dataset}_train",), ()
            cfg.OUTPUT_DIR = stack.enter_context(tempfile.TemporaryDirectory())
            trainers[enhancer], _ = _build_uw_pipeline(cfg)
        latencies = time_interleaved([trainer.run_step for trainer in trainers.values()], seconds)
    return [
        {
            "enhancer": f"`{name}`",
            "ms per step": f"{1000 * latency:.1f}",
            "ratio to none": f"{latency / latencies[0]:.3f}",
        }
        for name, latency in zip(trainers, latencies, strict=True)
    ]


def _measure_row(row: str, dataset: str, seconds: float) -> tuple[float, float]:
    """Return the training and the inference throughput of ``row``, in images per second."""
    name, overrides = _ROWS[row]
    cfg = get_config(name, [*overrides, *_WORKLOAD_OVERRIDES])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = (f"{dataset}_train",), ()
    samples = list(get_samples(f"{dataset}_val").values())[:20]
    images = [read_image(sample.image) for sample in samples]
    with tempfile.TemporaryDirectory() as cfg.OUTPUT_DIR, EventStorage():
        build = (
            _build_detectron2_pipeline if overrides is DETECTRON2_OVERRIDES else _build_uw_pipeline
        )
        trainer, predict = build(cfg)
        latency = time_function(lambda _: trainer.run_step(), [None], seconds)
        trainer.model.eval()
        return cfg.SOLVER.IMS_PER_BATCH / latency, 1 / time_function(predict, images, seconds / 2)


def _build_detectron2_pipeline(cfg: CfgNode) -> tuple[Any, Callable[[ImageArray], object]]:
    # Otherwise DefaultTrainer would log to stdout.
    logging.getLogger("detectron2").setLevel(logging.INFO)
    seed_all_rng(cfg.SEED)
    fit_config_to_data(cfg)
    trainer = DefaultTrainer(cfg)
    load_initial_weights(trainer.model, cfg, cfg.MODEL.WEIGHTS)
    cfg.MODEL.WEIGHTS = ""
    predictor = DefaultPredictor(cfg)
    predictor.model = trainer.model
    trainer.model.roi_heads.box_predictor.test_topk_per_image = _MAX_DETECTIONS
    return trainer, lambda rgb: predictor(rgb[..., ::-1])


def _build_uw_pipeline(cfg: CfgNode) -> tuple[Any, Callable[[ImageArray], object]]:
    trainer = Trainer(cfg)
    trainer.resume_or_load(resume=False)
    predictor = InstancePredictor(TorchNetwork(trainer.model), trainer.checkpointer.metadata)
    return trainer, predictor.with_limit(_MAX_DETECTIONS, 0)
