"""Measure the step's loss and gradient over all ranks, and clip the gradient."""

import math

import torch
import torch.distributed as dist
from composer import Callback, Logger, State

from llm.parallel.gradients import local_squared_norm
from llm.parallel.shards import local_shard
from llm.training.step import StepStatus


class Gradients(Callback):
    """Holds the step's one wait for the device, whose result clipping, the loss scaler and the NaN guard share.

    A callback that needs other values from the device starts a `HostCopy` before this one runs, and reads it later.
    """

    def __init__(self, status: StepStatus, clip_norm: float | None) -> None:
        self.status, self.clip_norm = status, clip_norm
        self._sums: list[torch.Tensor] = []

    def after_forward(self, state: State, logger: Logger) -> None:
        self._sums.append(torch.stack([state.outputs.nll, state.outputs.loss.detach()]))

    def after_train_batch(self, state: State, logger: Logger) -> None:
        status, world, optimizer = self.status, dist.get_world_size(), state.optimizers[0]
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        sums, self._sums = torch.stack(self._sums).sum(dim=0), []
        count = sums.new_full((1,), state.batch["counts"]["targets"])
        # Offloaded gradients have their norm on the host.
        squared_norm = state.device.tensor_to_device(local_squared_norm(grads, world, dist.get_rank()))
        own = torch.cat([sums, count, squared_norm[None]])
        every = own.new_empty(world * len(own))
        dist.all_gather_into_tensor(every, own)
        nll, loss, counts, squares = every.view(world, -1).T.tolist()

        status.loss = sum(nll) / sum(counts) if any(counts) else None
        status.grad_norm = math.sqrt(sum(squares)) / status.loss_scale
        status.bad_ranks = [rank for rank in range(world) if not math.isfinite(nll[rank] + loss[rank])]
        status.overflow = status.skipped = False
        factor = 1 / status.loss_scale
        if self.clip_norm is not None and self.clip_norm < status.grad_norm < math.inf:
            factor *= self.clip_norm / status.grad_norm
        if factor != 1:
            torch._foreach_mul_([local_shard(grad) for grad in grads], factor)

        means = [total / count for total, count in zip(nll, counts, strict=True) if count]
        worst = math.nan if status.bad_ranks else max(means, default=0.0)
        rate = optimizer.param_groups[0]["lr"]
        logger.log_metrics({"lr": rate, "grad_norm": status.grad_norm, "loss/train/worst_rank": worst})
