import os
import sys

import pytest
from hypothesis import settings

from tests.helpers import SMALL_FW, SMALL_IMAGES, write_patch_dataset
from uw_d2.cli.app import main
from uw_d2.generate.synthetic.seabed import write_seabed_dataset

# The hub's client overflows, now and then, on a timeout of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT") or 0) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

settings.register_profile("quick", max_examples=40, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
RUNS = {
    "trained": "instance",
    "realtime": "instance",
    "any_run": "instance",
    "semantic": "semantic",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share a trained model share a process, so that it is trained once."""
    for item in items:
        for group in {RUNS[name] for name in item.fixturenames if name in RUNS}:
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["UW_D2_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def seabed(tmp_path_factory, private_cache):
    directory = tmp_path_factory.mktemp("datasets") / "seabed"
    write_seabed_dataset(directory, {"train": 24, "val": 6}, size=(216, 288))
    return directory


@pytest.fixture(scope="session")
def trained(seabed, tmp_path_factory):
    """A finished run of a small FW, and its results."""
    from uw_d2.workflows.train import train_model

    directory = tmp_path_factory.mktemp("runs") / "seabed"
    return directory, train_model(
        seabed, directory, config="fw", overrides=[*SMALL_FW, "SOLVER.MAX_ITER", "300"]
    )


@pytest.fixture(scope="session")
def realtime(seabed, tmp_path_factory):
    """The same for the default model."""
    from uw_d2.workflows.train import train_model

    directory = tmp_path_factory.mktemp("runs") / "realtime"
    return directory, train_model(
        seabed, directory, overrides=[*SMALL_IMAGES, "SOLVER.MAX_ITER", "200"]
    )


@pytest.fixture(scope="session")
def semantic(tmp_path_factory):
    """A run on a directory of masks, its results, and that directory."""
    from uw_d2.workflows.train import train_model

    root = tmp_path_factory.mktemp("semantic")
    data = write_patch_dataset(root / "patches", {"train": 16, "val": 4})
    overrides = ["INPUT.MIN_SIZE_TEST", 96, "INPUT.MIN_SIZE_TRAIN", (96, 112), "SEED", 1]
    overrides += ["INPUT.MAX_SIZE_TEST", 192, "INPUT.WINDOW.SIZE", 96, "SOLVER.MAX_ITER", 50]
    return root / "run", train_model(data, root / "run", overrides=overrides), data


@pytest.fixture(scope="session", params=["trained", "realtime"])
def any_run(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def small_cfg(seabed, tmp_path):
    from uw_d2 import get_config, register_dataset

    register_dataset("small", seabed)
    cfg = get_config("fw", [*SMALL_FW, "SOLVER.MAX_ITER", 4, "OUTPUT_DIR", tmp_path / "run"])
    cfg.DATASETS.TRAIN, cfg.DATASETS.TEST = ("small_train",), ()
    return cfg


@pytest.fixture
def tiny_cfg(seabed, tmp_path):
    """Four steps of a tiny random one-stage model, for tests of the trainer's mechanics."""
    from uw_d2 import get_config, register_dataset

    register_dataset("tiny", seabed)
    overrides = [*SMALL_IMAGES, "MODEL.TIMM.NAME", "test_efficientnet", "MODEL.WEIGHTS", ""]
    overrides += ["MODEL.FPN.OUT_CHANNELS", 8, "SOLVER.IMS_PER_BATCH", 2, "SOLVER.MAX_ITER", 4]
    overrides += ["DATASETS.TRAIN", ("tiny_train",), "DATASETS.TEST", ("tiny_val",)]
    return get_config(
        "realtime", [*overrides, "MODEL.PRECISION", "fp32", "OUTPUT_DIR", tmp_path / "run"]
    )


@pytest.fixture
def uw_d2(monkeypatch, capsys):
    """Run the command; returns its exit status or error message, and its standard output."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["uw-d2", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return run
