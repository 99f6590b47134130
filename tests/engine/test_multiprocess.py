"""Runs in processes of their own: killed, and several at once."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from tests.helpers import ROOT, SMALL_FW, run_python, write_text
from uw_d2.checkpoint.serialization import read_checkpoint
from uw_d2.workflows.evaluate import evaluate_model
from uw_d2.workflows.train import train_model

DATASETS = ["DATASETS.TRAIN", "('seabed_train',)", "DATASETS.TEST", "('seabed_val',)"]
SCRIPT = [str(ROOT / "tools/train_net.py"), "--config-file", str(ROOT / "configs/fw.yaml")]
# Runs the script. In a new run the second process dies at its third step; each leaves its weights.
SPY = """
import os, runpy, signal, sys, torch
from uw_d2 import Trainer
rank, run_step = os.environ["RANK"], Trainer.run_step
def step(self):
    if (rank, self.start_iter, self.iter) == ("1", 0, 2):
        os.kill(os.getpid(), signal.SIGKILL)
    run_step(self)
    weights = [weight for weight in self.model.parameters() if weight.requires_grad]
    torch.save({"steps": self.iter, "weights": weights}, f"{self.cfg.OUTPUT_DIR}/../rank{rank}.pt")
Trainer.run_step = step
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_run_killed_during_a_save_resumes_with_its_momentum(seabed, tmp_path):
    run = tmp_path / "run"
    overrides = [*SMALL_FW, *DATASETS, "OUTPUT_DIR", str(run), "SOLVER.CHECKPOINT_PERIOD", "1"]
    environment = os.environ | {"DETECTRON2_DATASETS": str(seabed.parent)}
    process = subprocess.Popen([sys.executable, *SCRIPT, *overrides], env=environment)
    try:
        deadline = time.monotonic() + 120
        while not ((run / "last_checkpoint").exists() and any(run.glob(".*.partial"))):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.002)
    finally:
        process.kill()
        process.wait()
    with (run / "metrics.json").open("a") as file:
        file.write('{"iteration": 9')

    state = read_checkpoint(run / "model_last.pth")
    momentum = state["trainer"]["_trainer"]["optimizer"]["state"]
    assert any(entry["momentum_buffer"].any() for entry in momentum.values())
    steps = state["iteration"] + 3
    train_model(seabed, run, resume=True, overrides=["SOLVER.MAX_ITER", str(steps)])
    assert f"Resuming after step {steps - 2}." in (run / "log.txt").read_text()
    assert read_checkpoint(run)["iteration"] == steps - 1
    assert not any(run.glob(".*.partial"))


def test_two_cpu_processes_survive_a_kill_and_end_with_one_model(seabed, trained, tmp_path):
    run, spy = tmp_path / "run", write_text(tmp_path / "spy.py", SPY)
    command = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    command += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", spy, *SCRIPT]
    command += ["--resume", "--minutes", 0.06, *SMALL_FW, *DATASETS, "OUTPUT_DIR", run]
    command += ["MODEL.WEIGHTS", trained[0], "SOLVER.CHECKPOINT_PERIOD", 2]
    # Precision is fixed because bfloat16 sums depend on the number of threads.
    command += ["MODEL.DEVICE", "cpu", "MODEL.PRECISION", "fp32"]
    environment = {"DETECTRON2_DATASETS": str(seabed.parent)}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    killed, done = (run_python(*command, env=environment, timeout=300) for _ in range(2))
    assert killed.returncode and "SIGKILL" in killed.stderr
    assert done.returncode == 0, done.stderr
    assert "World size: 2" in done.stderr and "Resuming after step 2." in done.stderr
    assert done.stdout.count("mask AP") == 1
    first, second = (torch.load(run.with_name(f"rank{n}.pt")) for n in range(2))
    assert first["steps"] == second["steps"]
    assert all(map(torch.equal, first["weights"], second["weights"]))
    logged = json.loads((run / "metrics.json").read_text().splitlines()[-1])["segm/AP"]
    assert logged == pytest.approx(evaluate_model(run, seabed)["segm"]["AP"], abs=0.01)
    assert logged > 5
