"""Score multiple-choice tasks at each validation."""

import logging
from collections.abc import Callable

from composer import Callback, Logger, State
from composer.utils import model_eval_mode

from llm.eval.multiple_choice import MultipleChoiceTask
from llm.optim.averages import EvalWeights
from llm.training.composer_model import LanguageModel

log = logging.getLogger("dalsegno")


class TaskEvaluator(Callback):
    def __init__(
        self,
        tasks: dict[str, MultipleChoiceTask],
        model: LanguageModel,
        weights: EvalWeights,
        batch_tokens: int,
        is_due: Callable[[int], bool],
    ) -> None:
        """`is_due` names the steps to score in a run with no validation set, where Composer never validates."""
        self.tasks, self.model, self.weights, self.batch_tokens, self.is_due = (
            tasks,
            model,
            weights,
            batch_tokens,
            is_due,
        )

    def fit_start(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) == 0:
            self.batch_end(state, logger)

    def batch_end(self, state: State, logger: Logger) -> None:
        if not state.evaluators and self.is_due(int(state.timestamp.batch)):
            self.eval_after_all(state, logger)

    def eval_after_all(self, state: State, logger: Logger) -> None:
        net = self.model.net
        with self.weights.swapped_in(None), model_eval_mode(self.model), self.model.autocast(net.device):
            scores = {name: task.ending_nll(net, self.batch_tokens) for name, task in self.tasks.items()}
        for name, task in self.tasks.items():
            found = task.metrics(scores[name], net.max_seq_len)
            logger.log_metrics({f"{key}/{name}": found[key] for key in ("acc", "acc_norm")})
            shortened = f", {found['shortened']:,} of them cut to max_seq_len" if found["shortened"] else ""
            log.info(
                f"step {int(state.timestamp.batch)}  {name}: acc {found['acc']:.4f}, "
                f"acc_norm {found['acc_norm']:.4f} on {found['items']:,} items{shortened}"
            )

    eval_standalone_end = eval_after_all
