import pytest
import torch
from torch.nn import functional as F

from benchmarks.model_complexity import measure_complexity
from reproduction import published_results
from uw_d2 import UserError, get_config
from uw_d2.checkpoint.loading import build_checked_model, load_state_strictly
from uw_d2.config.loading import config_from_dict, config_to_dict, set_classes
from uw_d2.modeling.sem_seg_heads.blocks import build_atrous_block
from uw_d2.modeling.sem_seg_heads.caspp import CASPP
from uw_d2.modeling.sem_seg_heads.dchac import DCHAC
from uw_d2.modeling.sem_seg_heads.losses import (
    compute_class_fractions,
    compute_cross_entropy_loss,
    compute_dice_loss,
    compute_distillation_loss,
)


def compute_receptive_field(module, length):
    """The input pixels that the middle output depends on."""
    for parameter in module.eval().parameters():
        parameter.data.fill_(0.1)
    x = torch.ones(1, 2, length, length, requires_grad=True)
    module(x)[0, 0, length // 2, length // 2].backward()
    return x.grad[0, 0]


def test_dchac_receptive_field_is_17_pixels_without_gaps():
    from detectron2.layers import ShapeSpec

    block = DCHAC([ShapeSpec(channels=2, stride=4)], 2, False).blocks[0]
    assert torch.equal(
        compute_receptive_field(block, 21) > 0, F.pad(torch.ones(17, 17), [2] * 4) > 0
    )


def test_caspp_has_the_papers_dilations_and_global_pooling():
    row = compute_receptive_field(CASPP(2, 2), 31)[15]
    assert row.min() > 0
    assert ((row > 2 * row.min()).nonzero().ravel() - 15).tolist() == [-13, -9, -5, 0, 5, 9, 13]


@pytest.mark.parametrize("residual", [False, True])
def test_atrous_block_starts_pointwise_and_all_taps_get_gradients(residual):
    torch.manual_seed(0)
    block, x = build_atrous_block(8, 5, residual), torch.randn(2, 8, 12, 12)
    order = torch.randperm(12)
    assert torch.allclose(block(x)[..., order], block(x[..., order]), atol=1e-5)
    assert torch.corrcoef(torch.stack([x.ravel(), block(x).ravel()]))[0, 1] > 0.9
    (block(x) * torch.randn_like(x)).sum().backward()
    assert next(block.parameters()).grad.abs().sum((0, 1)).min() > 0


def test_taps_outside_the_crop_stay_zero():
    pyramid = CASPP(4, 4)
    optimizer = torch.optim.SGD(pyramid.parameters(), 0.1)
    pyramid(torch.randn(2, 4, 8, 8)).square().mean().backward()
    optimizer.step()
    reached = [int((branch[0].weight.abs().sum((0, 1)) > 0).sum()) for branch in pyramid.atrous]
    assert reached == [9, 1, 1]


def test_config_stored_without_the_residual_key_builds_the_plain_network():
    cfg = get_config("semantic_realtime")
    stored = config_to_dict(cfg)
    del stored["MODEL"]["SEM_SEG_HEAD"]["RESIDUAL"]
    state = build_checked_model(config_from_dict(stored)).state_dict()
    assert "sem_seg_head.encoder.blocks.2.3.0.weight" in state
    with pytest.raises(UserError, match="does not fit"):
        load_state_strictly(build_checked_model(cfg), state, "plain.pth")


def test_ablation_rows_differ_and_all_their_weights_get_gradients():
    sizes = set()
    for row in (
        *published_results.TRAINING_STUDIES["p2-table6"][1:5],
        published_results.SEMANTIC_METHOD_ROWS[0],
    ):
        cfg = get_config(row.config, [*row.settings, "MODEL.DEVICE", "cpu"])
        set_classes(cfg, ["a", "b"])
        model = build_checked_model(cfg).train()
        record = {"image": torch.rand(3, 50, 70) * 255, "sem_seg": torch.randint(2, (50, 70))}
        sum(model([record, record]).values()).backward()
        assert all(tensor.grad is not None for tensor in model.parameters() if tensor.requires_grad)
        sizes.add(sum(tensor.numel() for tensor in model.parameters()))
    assert len(sizes) == 5


def test_complexity_matches_the_paper():
    assert measure_complexity("semantic_realtime", 0)["work"] <= 1.8
    cfg = get_config("semantic")
    set_classes(cfg, list("abcdefgh"))
    weights = sum(tensor.numel() for tensor in build_checked_model(cfg).parameters())
    assert weights == pytest.approx(9.6e6, rel=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_low_resolution_loss_equals_per_pixel_cross_entropy(seed):
    torch.manual_seed(seed)
    logits, labels = torch.randn(2, 3, 4, 5), torch.randint(4, (2, 16, 20))
    labels[labels == 3] = 255
    expected = F.cross_entropy(F.interpolate(logits, scale_factor=4), labels, ignore_index=255)
    assert compute_cross_entropy_loss(
        logits, compute_class_fractions(labels, 3, 4)
    ) == pytest.approx(expected.item())


def test_batch_without_labeled_pixels_has_zero_loss():
    logits, fractions = (
        torch.randn(1, 3, 2, 2),
        compute_class_fractions(torch.full((1, 8, 8), 255), 3, 4),
    )
    assert (
        compute_cross_entropy_loss(logits, fractions) == compute_dice_loss(logits, fractions) == 0
    )


def test_distillation_gradient_equals_that_of_kl_divergence():
    torch.manual_seed(0)
    logits, teacher_logits = torch.randn(2, 3, 4, 5, requires_grad=True), torch.randn(2, 3, 4, 5)
    labels = torch.zeros(2, 4, 5, dtype=torch.uint8)
    labels[1] = 255
    (actual,) = torch.autograd.grad(
        compute_distillation_loss(logits, teacher_logits, compute_class_fractions(labels, 3, 1)),
        logits,
    )
    soft = [(tensor[0] / 2).log_softmax(0) for tensor in (logits, teacher_logits)]
    divergence = 4 * F.kl_div(*soft, log_target=True, reduction="sum") / 20
    assert torch.allclose(actual, torch.autograd.grad(divergence, logits)[0], atol=1e-6)
