"""Exact validation loss, perplexity and bits per byte, for each set and for all together."""

import torch
from composer import Callback, Logger, State

from llm.eval.totals import Totals, batch_totals
from llm.parallel.ranks import Ranks
from llm.step import StepStatus


class Validation(Callback):
    def __init__(self, status: StepStatus, ranks: Ranks, byte_lengths: torch.Tensor) -> None:
        self.status, self.ranks, self.byte_lengths = status, ranks, byte_lengths
        self._sums: dict[str, torch.Tensor] = {}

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
            for metric, value in Totals(*self.ranks.sum(sums.tolist())).metrics().items()
        }
        self.status.validated_step, self.status.val_loss = int(state.timestamp.batch), metrics.get("loss/eval")
        logger.log_metrics(metrics)

    eval_standalone_end = eval_after_all
