"""The `eval_tasks` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from llm.config.base import Section

Convention = Literal["token", "harness"]


class TaskConfig(Section):
    """A multiple-choice task that is scored at each validation. A path alone may stand for the section."""

    path: Annotated[str, Field(min_length=1)]
    """A file of items, or `hellaswag`."""
    convention: Convention = "token"
    """Score as build-nanogpt does, or as lm-evaluation-harness does."""
    limit: PositiveInt | None = None
    """Score only this many first items."""

    @model_validator(mode="before")
    @classmethod
    def _accept_a_path_alone(cls, values: Any) -> Any:
        if isinstance(values, str):
            return {"path": values}
        return values
