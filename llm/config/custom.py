"""How a config names a class of the user's own."""

from typing import Self

from pydantic import Field, JsonValue, model_validator

from llm.config.base import Conflicts, Section


def class_name_of(target: str) -> str:
    """The `Class` of `file.py:Class`. It identifies a user's class, so that its file can move."""
    _, _, class_name = target.rpartition(":")
    return class_name


class CustomConfig(Section):
    """A class from the user's own file or package."""

    target: str
    """The class, written `file.py:Class` or `package.module:Class`."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    """Keyword arguments for its constructor."""

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        source, _, class_name = self.target.rpartition(":")
        if not source or not class_name.isidentifier():
            raise Conflicts({"target": "is written package.module:Class or file.py:Class"})
        return self
