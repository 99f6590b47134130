"""Compatibility with a generator that the first release trained, in fp32 on a CPU with `PRESET`.

The fixture holds a synthetic source image with its labels, the output directory of `generate`,
and the generator's sample 0.
"""

import shutil
from pathlib import Path

import numpy as np
import torch

from uw_d2.generate.consingan import trainer
from uw_d2.generate.consingan.presets import PRESETS, Preset
from uw_d2.workflows import generate as generate_workflow

FIXTURE_DIRECTORY = Path(__file__).parents[2] / "fixtures" / "format_1_generator"
PRESET = Preset(80, 32, 8, (50, 25, 25), 1e-3, critic_steps=1)


def test_format_1_generator_loads_without_training_and_reproduces_sample(tmp_path, monkeypatch):
    samples = []

    def record_sample(source, crop, model, count, rejection_counts):
        samples.append(model.generate_sample(0))
        return []

    monkeypatch.setitem(PRESETS, "fast", PRESET)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(trainer, "get_compute_dtype", lambda precision, device: torch.float32)
    monkeypatch.delattr(trainer.ConSinGAN, "train")
    monkeypatch.setattr(generate_workflow, "generate_consingan_samples", record_sample)
    output_directory = shutil.copytree(FIXTURE_DIRECTORY / "output", tmp_path / "output")
    (checkpoint_path,) = output_directory.glob("generators/*")

    summary = generate_workflow.generate_samples(FIXTURE_DIRECTORY / "seabed.png", output_directory)

    assert not summary.failures
    assert list(output_directory.glob("generators/*")) == [checkpoint_path]
    expected = np.load(FIXTURE_DIRECTORY / "expected_sample.npy")
    np.testing.assert_allclose(samples, [expected], atol=1e-4)
