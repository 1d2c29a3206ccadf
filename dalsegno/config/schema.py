"""Questions about the config classes themselves: which sections and keys there are."""

import typing
from typing import Any

from pydantic import BaseModel

from dalsegno.config.run import RunConfig

SectionClass = type[BaseModel]


def sections_in(annotation: Any) -> list[SectionClass]:
    """The section classes in a field's type: one for `X | None` or `dict[str, X]`, and several for a union."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return [annotation]
    sections = []
    for argument in typing.get_args(annotation):
        sections += sections_in(argument)
    return sections


def names_of(section: SectionClass) -> tuple[str, ...]:
    """The values of `name` that choose this class from a union, such as `muon`. Other classes have none."""
    field = section.model_fields.get("name")
    if field is None or typing.get_origin(field.annotation) is not typing.Literal:
        return ()
    return typing.get_args(field.annotation)


def is_collection(annotation: Any) -> bool:
    """Whether the type is a dict, list or tuple, or an optional one."""
    members = (annotation, *typing.get_args(annotation))
    return any(typing.get_origin(member) in (dict, list, tuple) for member in members)


def key_paths(section: SectionClass = RunConfig) -> list[str]:
    """Every config key by its full path, without the names that users give to sources, groups and the like."""
    paths = []
    for key, field in section.model_fields.items():
        paths.append(key)
        for inner_section in sections_in(field.annotation):
            paths += [f"{key}.{path}" for path in key_paths(inner_section)]
    return list(dict.fromkeys(paths))
