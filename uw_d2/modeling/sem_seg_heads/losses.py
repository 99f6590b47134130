"""Losses at the resolution of the head.

Each location's target is the fraction of its pixels that each class has. That keeps the position of
a boundary within the location, and costs far less than upsampling the logits to the image.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

_TEMPERATURE = 2


def compute_class_fractions(labels: Tensor, class_count: int, stride: int) -> Tensor:
    """Map ``labels`` ``(B, H, W)`` to ``(B, class_count, H / stride, W / stride)``.

    Ignored pixels count towards no class.
    """
    pixels = F.pixel_unshuffle(labels.clamp(max=class_count)[:, None], stride).long()
    fractions = torch.zeros(len(pixels), class_count + 1, *pixels.shape[2:], device=labels.device)
    return fractions.scatter_add_(1, pixels, fractions.new_full((), stride**-2).expand_as(pixels))[
        :, :-1
    ]


def compute_cross_entropy_loss(logits: Tensor, fractions: Tensor) -> Tensor:
    """Average over the labeled pixels, if any. Both arguments are ``(B, classes, H, W)``."""
    return -(fractions * logits.log_softmax(1)).sum() / fractions.sum().clamp(min=1)


def compute_dice_loss(logits: Tensor, fractions: Tensor) -> Tensor:
    """Dice loss of ``logits`` against ``fractions``, with equal class weights, as in mIoU."""
    probabilities = logits.softmax(1) * fractions.sum(1, keepdim=True)
    intersection, denominator, area = (
        term.sum((0, 2, 3))
        for term in (probabilities * fractions, probabilities**2 + fractions**2, fractions)
    )
    is_present = area > 0
    return ((1 - 2 * intersection / (denominator + 1)) * is_present).sum() / is_present.sum().clamp(
        min=1
    )


def compute_distillation_loss(logits: Tensor, teacher_logits: Tensor, fractions: Tensor) -> Tensor:
    """Hinton et al.'s loss against softened ``teacher_logits``, where ``fractions`` has labels."""
    softened = (teacher_logits / _TEMPERATURE).softmax(1) * fractions.sum(1, keepdim=True)
    return _TEMPERATURE**2 * compute_cross_entropy_loss(logits / _TEMPERATURE, softened)
