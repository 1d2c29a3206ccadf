"""Exact validation loss, perplexity and bits per byte, for each set and for all together."""

import time

import torch
from composer import Callback, Logger, State

from llm.eval.totals import LossTotals, batch_totals
from llm.kernels.host_copy import finish_queued_work
from llm.parallel.mesh import ParallelDims
from llm.training.step import StepStatus


class ValidationMetrics(Callback):
    def __init__(self, status: StepStatus, parallel_dims: ParallelDims, byte_lengths: torch.Tensor) -> None:
        self.status, self.parallel_dims, self.byte_lengths = status, parallel_dims, byte_lengths
        self._sums: dict[str, torch.Tensor] = {}
        self._started: float | None = None

    def eval_start(self, state: State, logger: Logger) -> None:
        if self._started is None:  # the first of the validation sets
            finish_queued_work()
            self._started = time.perf_counter()

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        sums = batch_totals(state.outputs, state.batch, self.byte_lengths)
        self._sums[state.dataloader_label] = sums + self._sums.get(state.dataloader_label, 0)

    def eval_after_all(self, state: State, logger: Logger) -> None:
        by_weights: dict[str, dict[str, torch.Tensor]] = {}
        for label, sums in self._sums.items():
            weights, slash, name = label.rpartition("/")  # nothing for the live ones, or `average/<name>`
            by_weights.setdefault(f"{weights}{slash}eval", {})[name] = sums
        self._sums, sets = {}, {}
        for key, own in by_weights.items():
            sets[key] = torch.stack(list(own.values())).sum(dim=0)
            sets |= {f"{key}/{name}": sums for name, sums in own.items() if len(own) > 1}
        metrics = {
            f"{metric}/{name}": value
            for name, sums in sets.items()
            for metric, value in LossTotals(*self.parallel_dims.dp_sum(sums.tolist())).metrics().items()
        }
        self.status.validated_step, self.status.val_loss = int(state.timestamp.batch), metrics.get("loss/eval")
        assert self._started is not None
        logger.log_metrics(metrics | {"time/validation": time.perf_counter() - self._started})
        self._started = None

    eval_standalone_end = eval_after_all
