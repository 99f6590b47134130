"""The region proposal network, without Detectron2's loops over images."""

from collections.abc import Sequence

import torch
from detectron2.modeling import PROPOSAL_GENERATOR_REGISTRY
from detectron2.modeling.proposal_generator import RPN
from detectron2.structures import Boxes, ImageList, Instances
from detectron2.utils.events import get_event_storage
from torch import Tensor
from torch.nn import functional as F

from uw_d2.layers.batching import copy_to_device
from uw_d2.layers.box_ops import compute_nms_mask, is_nonempty
from uw_d2.modeling.sampling import (
    NEGATIVE,
    POSITIVE,
    gather_rows,
    match_boxes,
    stack_ground_truth_boxes,
    subsample_labels,
)

_MAX_NMS_ELEMENTS = 2**25
"""The NMS matrices grow with the square of ``PRE_NMS_TOPK``. Larger ones are left to Detectron2."""


@PROPOSAL_GENERATOR_REGISTRY.register()
class UnderwaterRPN(RPN):
    """``RPN`` with the same weights, losses and proposals, computed for the whole batch at once.

    The number of kernel launches and GPU synchronizations does not grow with the batch size.
    """

    def forward(
        self,
        images: ImageList,
        features: dict[str, Tensor],
        gt_instances: list[Instances] | None = None,
    ) -> tuple[list[Instances], dict[str, Tensor]]:
        """Return each image's proposals, and in training the losses. Arguments are as in RPN."""
        is_batchable = self.box_reg_loss_type == "smooth_l1" and self.anchor_boundary_thresh < 0
        if not (self.training and gt_instances and is_batchable):
            return super().forward(images, features, gt_instances)
        levels = [features[name] for name in self.in_features]
        anchors = self.anchor_generator(levels)
        logits, deltas = self.rpn_head(levels)
        logits = [level.permute(0, 2, 3, 1).flatten(1) for level in logits]
        deltas = [level.permute(0, 2, 3, 1).reshape(len(level), -1, 4) for level in deltas]
        losses = self._compute_losses(
            Boxes.cat(anchors).tensor, torch.cat(logits, 1), torch.cat(deltas, 1), gt_instances
        )
        return self.predict_proposals(anchors, logits, deltas, images.image_sizes), losses

    @torch.no_grad()
    def predict_proposals(
        self,
        anchors: list[Boxes],
        pred_objectness_logits: list[Tensor],
        pred_anchor_deltas: list[Tensor],
        image_sizes: Sequence[tuple[int, int]],
    ) -> list[Instances]:
        """Decode the best anchors of each level, and run NMS. Arguments are as in ``RPN``."""
        image_count, topk = len(image_sizes), self.pre_nms_topk[self.training]
        if torch.jit.is_tracing() or image_count * len(anchors) * topk**2 > _MAX_NMS_ELEMENTS:
            return super().predict_proposals(
                anchors, pred_objectness_logits, pred_anchor_deltas, image_sizes
            )
        boxes, logits = self._decode_best(anchors, pred_objectness_logits, pred_anchor_deltas, topk)
        limits = torch.tensor([(width, height) * 2 for height, width in image_sizes])
        boxes = boxes.clamp(min=0).minimum(copy_to_device(limits, boxes.device)[:, None, None])
        is_valid = is_nonempty(boxes, self.min_box_size) & logits.isfinite()
        keep = compute_nms_mask(boxes, is_valid, self.nms_thresh).flatten(1)

        limit = min(self.post_nms_topk[self.training], keep.shape[1])
        logits, order = logits.flatten(1).masked_fill(~keep, -torch.inf).topk(limit)
        boxes = gather_rows(boxes.flatten(1, 2), order)
        return [
            Instances(size, proposal_boxes=Boxes(boxes[i, :n]), objectness_logits=logits[i, :n])
            for i, (size, n) in enumerate(zip(image_sizes, keep.sum(1).tolist(), strict=True))
        ]

    def _decode_best(
        self, anchors: list[Boxes], logits: list[Tensor], deltas: list[Tensor], topk: int
    ) -> tuple[Tensor, Tensor]:
        """Return boxes ``(B, levels, topk, 4)`` and logits, ``-inf`` where a level is padded."""
        best_logits, best_indices, offset = [], [], 0
        for level in logits:
            values, indices = level.topk(min(topk, level.shape[1]))
            padding = 0, topk - values.shape[1]
            best_logits.append(F.pad(values, padding, value=-torch.inf))
            best_indices.append(F.pad(indices + offset, padding))
            offset += level.shape[1]
        indices = torch.cat(best_indices, 1)
        boxes = self.box2box_transform.apply_deltas(
            gather_rows(torch.cat(deltas, 1), indices).flatten(0, 1),
            Boxes.cat(anchors).tensor[indices.flatten()],
        )
        return boxes.view(len(indices), len(logits), topk, 4), torch.stack(best_logits, 1)

    def _compute_losses(
        self, anchors: Tensor, logits: Tensor, deltas: Tensor, gt_instances: list[Instances]
    ) -> dict[str, Tensor]:
        """Take ``anchors`` ``(A, 4)``, ``logits`` ``(B, A)`` and ``deltas`` ``(B, A, 4)``."""
        gt_boxes, image_count = stack_ground_truth_boxes(gt_instances), len(gt_instances)
        matches, labels = match_boxes(
            self.anchor_matcher, gt_boxes, anchors.expand(image_count, -1, -1)
        )
        indices, labels = subsample_labels(
            labels, self.batch_size_per_image, self.positive_fraction
        )
        is_positive, is_negative = labels == POSITIVE, labels == NEGATIVE
        sampled = anchors[indices]
        matched = gather_rows(gt_boxes, matches.gather(1, indices))
        targets = self.box2box_transform.get_deltas(
            sampled.flatten(0, 1), matched.where(is_positive[..., None], sampled).flatten(0, 1)
        )
        predicted = gather_rows(deltas, indices).flatten(0, 1)
        errors = F.smooth_l1_loss(predicted, targets, reduction="none", beta=self.smooth_l1_beta)
        losses = {
            "loss_rpn_cls": F.binary_cross_entropy_with_logits(
                logits.gather(1, indices),
                is_positive.float(),
                (is_positive | is_negative).float(),
                reduction="sum",
            ),
            "loss_rpn_loc": (errors * is_positive.view(-1, 1)).sum(),
        }
        counts = torch.stack([is_positive, is_negative]).sum((1, 2)).tolist()
        for name, count in zip(("pos", "neg"), counts, strict=True):
            get_event_storage().put_scalar(f"rpn/num_{name}_anchors", count / image_count)
        normalizer = self.batch_size_per_image * image_count
        return {
            name: loss * (self.loss_weight.get(name, 1.0) / normalizer)
            for name, loss in losses.items()
        }
