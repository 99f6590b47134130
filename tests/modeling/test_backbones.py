import copy

import pytest
import timm
import torch
from detectron2.layers import ShapeSpec
from detectron2.modeling import build_backbone, build_resnet_backbone

from tests.helpers import SMALL_FW
from uw_d2 import Trainer, UserError, get_config
from uw_d2.checkpoint.loading import load_initial_weights
from uw_d2.layers.batch_norm_folding import fold_frozen_norms


def load_backbone(name, overrides):
    cfg = get_config(name, ["MODEL.DEVICE", "cpu", *overrides])
    model = Trainer.build_model(cfg)
    load_initial_weights(model, cfg, cfg.MODEL.WEIGHTS)
    return model.backbone.bottom_up.eval()


@pytest.mark.parametrize(
    ("config", "overrides", "reference"),
    [
        ("baseline", [], "resnet50.a1_in1k"),
        ("fw", SMALL_FW, "resnet18.a1_in1k"),
        ("fw_mobilenet", [], "mobilenetv2_100.ra_in1k"),
    ],
)
def test_pretrained_features_equal_timm(config, overrides, reference):
    images = torch.randn(1, 3, 64, 96, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = timm.create_model(reference, pretrained=True, features_only=True).eval()(images)
        features = load_backbone(config, overrides)(images)
    for actual, target in zip(features.values(), expected[1:], strict=True):
        assert (actual - target).norm() / target.norm() < 1e-4


@pytest.mark.parametrize(
    "invalid",
    [
        ["INPUT.FORMAT", "BGR"],
        ["MODEL.PIXEL_STD", [1.0, 1.0, 1.0]],
        ["MODEL.RESNETS.STRIDE_IN_1X1", True],
        ["MODEL.WEIGHTS", "hf://timm/mobilenetv2_100.ra_in1k"],
    ],
)
def test_config_incompatible_with_pretrained_weights_is_refused(invalid):
    with pytest.raises(UserError, match=r"needs|does not fit"):
        load_backbone("fw", [*SMALL_FW, *invalid])


@pytest.mark.parametrize(("name", "top"), [("fw", 5), ("fw_mobilenet", 5), ("baseline", 6)])
def test_only_the_baseline_has_p6(name, top):
    with torch.no_grad():
        levels = build_backbone(get_config(name))(torch.zeros(1, 3, 128, 128))
    sizes = {level: feature.shape[-1] for level, feature in levels.items()}
    assert sizes == {f"p{n}": 128 // 2**n for n in range(2, top + 1)}


@pytest.mark.parametrize("network", ["mobilenetv2_100", "resnet18", "convnext_atto"])
@pytest.mark.parametrize("norm", ["BN", "FrozenBN"])
def test_frozen_timm_stages_are_unchanged_while_the_others_train(network, norm):
    overrides = ["MODEL.TIMM.NAME", network, "MODEL.TIMM.NORM", norm]
    cfg = get_config("fw_mobilenet", [*overrides, "MODEL.BACKBONE.FREEZE_AT", 3])
    backbone = build_backbone(cfg).bottom_up
    images = torch.randn(2, 3, 64, 64)
    before, state = backbone.eval()(images), copy.deepcopy(backbone.state_dict())
    optimizer = torch.optim.AdamW(backbone.parameters(), 0.01)
    sum(feature.square().mean() for feature in backbone.train()(images).values()).backward()
    optimizer.step()
    after = backbone.eval()(images)
    assert [torch.equal(before[k], after[k]) for k in before] == [True, True, False, False]
    moved = [k for k, v in backbone.state_dict().items() if not torch.equal(v, state[k])]
    assert any("running" in k for k in moved) == (norm == "BN" and network != "convnext_atto")


def test_folding_changes_neither_outputs_nor_gradients_and_follows_updates():
    torch.manual_seed(0)
    cfg = get_config("fw", [*SMALL_FW, "MODEL.BACKBONE.FREEZE_AT", 2])
    unfolded = build_resnet_backbone(cfg, ShapeSpec(channels=3)).double()
    folded = copy.deepcopy(unfolded)
    fold_frozen_norms(folded)
    images = torch.randn(2, 3, 64, 64).double()
    for _ in range(2):
        for buffer in unfolded.buffers():
            buffer.uniform_(0.5, 1)
        folded.load_state_dict(unfolded.state_dict())
        for network in (unfolded, folded):
            with torch.no_grad():
                network(images)
            network.zero_grad()
            network(images)["res5"].mean().backward()
            torch.optim.SGD(network.parameters(), 1e-3, fused=True).step()
        with torch.no_grad():
            torch.testing.assert_close(folded(images), unfolded(images))
