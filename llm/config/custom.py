"""How a config names a class of the user's own."""

from typing import Any, Self

from pydantic import BeforeValidator, Field, JsonValue, TypeAdapter, model_validator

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

    def __hash__(self) -> int:
        return hash(self.target)  # pydantic's hash would fail on the dict of `args`


def name_or_custom(names: Any) -> BeforeValidator:
    """A validator for `names | CustomConfig`, where `names` is a `Literal`.

    It validates a value as the one member that it can be, so that a mistake is reported once and under its own key.
    """
    adapter = TypeAdapter(names)

    def validate(value: Any) -> Any:
        if isinstance(value, dict | CustomConfig):
            return CustomConfig.model_validate(value)
        return adapter.validate_python(value)

    return BeforeValidator(validate)


def custom_targets(settings: Any, key: str = "") -> dict[str, Any]:
    """Every `target` in nested dicts and lists, by the dotted key of the section that has it."""
    if isinstance(settings, dict) and settings.get("target") is not None:
        return {key: settings["target"]}
    if isinstance(settings, list | tuple):
        settings = dict(enumerate(settings))
    targets: dict[str, Any] = {}
    if isinstance(settings, dict):
        for name, value in settings.items():
            targets |= custom_targets(value, f"{key}.{name}".lstrip("."))
    return targets
