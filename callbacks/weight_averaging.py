"""Keep running averages of the weights, such as an EMA, and validate them beside the live weights."""

import logging
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.batch import Batch, split_batch
from llm.host_copy import HostCopy
from llm.optim.averages import EvalWeights, WeightAverage
from llm.parallel.ranks import Ranks
from llm.training.composer_model import LanguageModel
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")


class WeightAveraging(Callback):
    """Updates each average after the optimizer step, and swaps the right weights in for each validation set.

    A set labelled `average/<name>/<set>` is scored with that average, and any other set with the live weights.
    """

    state_key = "Averaging"

    def __init__(self, weights: EvalWeights, model: LanguageModel, status: StepStatus, ranks: Ranks) -> None:
        self.weights = weights
        self.model = model
        self.status = status
        self.ranks = ranks
        self._train_nll: dict[str, HostCopy] = {}  # by average: its summed loss on this rank's batch

    def batch_start(self, state: State, logger: Logger) -> None:
        steps_done = int(state.timestamp.batch)
        for name, average in self.weights.averages.items():
            if not average.values and steps_done >= average.start:
                self.weights.start_average(average)
                if steps_done > average.start:
                    log.info(f"The average {name} is new, so it starts from the weights of step {steps_done}.")

            # Scored before the step, so that the batch is as new to the average as it is to the live weights.
            interval = average.config.train_loss_interval
            if average.values and interval and (steps_done + 1) % interval == 0:
                self._train_nll[name] = self._score_batch(name, state)

    def _score_batch(self, average_name: str, state: State) -> HostCopy:
        """Return an average's summed loss on this rank's training batch, without waiting for the device."""
        losses = []
        with self.weights.swapped_in(average_name), model_eval_mode(self.model), torch.no_grad():
            for microbatch in split_batch(state.batch, state.device_train_microbatch_size):
                losses.append(self.model(state.device.batch_to_device(microbatch)).nll)
        return HostCopy(sum(losses[1:], start=losses[0]))

    def batch_end(self, state: State, logger: Logger) -> None:
        self._log_train_losses(state, logger)
        if not self.status.skipped:
            self._update_averages(int(state.timestamp.batch) - 1)

    def _log_train_losses(self, state: State, logger: Logger) -> None:
        for name, local_nll in self._train_nll.items():
            nll, num_targets = self.ranks.sum([local_nll.read().item(), state.batch["counts"]["targets"]])
            logger.log_metrics({f"loss/average/{name}/train": nll / max(num_targets, 1)})
        self._train_nll = {}

    def _update_averages(self, step: int) -> None:
        for average in self.weights.averages.values():
            if not average.values:  # it has not started yet
                continue
            average.steps += 1
            if average.steps % average.period.length_at(step) == 0:
                self.weights.update_average(average)

    def eval_start(self, state: State, logger: Logger) -> None:
        self.weights.swap_in(_average_for_label(state.dataloader_label))

    def eval_end(self, state: State, logger: Logger) -> None:
        self.weights.swap_back()

    def state_dict(self) -> dict[str, Any]:
        """Return the counters of the averages that have started. Their weights are saved with the model's."""
        averages = self.weights.averages
        return {name: [average.steps, average.updates] for name, average in averages.items() if average.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, (steps, updates) in state.items():
            average = self.weights.averages.get(name)
            if average is None:
                log.info(f"The average {name} is no longer in the config, so it is not loaded.")
                continue
            average.steps = steps
            average.updates = updates


def _average_for_label(label: str) -> str | None:
    """Return the name of the average that a validation set is to be scored with, or None for the live weights."""
    prefix, _, rest = label.partition("/")
    if prefix != "average" or not rest:
        return None
    return rest.partition("/")[0]


class AverageEvalLoader:
    """The validation batches for one average. It yields none until the average has had its first update."""

    def __init__(self, batches: Iterable[Batch], average: WeightAverage) -> None:
        self.batches = batches
        self.average = average
        warnings.filterwarnings("ignore", "No batches were evaluated")  # Composer takes an empty set for a mistake

    def __iter__(self) -> Iterator[Batch]:
        if self.average.updates == 0:
            return iter(())
        return iter(self.batches)
