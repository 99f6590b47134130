import pytest
from detectron2.config import get_cfg

from tests.helpers import ROOT
from uw_d2 import UserError, add_uw_config, get_config
from uw_d2.config.loading import get_config_names


@pytest.mark.parametrize("name", get_config_names())
def test_merge_from_file_gives_the_same_config(name):
    cfg = get_cfg()
    add_uw_config(cfg)
    cfg.merge_from_file(str(ROOT / "configs" / f"{name}.yaml"))
    assert cfg == get_config(name)


def test_file_anywhere_can_extend_a_shipped_config(tmp_path):
    (tmp_path / "mine.yaml").write_text("_BASE_: fl.yaml\nSOLVER: {EPOCHS: 3}", "utf-8-sig")
    cfg = get_config(tmp_path / "mine.yaml", ["SOLVER.BASE_LR", "1", "OUTPUT_DIR", "2027"])
    assert (cfg.INPUT.ENHANCER, cfg.SOLVER.EPOCHS) == ("lac", 3)
    assert (cfg.SOLVER.BASE_LR, cfg.OUTPUT_DIR) == (1, "2027")


def test_unknown_key_gets_a_suggestion(tmp_path):
    (tmp_path / "typo.yaml").write_text("SOLVER: {BASE_RL: 0.1}")
    for arguments in ([tmp_path / "typo.yaml"], ["fw", ["SOLVER.BASE_RL", "0.1"]]):
        with pytest.raises(UserError, match=r"SOLVER.BASE_RL. Did you mean SOLVER.BASE_LR"):
            get_config(*arguments)


@pytest.mark.parametrize("text", ["", "- 1", "MODEL: 3", "a: [", "_BASE_: bad.yaml", "_BASE_: no"])
def test_broken_file_is_named(tmp_path, text):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UserError, match=r"bad\.yaml"):
        get_config(tmp_path / "bad.yaml")


def test_config_runs_no_code(tmp_path):
    marker = tmp_path / "ran"
    (tmp_path / "a.yaml").write_text(f"SEED: !!python/object/apply:os.mkdir ['{marker}']")
    with pytest.raises(UserError):
        get_config(tmp_path / "a.yaml")
    assert not marker.exists()
