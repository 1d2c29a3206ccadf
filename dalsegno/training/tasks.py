"""Build the callback that scores `eval_tasks` during training."""

from composer import Callback

from callbacks.task_evaluator import TaskEvaluator
from dalsegno.training.setup import Setup
from llm.config.base import seconds
from llm.config.tasks import TaskConfig
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.eval.items import Item, read_items
from llm.eval.multiple_choice import MultipleChoiceTask
from llm.optim.averages import EvalWeights
from llm.parallel.mesh import ParallelDims
from llm.stores import retry
from llm.training.composer_model import LanguageModel


def task_callbacks(setup: Setup, model: LanguageModel, weights: EvalWeights) -> list[Callback]:
    """Return the one callback that scores all of `eval_tasks`, or no callback if there are none."""
    config = setup.config
    if not config.eval_tasks:
        return []
    if config.eval_interval is None and not config.eval_first:
        raise UserError("eval_tasks would never be scored. Set eval_interval or eval_first.")

    def is_due(step: int) -> bool:
        if step == 0:
            return config.eval_first
        if config.eval_interval is None:
            return False
        return step % setup.schedule.to_steps(config.eval_interval) == 0 or step == setup.schedule.total_steps

    tasks = {}
    for name, task_config in config.eval_tasks.items():
        tasks[name] = _load_task(task_config, setup.data.tokenizer, setup.parallel_dims, seconds(config.store_timeout))
    batch_tokens = setup.microbatch * config.max_seq_len
    return [TaskEvaluator(tasks, model, weights, batch_tokens, is_due)]


def _load_task(
    config: TaskConfig, tokenizer: Tokenizer, parallel_dims: ParallelDims, store_timeout: float
) -> MultipleChoiceTask:
    """Read the items on rank 0, and divide them among all ranks."""

    def read_with_retries() -> list[Item]:
        return retry(lambda: read_items(config), store_timeout)

    items = parallel_dims.ranks.on_rank_zero(read_with_retries)
    return MultipleChoiceTask(items, config.convention, tokenizer, parallel_dims)
