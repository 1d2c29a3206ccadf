"""Score the multiple-choice tasks of `eval_tasks` during training."""

import logging
from collections.abc import Callable
from typing import Any

from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.eval.multiple_choice import MultipleChoiceTask
from llm.optim.averages import EvalWeights
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")


class TaskEvaluator(Callback):
    """Logs the live weights' accuracy on each task after each validation.

    In a run with no validation set Composer never validates, and `is_due` says at which steps to score instead.
    """

    state_key = "Tasks"

    def __init__(
        self,
        tasks: dict[str, MultipleChoiceTask],
        model: LanguageModel,
        weights: EvalWeights,
        is_due: Callable[[int], bool],
    ) -> None:
        self.tasks = tasks
        self.model = model
        self.weights = weights
        self.is_due = is_due

    def fit_start(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) == 0:
            self._evaluate_if_no_validation(state, logger)

    def batch_end(self, state: State, logger: Logger) -> None:
        self._evaluate_if_no_validation(state, logger)

    def eval_after_all(self, state: State, logger: Logger) -> None:
        self._evaluate(state, logger)

    def eval_standalone_end(self, state: State, logger: Logger) -> None:
        self._evaluate(state, logger)

    def _evaluate_if_no_validation(self, state: State, logger: Logger) -> None:
        if not state.evaluators and self.is_due(int(state.timestamp.batch)):
            self._evaluate(state, logger)

    def _evaluate(self, state: State, logger: Logger) -> None:
        net = self.model.net
        batch_tokens = state.device_train_microbatch_size * net.max_seq_len  # of the present stage
        with self.weights.swapped_in(None), model_eval_mode(self.model), self.model.autocast(net.device):
            ending_nll = {name: task.ending_nll(net, batch_tokens) for name, task in self.tasks.items()}
        for name, task in self.tasks.items():
            result = task.metrics(ending_nll[name], net.max_seq_len)
            logger.log_metrics({f"acc/{name}": result["acc"], f"acc_norm/{name}": result["acc_norm"]})
            log.info(f"step {int(state.timestamp.batch)}  {name}: {_format_result(result)}")


def _format_result(result: dict[str, Any]) -> str:
    text = f"acc {result['acc']:.4f}, acc_norm {result['acc_norm']:.4f} on {result['items']:,} items"
    if result["shortened"]:
        text += f", {result['shortened']:,} of them cut to max_seq_len"
    return text
