"""Compute the exact validation loss, perplexity and bits per byte."""

import time

import torch
from composer import Callback, Logger, State
from torch import Tensor

from llm.eval.totals import LossTotals, batch_totals
from llm.host_copy import finish_queued_work
from llm.parallel.mesh import ParallelDims
from llm.training.step import StepStatus


class ValidationMetrics(Callback):
    """Adds up the loss over every token of each validation set, and logs metrics for each set and for all together.

    `byte_lengths` has the length in bytes of each token of the vocabulary.
    """

    state_key = "Validation"

    def __init__(self, status: StepStatus, parallel_dims: ParallelDims, byte_lengths: Tensor) -> None:
        self.status = status
        self.parallel_dims = parallel_dims
        self.byte_lengths = byte_lengths
        self._totals_by_label: dict[str, Tensor] = {}  # this rank's `LossTotals`, on the device
        self._started: float | None = None

    def eval_start(self, state: State, logger: Logger) -> None:
        if self._started is None:  # this is the first of the validation sets
            finish_queued_work()
            self._started = time.perf_counter()

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        label = state.dataloader_label
        totals = batch_totals(state.outputs, state.batch, self.byte_lengths)
        self._totals_by_label[label] = totals + self._totals_by_label.get(label, 0)

    def eval_after_all(self, state: State, logger: Logger) -> None:
        self._log_metrics(state, logger)

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        self._log_metrics(state, logger)

    def _log_metrics(self, state: State, logger: Logger) -> None:
        metrics = {}
        for suffix, local_totals in _totals_by_metric_suffix(self._totals_by_label).items():
            totals = LossTotals(*self.parallel_dims.dp_sum(local_totals.tolist()))
            for metric, value in totals.metrics().items():
                metrics[f"{metric}/{suffix}"] = value
        self._totals_by_label = {}

        self.status.validated_step = int(state.timestamp.batch)
        self.status.val_loss = metrics.get("loss/eval")
        assert self._started is not None
        metrics["time/validation"] = time.perf_counter() - self._started
        self._started = None
        logger.log_metrics(metrics)


def _totals_by_metric_suffix(totals_by_label: dict[str, Tensor]) -> dict[str, Tensor]:
    """Regroup the sets' totals under the endings of their metrics' names.

    The sets labelled `web` and `code` give `eval`, their sum, as well as `eval/web` and `eval/code`. A single set gives
    only `eval`. Those labelled `average/<name>/<set>` give `average/<name>/eval`, and so on, in the same way.
    """
    groups: dict[str, dict[str, Tensor]] = {}
    for label, totals in totals_by_label.items():
        prefix, slash, set_name = label.rpartition("/")
        groups.setdefault(f"{prefix}{slash}eval", {})[set_name] = totals

    totals_by_suffix = {}
    for suffix, totals_by_set in groups.items():
        totals_by_suffix[suffix] = torch.stack(list(totals_by_set.values())).sum(dim=0)
        if len(totals_by_set) > 1:
            for set_name, totals in totals_by_set.items():
                totals_by_suffix[f"{suffix}/{set_name}"] = totals
    return totals_by_suffix
