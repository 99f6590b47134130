import shutil

import pytest

from tests.helpers import ROOT, build_image, build_square_shape, save_image, write_labelme_sample
from uw_d2.errors import UserError
from uw_d2.workflows.study import run_key
from uw_d2.workflows.study.run_key import HashedDataset
from uw_d2.workflows.study.runner import Variant


@pytest.fixture
def project(tmp_path):
    root = tmp_path / "project"
    for seed, name in enumerate(["train/a", "train/b", "val/c"]):
        write_labelme_sample(root / "data" / name, [build_square_shape()], seed)
    write_base_config(root, 0.01)
    (root / "config.yaml").write_text("_BASE_: base.yaml\n")
    return root


def write_base_config(root, learning_rate):
    base = ROOT / "configs/realtime.yaml"
    (root / "base.yaml").write_text(f"_BASE_: {base}\nSOLVER:\n  BASE_LR: {learning_rate}\n")


def build_variant(root):
    return Variant("none", str(root / "config.yaml"), HashedDataset(root / "data"))


CHANGES = {
    "label": lambda root: write_labelme_sample(root / "data/val/c", [build_square_shape(x=11)], 2),
    "image": lambda root: save_image(root / "data/train/a.png", build_image(9)),
    "split": lambda root: [shutil.move(x, root / "data/val") for x in root.glob("data/train/b.*")],
    "base config": lambda root: write_base_config(root, 0.02),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changed_input_changes_the_key(project, name):
    variant = build_variant(project)
    variant.require_unchanged()
    CHANGES[name](project)
    assert build_variant(project).key != variant.key
    with pytest.raises(UserError, match="changed during the study"):
        variant.require_unchanged()


def test_key_depends_on_version_but_not_on_location(project, tmp_path, monkeypatch):
    key = build_variant(project).key
    assert build_variant(shutil.copytree(project, tmp_path / "copy")).key == key
    monkeypatch.setattr(run_key, "__version__", "0.0.1")
    assert build_variant(project).key != key
