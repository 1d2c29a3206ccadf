"""Write the config reference from the config classes' own descriptions. `make docs` stores it in `docs/`."""

import inspect
import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic.fields import FieldInfo

from dalsegno.config.run import RunConfig
from dalsegno.config.schema import SectionClass, names_of, sections_in

_INTRODUCTION = """\
# Config reference

Look up any key of a config here. Set it in the YAML file, or on the command line:

```sh
dalsegno train tiny optimizer.lr=0.01 model.n_layers=6
```

[Configuration](configuration.md) explains `extends`, `variables`, overrides and the units of time. `make docs` writes
this page from the config classes, so edit those."""
# A loader or a validator fills these in, as their descriptions say.
_COMPUTED_DEFAULTS = ("run_name", "save_folder")


def render_reference() -> str:
    """The whole page, in Markdown."""
    parts = [_INTRODUCTION]
    sections: list[tuple[str, SectionClass]] = [("", RunConfig), *_inner_sections("", [RunConfig])]
    for path, section in sections:
        parts.append(_heading(path, section))
        # A class that is used in several places is described once.
        shortest_path = min((other_path for other_path, other in sections if other is section), key=len)
        if path != shortest_path:
            parts.append(f"The keys are those of `{shortest_path}`.")
        else:
            parts.append(inspect.cleandoc(section.__doc__ or ""))
            parts.append(_table(section))
    return "\n\n".join(parts) + "\n"


def _inner_sections(path: str, kinds: list[SectionClass]) -> Iterator[tuple[str, SectionClass]]:
    """Each section inside the one at `path`, with its own path, parents first. A union has several `kinds`."""
    fields = {key: field for kind in kinds for key, field in kind.model_fields.items()}
    for key, field in fields.items():
        inner_path = f"{path}.{key}".lstrip(".")
        if typing.get_origin(field.annotation) is dict:
            inner_path += ".<name>"
        elif key == "stages":
            inner_path += ".<index>"
        inner_kinds = sections_in(field.annotation)
        for kind in inner_kinds:
            yield inner_path, kind
        yield from _inner_sections(inner_path, inner_kinds)


def _heading(path: str, section: SectionClass) -> str:
    if not path:
        return "## Top level"
    heading = f"## `{path}`"
    if names_of(section) == ("custom",):
        heading += " with a `target`"
    elif names_of(section):
        heading += " with " + " or ".join(f"`name: {name}`" for name in names_of(section))
    return heading


def _table(section: SectionClass) -> str:
    lines = ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in section.model_fields.items():
        if key == "name" and names_of(section):
            continue  # The heading gives it.
        if not field.description:
            raise ValueError(f"{section.__name__}.{key} needs a docstring.")
        meaning = " ".join(field.description.split())
        choices = _choices(field.annotation)
        if len(choices) > 1:
            meaning = f"One of {', '.join(f'`{choice}`' for choice in choices)}. {meaning}"
        default = "" if section is RunConfig and key in _COMPUTED_DEFAULTS else _default(field)
        lines.append(f"| `{key}` | {default} | {meaning} |")
    return "\n".join(lines)


def _choices(annotation: Any) -> list[str]:
    """The values of every `Literal` in the type."""
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in _choices(argument)]


def _default(field: FieldInfo) -> str:
    """The default as it is written in YAML."""
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    if sections_in(type(default)):
        return f"`{{name: {default.name}}}`" if names_of(type(default)) else "`{}`"
    if isinstance(default, str):
        return f"`{default}`"
    return f"`{json.dumps(default)}`"


if __name__ == "__main__":
    print(render_reference(), end="")
