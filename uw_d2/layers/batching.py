"""Assembling per-image tensors into batches on the model's device, without waiting for it."""

from collections.abc import Sequence
from typing import Any

import torch
from detectron2.structures import BitMasks, Boxes, Instances
from torch import Tensor
from torch.nn import functional as F

type Images = Tensor | Sequence[Tensor]
"""``(B, 3, H, W)``, or ``B`` tensors ``(3, H, W)`` whose sizes may differ; values are 0 to 255."""


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Return ``tensor`` on ``device``. A copy to a GPU is pinned and asynchronous."""
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_instances_to_device(instances: Instances, device: torch.device) -> Instances:
    """Like ``Instances.to``, which blocks, but with ``copy_to_device`` for each field."""

    def copy_field(value: Any) -> Any:
        if type(value) in (Boxes, BitMasks):
            return type(value)(copy_to_device(value.tensor, device))
        return copy_to_device(value, device) if isinstance(value, Tensor) else value

    fields = {name: copy_field(value) for name, value in instances.get_fields().items()}
    return Instances(instances.image_size, **fields)


def repeat_batch_indices(counts: Sequence[int], device: torch.device) -> Tensor:
    """Return the image index of each entry of a flat list with ``counts[i]`` entries of image i."""
    indices = torch.repeat_interleave(torch.tensor(counts), output_size=sum(counts))
    return copy_to_device(indices, device)


def pad_to_common_size(
    tensors: Sequence[Tensor], multiple: int = 1, value: int = 0
) -> list[Tensor]:
    """Pad the last two dimensions at their ends, to one size that is a multiple of ``multiple``."""
    height, width = (
        round_up(max(tensor.shape[axis] for tensor in tensors), multiple) for axis in (-2, -1)
    )
    return [
        tensor
        if tensor.shape[-2:] == (height, width)
        else F.pad(tensor, (0, width - tensor.shape[-1], 0, height - tensor.shape[-2]), value=value)
        for tensor in tensors
    ]


def normalize_batch(images: Images, mean: Tensor, std: Tensor, multiple: int = 1) -> Tensor:
    """Stack ``images`` on the device of ``mean``, and normalize the batch as a whole.

    Args:
        mean: ``(3, 1, 1)``, subtracted from the pixel values.
        std: ``(3, 1, 1)``, which then divides them.
        multiple: The height and width are padded with zeros to a multiple of this.

    Returns:
        ``(B, 3, H, W)`` float32, in channels-last memory format.
    """
    device, has_equal_sizes = mean.device, True
    if isinstance(images, Tensor):
        batch = copy_to_device(images, device)
    else:
        batch = torch.stack(pad_to_common_size([copy_to_device(x, device) for x in images]))
        has_equal_sizes = all(image.shape == images[0].shape for image in images)
    batch = (batch.contiguous(memory_format=torch.channels_last).float() - mean) / std
    height, width = batch.shape[2:]
    if not has_equal_sizes:
        sizes = copy_to_device(torch.tensor([image.shape[1:] for image in images]), device)
        below = torch.arange(height, device=device)[:, None] >= sizes[:, 0, None, None, None]
        beside = torch.arange(width, device=device) >= sizes[:, 1, None, None, None]
        batch.masked_fill_(below | beside, 0)
    if multiple > 1:
        padding = 0, round_up(width, multiple) - width, 0, round_up(height, multiple) - height
        batch = F.pad(batch, padding)
    return batch.contiguous(memory_format=torch.channels_last)


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of ``multiple`` that is at least ``size``. Can be traced."""
    return (size + multiple - 1) // multiple * multiple
