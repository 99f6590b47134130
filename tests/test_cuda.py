import numpy as np
import pytest
import torch
from detectron2.engine.hooks import CallbackHook

from tests.helpers import SMALL_IMAGES
from uw_d2 import Trainer, get_config, load_model, register_dataset
from uw_d2.generate.consingan import trainer
from uw_d2.generate.consingan.presets import Preset
from uw_d2.media.image_io import read_image
from uw_d2.workflows.train import train_model

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize(
    ("config", "task", "score"),
    [
        ("fw_mobilenet", "segm", "AP50"),
        ("realtime", "segm", "AP50"),
        ("semantic_realtime", "sem_seg", "mIoU"),
    ],
)
def test_model_trains_on_cuda_and_predicts_the_same_on_cpu(
    seabed, tmp_path, config, task, score, precision
):
    overrides = [*SMALL_IMAGES, "MODEL.PRECISION", precision, "SOLVER.MAX_ITER", 300]
    assert (
        train_model(seabed, tmp_path / "run", config=config, overrides=overrides)[task][score] > 50
    )

    images = list(map(read_image, sorted((seabed / "val").glob("*.jpg"))))
    on_gpu, cpu_model = (
        load_model(tmp_path / "run", overrides=["MODEL.DEVICE", device, "MODEL.PRECISION", "fp32"])
        for device in ("cuda", "cpu")
    )
    on_cpu = list(map(cpu_model, images))
    for _ in range(2):
        for predictions in (list(map(on_gpu, images)), *map(on_gpu.predict_batch, [images] * 2)):
            for actual, expected in zip(predictions, on_cpu, strict=True):
                if task == "sem_seg":
                    assert np.mean(actual.indices == expected.indices) > 0.999
                else:
                    assert abs(len(actual) - len(expected)) <= 1 < len(expected)
                    top_box = expected.detections[0].box
                    assert any(x.box == pytest.approx(top_box, abs=0.5) for x in actual)
        images, on_cpu = images[::-1], on_cpu[::-1]


@pytest.mark.parametrize("config", ["realtime", "semantic_realtime"])
def test_training_steps_do_not_synchronize(seabed, tmp_path, config):
    register_dataset("cuda", seabed)
    cfg = get_config(config, [*SMALL_IMAGES, "SOLVER.MAX_ITER", 40, "OUTPUT_DIR", tmp_path])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("cuda_train",), ()
    trainer = Trainer(cfg)

    def forbid_synchronization(trainer):
        torch.cuda.set_sync_debug_mode("error" if 20 <= trainer.iter < 39 else "default")

    trainer.register_hooks([CallbackHook(before_step=forbid_synchronization)])
    try:
        trainer.train()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert next(iter(trainer.data_loader))[0]["image"].is_pinned()


def test_generator_repeats_from_its_seed(monkeypatch):
    planes = np.random.default_rng(0).uniform(-1, 1, (40, 40, 3)).astype(np.float32)

    def sample():
        model = trainer.ConSinGAN(planes, Preset(40, 40, 16, (20, 20, 20)), 0, "cuda")
        list(model.train())
        return model.generate_sample(0)

    monkeypatch.setattr(trainer, "_MIN_CONTRAST_RATIO", 0)
    assert np.array_equal(sample(), sample())
