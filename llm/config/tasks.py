"""The `eval_tasks` section."""

from llm.config.base import Section


class TaskConfig(Section):
    path: str
