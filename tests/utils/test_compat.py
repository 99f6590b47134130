"""Each private name of Detectron2 that we rely on, so that a change to one fails here first."""

import ast
import re
from pathlib import Path
from types import SimpleNamespace

import detectron2
import torch
from detectron2.config import get_cfg
from detectron2.engine import SimpleTrainer, TrainerBase, defaults
from detectron2.engine.hooks import BestCheckpointer
from detectron2.utils import comm

from tests.helpers import ROOT
from uw_d2 import Trainer
from uw_d2.config.loading import config_to_dict, flatten_config, get_config
from uw_d2.utils import compat


def test_only_compat_uses_private_names_of_detectron2():
    sources = (path.read_text() for path in Path(detectron2.__file__).parent.rglob("*.py"))
    pattern = r"(?m)(?:def |self\.|^)(_[A-Za-z]\w*)"
    detectron2_names = {name for source in sources for name in re.findall(pattern, source)}
    detectron2_names.remove("_fields")  # Public in a NamedTuple.
    violations = set()
    for path in [*ROOT.glob("uw_d2/**/*.py"), *ROOT.glob("tools/*.py")]:
        if path.name != "compat.py":
            violations |= {(path.name, x) for x in find_foreign_names(path) & detectron2_names}
    assert violations == set()


def find_foreign_names(path):
    """Return the names that a file reads or imports, but neither defines nor assigns."""
    used, defined = set(), set()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return used - defined


def test_no_class_overrides_a_private_method_of_detectron2():
    def find_subclasses(cls):
        return {x for child in type.__subclasses__(cls) for x in (child, *find_subclasses(child))}

    overrides = {
        (cls.__name__, name)
        for cls in find_subclasses(object)
        if str(cls.__module__).startswith("uw_d2.")
        for base in cls.__mro__
        if base.__module__.startswith(("detectron2.", "fvcore."))
        for name in vars(cls).keys() & vars(base).keys()
        if re.match(r"_[a-z]", name) and name != "_abc_impl"
    }
    assert overrides == set()


def test_default_trainer_builds_the_replaced_components(tiny_cfg):
    trainer = Trainer(tiny_cfg)
    assert trainer._trainer is trainer.train_loop
    assert type(trainer.checkpointer).__module__.startswith("uw_d2.")
    assert defaults.SimpleTrainer is SimpleTrainer


def test_batch_iterator_restarts_from_the_current_loader():
    model = torch.nn.Linear(1, 1)
    loop = SimpleTrainer(model, [1, 2], torch.optim.SGD(model.parameters()))
    assert next(compat.get_batch_iterator(loop)) == 1
    compat.reset_batch_iterator(loop)
    loop.data_loader = [3]
    assert list(compat.get_batch_iterator(loop)) == [3]


def test_best_checkpointer_names_are_found():
    trainer = TrainerBase()
    trainer.register_hooks([BestCheckpointer(1, None, "bbox/AP", file_prefix="best_box")])
    assert compat.get_best_checkpointer_names(trainer) == {"best_box"}


def test_local_process_group_is_the_one_that_comm_reads(monkeypatch):
    monkeypatch.setattr(comm, "_LOCAL_PROCESS_GROUP", None)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: group.rank)
    compat.set_local_process_group(SimpleNamespace(rank=3))
    assert comm.get_local_rank() == 3


def test_global_default_config_is_what_get_cfg_copies(monkeypatch):
    monkeypatch.setitem(compat.get_global_default_config(), "SEED", 123)
    assert get_cfg().SEED == 123


def test_stored_config_has_no_key_that_only_the_main_branch_knows():
    stored = flatten_config(config_to_dict(get_config("fw")))
    assert stored.keys().isdisjoint(compat.MAIN_BRANCH_DEFAULTS)
