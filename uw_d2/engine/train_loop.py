"""One optimizer step, on any device and in any precision, without waiting for a GPU."""

import math
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from detectron2.config import CfgNode
from detectron2.engine import SimpleTrainer
from detectron2.utils import comm
from detectron2.utils.events import EventStorage, get_event_storage
from torch import Tensor, nn

from uw_d2.errors import UserError
from uw_d2.utils.compat import get_batch_iterator, reset_batch_iterator
from uw_d2.utils.hardware import get_compute_dtype

METRICS_PERIOD = 20
"""Steps between reads of the losses from the device, unless a hook asks for them sooner."""


class DivergenceError(UserError):
    """The loss or gradient of the 0-based ``iteration`` was not finite."""

    def __init__(self, iteration: int) -> None:
        super().__init__(
            f"Training diverged at step {iteration + 1}: the loss is not finite. Nothing from that "
            "step on was saved. Lower SOLVER.BASE_LR, and add --resume to continue."
        )

    def __reduce__(self) -> Any:
        return UserError, self.args


class TrainLoop(SimpleTrainer):
    """``SimpleTrainer`` with loss scaling, clipping over the whole model, and deferred metrics.

    Args:
        transform_batch: Applied to each batch before the model.
    """

    def __init__(
        self,
        model: nn.Module,
        data_loader: Iterable[Any],
        optimizer: torch.optim.Optimizer,
        *,
        cfg: CfgNode,
        transform_batch: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(model, (), optimizer)  # Detectron2 0.6 would start the workers.
        self.data_loader, self._transform_batch = data_loader, transform_batch
        reset_batch_iterator(self)
        device = torch.device(cfg.MODEL.DEVICE)
        dtype = get_compute_dtype(cfg.MODEL.PRECISION, device)
        # UnderwaterModel applies autocast itself. SOLVER.AMP enables it for other models.
        self._autocast = device.type, dtype, cfg.SOLVER.AMP.ENABLED and dtype != torch.float32
        self.grad_scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        clip = cfg.SOLVER.CLIP_GRADIENTS
        is_clipped = clip.ENABLED and clip.CLIP_TYPE == "full_model"
        self._max_norm, self._norm_type = (
            clip.CLIP_VALUE if is_clipped else math.inf,
            clip.NORM_TYPE,
        )
        self._pending: list[tuple[EventStorage, int, list[str], Tensor]] = []
        self._diverged_at: int | None = None

    def run_step(self) -> None:
        start = time.perf_counter()
        batch = next(get_batch_iterator(self))
        get_event_storage().put_scalar("data_time", time.perf_counter() - start)
        if self._transform_batch:
            batch = self._transform_batch(batch)

        with torch.autocast(*self._autocast):
            losses = self.model(batch)
        losses = {"total_loss": losses} if isinstance(losses, Tensor) else losses
        values = torch.stack([loss.float().reshape(()) for loss in losses.values()])
        self.optimizer.zero_grad()
        self.grad_scaler.scale(values.sum()).backward()
        self.grad_scaler.unscale_(self.optimizer)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        norm = nn.utils.clip_grad_norm_(parameters, self._max_norm, self._norm_type, foreach=True)
        self.grad_scaler.step(self.optimizer)
        self.grad_scaler.update()

        metrics = torch.cat([values.detach(), norm.to(values)[None]])
        if comm.get_world_size() > 1:
            dist.all_reduce(metrics.div_(comm.get_world_size()))
        self._pending.append((get_event_storage(), self.iter, list(losses), metrics))
        if (self.iter + 1) % METRICS_PERIOD == 0 or len(self._pending) >= 2 * METRICS_PERIOD:
            self.require_finite_losses()

    def flush_metrics(self) -> None:
        """Read the pending losses from the device, and store each under its own iteration."""
        pending, self._pending = self._pending, []
        values = iter(torch.cat([entry[-1] for entry in pending]).tolist() if pending else ())
        for storage, iteration, names, _ in pending:
            losses, norm = {name: next(values) for name in names}, next(values)
            total = sum(losses.values())
            # With fp16, the loss scaler skips a step whose gradient overflowed.
            is_finite = math.isfinite(total if self.grad_scaler.is_enabled() else total + norm)
            if not is_finite and self._diverged_at is None:
                self._diverged_at = iteration
            if self._diverged_at is None:
                current_iteration, storage.iter = storage.iter, iteration
                storage.put_scalars(**losses | {"total_loss": total})
                storage.iter = current_iteration

    def require_finite_losses(self) -> None:
        """Raise ``DivergenceError`` if a loss or gradient so far was not finite."""
        self.flush_metrics()
        if self._diverged_at is not None:
            raise DivergenceError(self._diverged_at)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"grad_scaler": self.grad_scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Take the momentum from ``state``, and keep the learning rates of the current config."""
        groups = self.optimizer.state_dict()["param_groups"]
        optimizer_state = {"state": state["optimizer"]["state"], "param_groups": groups}
        # Format 1 checkpoints have no iteration here.
        super().load_state_dict({"iteration": 0} | state | {"optimizer": optimizer_state})
        if state["grad_scaler"]:
            self.grad_scaler.load_state_dict(state["grad_scaler"])


class LazyEventStorage(EventStorage):
    """Calls ``flush`` before each read, so that any hook sees the losses of the latest step."""

    def __init__(self, start_iter: int, flush: Callable[[], None]) -> None:
        super().__init__(start_iter)
        self._flush = flush

    def history(self, name: str) -> Any:
        self._flush()
        return super().history(name)

    def histories(self) -> Any:
        self._flush()
        return super().histories()

    def latest(self) -> Any:
        self._flush()
        return super().latest()

    def latest_with_smoothing_hint(self, *args: Any, **kwargs: Any) -> Any:
        self._flush()
        return super().latest_with_smoothing_hint(*args, **kwargs)
