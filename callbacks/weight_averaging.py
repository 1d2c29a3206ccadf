"""Keep averages of the weights, and have each validation see the weights that it is meant to."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.batch import Batch, split_batch
from llm.kernels.host_copy import HostCopy
from llm.optim.averages import EvalWeights, WeightAverage
from llm.parallel.ranks import Ranks
from llm.training.composer_model import LanguageModel
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")


class WeightAveraging(Callback):
    """A validation set labelled `average/<name>/<set>` sees that average; any other sees the live weights."""

    state_key = "Averaging"

    def __init__(self, weights: EvalWeights, model: LanguageModel, status: StepStatus, ranks: Ranks) -> None:
        self.weights, self.model, self.status, self.ranks = weights, model, status, ranks
        self._losses: dict[str, HostCopy] = {}  # by average: the summed loss of this rank's batch

    def batch_start(self, state: State, logger: Logger) -> None:
        done = int(state.timestamp.batch)
        for name, average in self.weights.averages.items():
            if not average.values and done >= average.start:
                self.weights.start_average(average)
                if done > average.start:
                    log.info(f"The average {name} is new, so it starts from the weights of step {done}.")
            every = average.config.train_loss_interval
            if average.values and every and (done + 1) % every == 0:
                self._losses[name] = self._loss(name, state)

    def _loss(self, average: str, state: State) -> HostCopy:
        """Before the step, so that the batch is as new to the average as to the live weights."""
        with self.weights.swapped_in(average), model_eval_mode(self.model), torch.no_grad():
            parts = split_batch(state.batch, state.device_train_microbatch_size)
            sums = [self.model(state.device.batch_to_device(part)).nll for part in parts]
        return HostCopy(sum(sums[1:], start=sums[0]))

    def batch_end(self, state: State, logger: Logger) -> None:
        for name, nll in self._losses.items():
            total, count = self.ranks.sum([nll.read().item(), state.batch["counts"]["targets"]])
            logger.log_metrics({f"loss/average/{name}/train": total / max(count, 1)})
        self._losses = {}
        for average in self.weights.averages.values():
            if average.values and not self.status.skipped:
                average.steps += 1
                if average.steps % average.period == 0:
                    self.weights.update_average(average)

    def eval_start(self, state: State, logger: Logger) -> None:
        kind, _, rest = state.dataloader_label.partition("/")
        self.weights.swap_in(rest.partition("/")[0] if kind == "average" and rest else None)

    def eval_end(self, state: State, logger: Logger) -> None:
        self.weights.swap_back()

    def state_dict(self) -> dict[str, Any]:
        return {name: [own.steps, own.updates] for name, own in self.weights.averages.items() if own.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, counts in state.items():
            if average := self.weights.averages.get(name):
                average.steps, average.updates = counts
            else:
                log.info(f"The average {name} is no longer in the config, so it is left behind.")


class AverageEvalLoader:
    """A validation set that is empty until its average has something to show."""

    def __init__(self, batches: Iterable[Batch], average: WeightAverage) -> None:
        self.batches, self.average = batches, average
        warnings.filterwarnings("ignore", "No batches were evaluated")  # Composer takes an empty set for a fault

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches if self.average.updates else ())
