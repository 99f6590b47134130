import copy

import pytest
import timm
import torch
from detectron2.structures import ImageList
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision.ops import generalized_box_iou_loss

from uw_d2 import Trainer, get_config
from uw_d2.checkpoint.loading import load_initial_weights
from uw_d2.layers.batching import normalize_batch
from uw_d2.layers.box_ops import compute_generalized_iou
from uw_d2.layers.depthwise_conv import speed_up_depthwise
from uw_d2.modeling.dense_heads.detection_head import DenseHead
from uw_d2.modeling.dense_heads.dynamic_mask_head import sample_bilinear
from uw_d2.modeling.dense_heads.task_aligned_assigner import assign_locations
from uw_d2.modeling.meta_arch.instance_model import DetectionTensors, build_instances


def test_default_model_converges(realtime):
    assert realtime[1]["segm"]["AP50"] > 70
    assert realtime[1]["counts"]["classes"]["urchin"]["recall"] > 60


@given(st.integers(0, 999))
def test_bilinear_sampling_equals_grid_sample(seed):
    torch.manual_seed(seed)
    maps, batch_indices = torch.randn(3, 5, 7, 9), torch.randint(3, (4,))
    grid = torch.rand(4, 6, 6, 2) * 2.4 - 1.2
    expected = F.grid_sample(maps[batch_indices], grid, padding_mode="border", align_corners=False)
    actual = sample_bilinear(maps, batch_indices, (grid + 1) / 2 * torch.tensor([9, 7]))
    torch.testing.assert_close(actual, expected.permute(0, 2, 3, 1))


@given(st.integers(0, 999), st.integers(1, 6))
def test_assigned_locations_are_unique_and_inside_their_box(seed, count):
    torch.manual_seed(seed)
    outputs = DenseHead(4, [8, 16], 1, 2)([torch.randn(2, 4, size, size) for size in (12, 6)])
    corners, batch_indices = torch.rand(count, 2) * 60, torch.randint(2, (count,)).sort().values
    boxes = torch.cat([corners, corners + 1 + torch.rand(count, 2) ** 2 * 35], 1)
    locations, quality = assign_locations(
        outputs, batch_indices, boxes, torch.zeros_like(batch_indices)
    )
    objects, ranks = quality.nonzero().unbind(1)
    taken = list(
        zip(batch_indices[objects].tolist(), locations[objects, ranks].tolist(), strict=True)
    )
    assert len(set(taken)) == len(taken)
    assert set(batch_indices[objects].tolist()) == set(batch_indices.tolist())
    centers = outputs.centers[locations[objects, ranks]]
    assert ((boxes[objects, :2] - 8 < centers) & (centers < boxes[objects, 2:] + 8)).all()


@given(st.sampled_from([3, 5, 7]), st.integers(1, 2), st.integers(7, 12), st.booleans())
def test_depthwise_gradients_equal_pytorch(kernel, stride, size, bias):
    torch.manual_seed(0)
    plain_conv = nn.Conv2d(4, 4, kernel, stride, kernel // 2, groups=4, bias=bias)
    actual = copy.deepcopy(plain_conv)
    speed_up_depthwise(actual)
    x = torch.randn(2, 4, size, size + 1, requires_grad=True)
    gradients = [
        torch.autograd.grad(conv(x).square().sum(), [x, *conv.parameters()])
        for conv in (actual, plain_conv)
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "vit_small_patch14_reg4_dinov2"])
def test_dinov2_features_equal_timm(name):
    overrides = ["MODEL.DINO.NAME", f"{name}.lvd142m", "MODEL.DINO.STRIDE", 14]
    cfg = get_config("accurate", [*overrides, "MODEL.DINO.DEPTH", 0.25, "MODEL.DEVICE", "cpu"])
    model = Trainer.build_model(cfg)
    load_initial_weights(model, cfg, cfg.MODEL.WEIGHTS)
    reference = timm.create_model(f"{name}.lvd142m", pretrained=True).eval()
    images = torch.randn(1, 3, 518, 518, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        (expected,) = reference.forward_intermediates(
            images, [2], stop_early=True, intermediates_only=True
        )
        actual = model.backbone.dino.eval()(images)[:, -384:]
    expected = F.layer_norm(expected.movedim(1, 3), [384]).movedim(3, 1)
    assert (actual - expected).norm() / expected.norm() < 1e-3


def test_accurate_model_is_flip_equivariant():
    torch.manual_seed(0)
    overrides = ["MODEL.DINO.DEPTH", 0.25, "MODEL.PRECISION", "fp32", "MODEL.DEVICE", "cpu"]
    model = Trainer.build_model(
        get_config("accurate", [*overrides, "MODEL.ROI_HEADS.NUM_CLASSES", 2])
    )
    image = torch.randint(256, (3, 64, 96))
    with torch.no_grad():
        model.head.scores.weight.normal_(std=0.2)
        one, other = (
            model.eval().detect(view, torch.zeros(2), torch.tensor(3))
            for view in (image, image.flip(2))
        )
    torch.testing.assert_close(one.scores, other.scores)
    torch.testing.assert_close(one.boxes[:, 0], 96 - other.boxes[:, 2], atol=1e-3, rtol=0)
    torch.testing.assert_close(one.masks, other.masks.flip(2), atol=1e-3, rtol=0)


def test_detection_in_the_padding_is_dropped_before_its_mask_is_pasted():
    boxes = torch.tensor([[10.0, 10, 30, 30], [70, 55, 90, 63]])
    detections = DetectionTensors(boxes, torch.ones(2), torch.zeros(2), torch.ones(2, 8, 8), boxes)
    record = {"image": torch.zeros(3, 48, 64), "height": 96, "width": 128}
    instances = build_instances(detections, record)
    assert instances.pred_boxes.tensor.tolist() == [[20, 20, 60, 60]]
    assert instances.pred_masks[0, 22:58, 22:58].all()


def test_batch_is_normalized_and_padded_as_detectron2_does():
    images = [torch.randint(256, (3, *size), dtype=torch.uint8) for size in ((20, 40), (33, 7))]
    mean, std = torch.rand(2, 3, 1, 1) * 100 + 1
    expected = ImageList.from_tensors([(image - mean) / std for image in images], 32).tensor
    assert torch.equal(normalize_batch(images, mean, std, 32), expected)


@given(st.integers(0, 999))
def test_generalized_iou_equals_torchvisions(seed):
    torch.manual_seed(seed)
    first, second = torch.rand(2, 20, 2, 2).sort(2).values.flatten(2) * 50
    expected = 1 - generalized_box_iou_loss(first, second)
    torch.testing.assert_close(compute_generalized_iou(first, second), expected)
