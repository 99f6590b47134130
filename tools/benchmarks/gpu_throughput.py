"""Throughput on a GPU: ``fw`` against Mask R-CNN, and ``realtime`` against YOLO26n-seg."""

import json
import logging
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import batched
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.config import CfgNode
from detectron2.engine import DefaultTrainer
from detectron2.engine.hooks import CallbackHook

from benchmarks.throughput import DETECTRON2_OVERRIDES
from benchmarks.timing import Table, time_function
from uw_d2.checkpoint.loading import load_initial_weights
from uw_d2.config.loading import get_config
from uw_d2.data.catalog import get_dataset_classes, get_samples, register_view
from uw_d2.engine.data_preparation import fit_config_to_data
from uw_d2.engine.trainer import Trainer
from uw_d2.inference.loading import load_model
from uw_d2.media.image_io import read_image
from uw_d2.structures.dataset import Sample
from uw_d2.structures.types import ImageArray

type Throughputs = dict[str, float]

IMAGE_SIZE, BATCH_SIZE = (360, 640), 16
WARMUP_STEPS, TIMED_STEPS = 40, 100
MAX_DETECTIONS, MIN_SCORE = 10, 0.05
_IMAGE_COUNT = 64
_OVERRIDES = [
    *("INPUT.WINDOW.SIZE", 0, "INPUT.MIN_SIZE_TRAIN", (360, 360), "INPUT.MAX_SIZE_TRAIN", 640),
    *("INPUT.ROTATION.PROBABILITY", 0, "SOLVER.IMS_PER_BATCH", BATCH_SIZE, "SEED", 0),
    *("SOLVER.MAX_ITER", WARMUP_STEPS + TIMED_STEPS + 1, "DATASETS.TEST", ()),
]
# Runs in the peer's environment. Its argument is a JSON file of the constants above.
_ULTRALYTICS_SCRIPT = """
import json, statistics, sys, time
import cv2, torch
from ultralytics import YOLO

job = json.load(open(sys.argv[1]))
times, results = [], {}

class Finished(Exception):
    pass

def record_time(trainer, steps=[0]):
    steps[0] += 1
    if steps[0] in job["steps"]:
        torch.cuda.synchronize()
        times.append(time.perf_counter())
        if len(times) == 2:
            raise Finished

model = YOLO("yolo26n-seg.yaml")
model.add_callback("on_train_batch_end", record_time)
try:
    model.train(data=job["data"], project=job["directory"], batch=job["batch"], imgsz=640,
                rect=True, cache="ram", deterministic=False, plots=False, val=False, epochs=100)
except Finished:
    results["train"] = job["batch"] * (job["steps"][1] - job["steps"][0]) / (times[1] - times[0])

model, images = YOLO("yolo26n-seg.yaml"), [cv2.imread(path) for path in job["images"]]
for size in (1, job["batch"]):
    times, counts = [], []
    while sum(times[5:]) < job["seconds"]:
        batch = [images[(len(times) * size + n) % len(images)] for n in range(size)]
        start = time.perf_counter()
        outputs = model.predict(batch, quantize=16, conf=0, max_det=job["limit"], verbose=False)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
        counts += map(len, outputs)
    results[f"predict {size}"] = size / statistics.median(times[5:])
print(json.dumps(results | {"detections": statistics.fmean(counts)}))
"""


def measure_gpu_throughput(dataset: str, peer: Path, seconds: float) -> Table:
    """Time each model in a separate process, on the 640x360 images of ``dataset``.

    Args:
        dataset: A dataset's name under ``$DETECTRON2_DATASETS``.
        peer: A Python interpreter that has Ultralytics.
        seconds: How long to time each kind of prediction.
    """
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        mask_rcnn = pool.submit(_time_detectron2, dataset, seconds).result()
        fw, realtime = (
            pool.submit(_time_config, name, dataset, seconds).result()
            for name in ("fw", "realtime")
        )
    yolo = _time_ultralytics(dataset, peer, seconds)
    rows = [
        ("Mask R-CNN with AMP", mask_rcnn, mask_rcnn),
        ("`fw`", fw, mask_rcnn),
        ("YOLO26n-seg", yolo, yolo),
        ("`realtime`", realtime, yolo),
    ]
    return [
        {"model": name, "detections": f"{throughputs['detections']:.1f}"}
        | {
            key: f"{throughput:.0f} images/s, {throughput / reference[key]:.1f}x"
            for key, throughput in throughputs.items()
            if key != "detections"
        }
        for name, throughputs, reference in rows
    ]


def _time_config(name: str, dataset: str, seconds: float) -> Throughputs:
    """Train the config ``name`` with all its hooks, and predict through ``load_model``."""
    with tempfile.TemporaryDirectory() as directory:
        results = {"train": _time_training(Trainer(_build_config(name, [], dataset, directory)))}
        predictor: Any = load_model(directory)
    predictor = predictor.with_limit(MAX_DETECTIONS, MIN_SCORE)

    def predict(images: Sequence[ImageArray]) -> list[Any]:
        return predictor.predict_batch(images) if len(images) > 1 else [predictor(images[0])]

    return results | _time_prediction(predict, dataset, seconds)


def _time_detectron2(dataset: str, seconds: float) -> Throughputs:
    """Time ``DefaultTrainer`` and ``GeneralizedRCNN``, whose masks stay on the GPU."""
    overrides = [*DETECTRON2_OVERRIDES, "SOLVER.AMP.ENABLED", True]
    overrides += ["MODEL.WEIGHTS", get_config("fw").MODEL.WEIGHTS, "SOLVER.WARMUP_ITERS", 100]
    with tempfile.TemporaryDirectory() as directory:
        cfg = _build_config("baseline", overrides, dataset, directory)
        fit_config_to_data(cfg)
        logging.getLogger("detectron2").setLevel(logging.INFO)  # Prevents logging to stdout.
        trainer = DefaultTrainer(cfg)
        load_initial_weights(trainer.model, cfg, cfg.MODEL.WEIGHTS)
        results = {"train": _time_training(trainer)}
    model = trainer.model.eval()
    model.roi_heads.box_predictor.test_topk_per_image = MAX_DETECTIONS
    del trainer

    @torch.no_grad()
    @torch.autocast("cuda")
    def predict(images: Sequence[ImageArray]) -> list[Any]:
        outputs = model([{"image": torch.from_numpy(rgb).permute(2, 0, 1)} for rgb in images])
        torch.cuda.synchronize()
        return [output["instances"] for output in outputs]

    return results | _time_prediction(predict, dataset, seconds)


def _time_ultralytics(dataset: str, peer: Path, seconds: float) -> Throughputs:
    """Time Ultralytics without mosaics, with images in RAM, and predicting in fp16."""
    samples, classes = _select_samples(f"{dataset}_train"), get_dataset_classes(f"{dataset}_train")
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for kind in ("images", "labels"):
            (directory / kind).mkdir()
        # One long epoch, so that no time between epochs is counted.
        for index in range((WARMUP_STEPS + TIMED_STEPS + 1) * BATCH_SIZE):
            sample = samples[index % len(samples)]
            (directory / f"images/{index}{sample.image.suffix}").symlink_to(sample.image)
            (directory / f"labels/{index}.txt").write_text(_format_yolo_labels(sample, classes))
        (directory / "val.txt").write_text(f"./images/0{samples[0].image.suffix}\n")
        data = {"path": name, "train": "images", "val": "val.txt", "names": classes}
        (directory / "data.yaml").write_text(json.dumps(data))
        job = {
            "data": str(directory / "data.yaml"),
            "directory": name,
            "images": [str(x.image) for x in _select_samples(f"{dataset}_val")[:_IMAGE_COUNT]],
            "steps": [WARMUP_STEPS, WARMUP_STEPS + TIMED_STEPS],
            "batch": BATCH_SIZE,
            "limit": MAX_DETECTIONS,
            "seconds": seconds,
        }
        (directory / "job.json").write_text(json.dumps(job))
        command = [str(peer), "-c", _ULTRALYTICS_SCRIPT, str(directory / "job.json")]
        environment = os.environ | {"YOLO_OFFLINE": "true", "YOLO_VERBOSE": "false"}
        output = subprocess.check_output(command, env=environment, text=True)
    return dict(json.loads(output.splitlines()[-1]))


def _select_samples(name: str) -> list[Sample]:
    return [sample for sample in get_samples(name).values() if sample.size == IMAGE_SIZE]


def _format_yolo_labels(sample: Sample, classes: list[str]) -> str:
    lines = []
    for instance in sample.instances:
        if isinstance(instance.segmentation, list):
            points = np.reshape(max(instance.segmentation, key=len), (-1, 2)) / sample.size[::-1]
            lines.append([classes.index(instance.label), *points.clip(0, 1).ravel().tolist()])
    return "".join(" ".join(map(str, line)) + "\n" for line in lines)


def _build_config(name: str, overrides: list[Any], dataset: str, directory: str) -> CfgNode:
    cfg, split = get_config(name, [*overrides, *_OVERRIDES]), f"{dataset}_train"
    samples: dict[Any, Sample] = dict(enumerate(_select_samples(split), 1))
    cfg.DATASETS.TRAIN = (register_view(split, samples, get_dataset_classes(split)),)
    cfg.OUTPUT_DIR = directory
    return cfg


def _time_training(trainer: DefaultTrainer) -> float:
    times = []

    def record_time(trainer: DefaultTrainer) -> None:
        if trainer.iter in (WARMUP_STEPS, WARMUP_STEPS + TIMED_STEPS):
            torch.cuda.synchronize()
            times.append(time.perf_counter())

    trainer.register_hooks([CallbackHook(before_step=record_time)])
    trainer.train()
    return BATCH_SIZE * TIMED_STEPS / (times[1] - times[0])


def _time_prediction(
    predict: Callable[[Sequence[ImageArray]], list[Any]], dataset: str, seconds: float
) -> Throughputs:
    images = [read_image(x.image) for x in _select_samples(f"{dataset}_val")[:_IMAGE_COUNT]]
    results = {}
    for size in (1, BATCH_SIZE):
        batches = [batch for batch in batched(images, size, strict=False) if len(batch) == size]
        results[f"predict {size}"] = size / time_function(predict, batches, seconds)
    counts = [len(output) for batch in batches for output in predict(batch)]
    return results | {"detections": float(np.mean(counts))}
