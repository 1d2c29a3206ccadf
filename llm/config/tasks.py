"""The `eval_tasks` section."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt, model_validator

from llm.config.base import Section

Convention = Literal["token", "harness"]


class TaskConfig(Section):
    path: Annotated[str, Field(min_length=1)]
    convention: Convention = "token"
    limit: PositiveInt | None = None

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, values: Any) -> Any:
        return {"path": values} if isinstance(values, str) else values
