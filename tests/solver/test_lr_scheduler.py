import pytest
import torch
from detectron2.projects.deeplab import build_lr_scheduler

from uw_d2 import UserError, get_config
from uw_d2.solver.lr_scheduler import ProgressLR, resolve_schedule


def build_scheduler(overrides=(), steps_per_epoch=10, build=None):
    cfg = get_config("fw", ["SOLVER.BASE_LR", 1, *overrides])
    resolve_schedule(cfg, steps_per_epoch)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    return build(cfg, optimizer) if build else ProgressLR(optimizer, cfg.SOLVER)


def collect_learning_rates(scheduler, step_count):
    learning_rates = []
    for _ in range(step_count):
        learning_rates.append(scheduler.optimizer.param_groups[0]["lr"])
        scheduler.optimizer.step()
        scheduler.step()
    return learning_rates


@pytest.mark.parametrize("steps_per_epoch", [10, 100])
def test_schedule_in_epochs_follows_the_dataset_size(steps_per_epoch):
    scheduler = build_scheduler(steps_per_epoch=steps_per_epoch)
    rates = collect_learning_rates(scheduler, 26 * steps_per_epoch)
    assert rates[0] < 0.01
    assert rates[steps_per_epoch] == rates[16 * steps_per_epoch - 1] == 1
    assert rates[16 * steps_per_epoch + 1] == pytest.approx(0.1)


def test_learning_rate_decays_at_same_progress_with_time_budget():
    scheduler = build_scheduler()
    factors = [scheduler.compute_factor(500, minutes / 26) for minutes in (1, 15, 17)]
    assert factors == pytest.approx([1, 1, 0.1])


@pytest.mark.parametrize("method", ["linear", "constant"])
@pytest.mark.parametrize("name", ["WarmupMultiStepLR", "WarmupCosineLR", "WarmupPolyLR"])
def test_learning_rates_match_detectron2(name, method):
    overrides = ["SOLVER.MAX_ITER", 200, "SOLVER.STEPS", (100, 180), "SOLVER.WARMUP_ITERS", 20]
    overrides += ["SOLVER.LR_SCHEDULER_NAME", name, "SOLVER.WARMUP_METHOD", method]
    actual, expected = (
        collect_learning_rates(build_scheduler(overrides, build=build), 200)
        for build in (None, build_lr_scheduler)
    )
    # Within a linear warm-up, Detectron2 takes the cosine's value at the warm-up's end.
    assert actual[:20] == pytest.approx(expected[:20], rel=0.1)
    assert actual[20:] == pytest.approx(expected[20:])


def test_unknown_scheduler_name_is_refused():
    with pytest.raises(UserError, match=r"SOLVER\.LR_SCHEDULER_NAME is 'OneCycle'"):
        build_scheduler(["SOLVER.LR_SCHEDULER_NAME", "OneCycle"])
