"""Training in several processes, on CPUs as well as GPUs."""

import os
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import create_ddp_model
from detectron2.utils import comm
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from uw_d2.utils.compat import set_local_process_group


def join_torchrun(device: str) -> None:
    """Under ``torchrun``, join the process group for ``device``. Detectron2 does not by itself."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        return
    is_cuda = device.startswith("cuda")
    if is_cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if is_cuda else "gloo")
    set_local_process_group(dist.new_subgroups(int(os.environ["LOCAL_WORLD_SIZE"]))[0])


def wrap_distributed_model(model: nn.Module, **options: Any) -> nn.Module:
    """Call ``create_ddp_model`` with ``options``; its default ``device_ids`` fail on a CPU."""
    if next(model.parameters()).is_cpu:
        options["device_ids"] = None
    wrapped: nn.Module = create_ddp_model(model, **options)
    return wrapped


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return ``model`` without its ``DistributedDataParallel`` wrapper, if it has one."""
    return model.module if isinstance(model, DistributedDataParallel) else model


def broadcast_from_main[T](value: T) -> T:
    """Return the main process's ``value``, so that all processes decide alike."""
    return comm.all_gather(value)[0]
