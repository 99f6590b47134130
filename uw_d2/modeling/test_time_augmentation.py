"""``TEST.AUG`` for every model: Detectron2's own for R-CNNs, and the same views for the others."""

from collections.abc import Iterator
from typing import Any

import torch
from detectron2.config import CfgNode
from detectron2.modeling import DatasetMapperTTA, GeneralizedRCNN, GeneralizedRCNNWithTTA
from fvcore.transforms import HFlipTransform
from torch import nn
from torch.nn import functional as F
from torchvision.ops import nms

from uw_d2.data.dataset_mapper import get_output_size
from uw_d2.errors import UserError
from uw_d2.layers.box_ops import flip_boxes
from uw_d2.modeling.meta_arch.base import FULL_SIZE_MASKS
from uw_d2.modeling.meta_arch.instance_model import DetectionTensors, build_instances
from uw_d2.modeling.meta_arch.one_stage import RealtimeSegmenter
from uw_d2.modeling.meta_arch.rcnn import UnderwaterRCNN
from uw_d2.modeling.meta_arch.semantic_seg import UnderwaterSegmentor
from uw_d2.structures.duplicates import find_distinct_masks
from uw_d2.structures.masks import Mask
from uw_d2.structures.types import Record
from uw_d2.utils.distributed import unwrap_model


def build_tta_model(cfg: CfgNode, model: nn.Module) -> nn.Module:
    """Wrap ``model`` so that it merges its predictions on the sizes and flips of ``TEST.AUG``."""
    model = unwrap_model(model)
    wrappers: dict[type, Any] = {
        UnderwaterRCNN: _RCNNWithTTA,
        GeneralizedRCNN: GeneralizedRCNNWithTTA,
        RealtimeSegmenter: _OneStageWithTTA,
        UnderwaterSegmentor: _SegmentorWithTTA,
    }
    for model_class, wrapper in wrappers.items():
        if isinstance(model, model_class):
            return wrapper(cfg, model).train(model.training)
    raise UserError(f"TEST.AUG.ENABLED is True, but {type(model).__name__} does not support it.")


class _RCNNWithTTA(GeneralizedRCNNWithTTA):
    """Detectron2's wrapper bypasses the model's postprocessing, which suppresses duplicates."""

    def __call__(self, batched_inputs: list[Record]) -> list[Record]:
        outputs: list[Record] = super().__call__(batched_inputs)
        for output in outputs:
            if (instances := output["instances"]).has("pred_masks"):
                masks = [Mask(0, 0, bitmap) for bitmap in instances.pred_masks.bool().cpu().numpy()]
                indices = find_distinct_masks(masks, instances.pred_classes.tolist())
                output["instances"] = instances[torch.tensor(indices, dtype=torch.long)]
        return outputs


class _ModelWithTTA(nn.Module):
    def __init__(self, cfg: CfgNode, model: Any) -> None:
        super().__init__()
        self.model, self._mapper = model, DatasetMapperTTA(cfg)

    def forward(self, batched_inputs: list[Record]) -> list[Record]:
        """Return the merged output for each input, in the wrapped model's format."""
        return list(map(self._predict, self.model.enhance_inputs(batched_inputs)))

    def _predict(self, record: Record) -> Record:
        raise NotImplementedError

    def _iterate_views(self, record: Record) -> Iterator[tuple[torch.Tensor, bool]]:
        """Yield each augmented image, and whether it is flipped."""
        for view in self._mapper(record):
            transforms = view["transforms"].transforms
            yield view["image"], any(isinstance(step, HFlipTransform) for step in transforms)


class _OneStageWithTTA(_ModelWithTTA):
    """Pools the views' detections. NMS keeps the best of each instance, with that view's mask."""

    def _predict(self, record: Record) -> Record:
        model, (height, width) = self.model, record["image"].shape[1:]
        thresholds = torch.full_like(model.head.scores.bias, model.threshold)
        views = []
        for image, is_flipped in self._iterate_views(record):
            view = model.detect(image, thresholds, torch.tensor(model.limit))
            scale = view.boxes.new_tensor([width / image.shape[2], height / image.shape[1]] * 2)
            view = view._replace(boxes=view.boxes * scale, frames=view.frames * scale)
            if is_flipped:
                boxes, mask_boxes = flip_boxes(view.boxes, width), flip_boxes(view.frames, width)
                view = view._replace(boxes=boxes, masks=view.masks.flip(2), frames=mask_boxes)
            views.append(view)
        pooled = DetectionTensors(*map(torch.cat, zip(*views, strict=True)))
        keep = nms(pooled.boxes, pooled.scores, model.nms_threshold)[: model.limit]
        merged = DetectionTensors(*(field[keep] for field in pooled))
        return {"instances": build_instances(merged, record)}


class _SegmentorWithTTA(_ModelWithTTA):
    """Averages the views' probabilities."""

    def _predict(self, record: Record) -> Record:
        grids = []
        for image, is_flipped in self._iterate_views(record):
            grid = self.model.segment(image)
            grids.append(grid.flip(2) if is_flipped else grid)
        size = max(grid.shape[1:] for grid in grids)
        if record.get(FULL_SIZE_MASKS, True):
            size = get_output_size(record)
        total = sum(F.interpolate(grid[None], size, mode="bilinear")[0] for grid in grids)
        return {"sem_seg": total / len(grids)}
