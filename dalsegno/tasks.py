"""Multiple-choice tasks inside training."""

from composer import Callback

from callbacks.tasks import Tasks
from dalsegno.setup import Setup
from llm.composer_model import LanguageModel
from llm.config.base import seconds
from llm.config.tasks import TaskConfig
from llm.errors import UserError
from llm.eval.choices import Task
from llm.eval.items import read_items
from llm.optim.averages import Weights
from llm.stores import retry


def task_callbacks(setup: Setup, model: LanguageModel, weights: Weights) -> list[Callback]:
    config, clock = setup.config, setup.clock
    if not config.eval_tasks:
        return []
    if config.eval_interval is None and not config.eval_first:
        raise UserError("eval_tasks would never be scored. Set eval_interval or eval_first.")

    def is_due(step: int) -> bool:
        if step == 0 or config.eval_interval is None:
            return step == 0 and config.eval_first
        return step % clock.steps(config.eval_interval) == 0 or step == clock.total

    def load(task: TaskConfig) -> Task:
        items = setup.layout.ranks.first(lambda: retry(lambda: read_items(task), seconds(config.store_timeout)))
        return Task(items, task.convention, setup.data.tokenizer, setup.layout)

    tasks = {name: load(task) for name, task in config.eval_tasks.items()}
    return [Tasks(tasks, model, weights, setup.microbatch * config.max_seq_len, is_due)]
