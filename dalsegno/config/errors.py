"""Validate a config, and turn pydantic's errors into one line for each wrong key, with a suggestion."""

import contextlib
import copy
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from dalsegno.config.run import RunConfig
from dalsegno.config.schema import SectionClass, is_collection, key_paths, names_of, sections_in
from llm.config.base import NAME_PATTERN, Conflicts
from llm.errors import UserError

Mistakes = dict[str, str]  # a key's full path, and what is wrong with it
REQUIRED = "is required"


class Location(NamedTuple):
    """Where in the config an error lies."""

    keys: list[str | int]
    sections: list[SectionClass]  # the classes in which the last key was sought

    @property
    def path(self) -> str:
        return ".".join(map(str, self.keys))


def config_error(mistakes: Mistakes, where: str = "the config") -> UserError:
    """One error that lists all the mistakes."""
    noun = "mistake" if len(mistakes) == 1 else "mistakes"
    lines = [f"{len(mistakes)} {noun} in {where}:"]
    lines += [f"  {key}: {reason}" for key, reason in mistakes.items()]
    return UserError("\n".join(lines))


@contextlib.contextmanager
def conflicts_as_user_error() -> Iterator[None]:
    """Report `Conflicts` like other mistakes in a config. This is for checks that need the ranks or the data."""
    try:
        yield
    except Conflicts as error:
        raise config_error(error.reasons) from None


def validate(values: dict[str, Any], mistakes: Mistakes) -> tuple[RunConfig | None, Mistakes]:
    """The config, or else None with all its mistakes, including the ones that were found before."""
    values = copy.deepcopy(values)
    # A section checks its keys against each other only if it has no unknown key. So the first round takes unknown
    # keys out, and the second finds the conflicts that they hid.
    for _ in range(2):
        try:
            config = RunConfig.model_validate(values)
        except ValidationError as error:
            mistakes = _explain_all(error, values) | mistakes
        else:
            if not mistakes:
                return config, {}
    return None, mistakes


def _explain_all(error: ValidationError, values: dict[str, Any]) -> Mistakes:
    """Describe each of pydantic's errors, and remove the unknown keys from `values`."""
    mistakes: Mistakes = {}
    for detail in error.errors():
        location = _locate(detail["loc"])
        if detail["type"] == "extra_forbidden":
            _remove(values, location.keys)
        for key, reason in _explain(detail, location).items():
            # A key of a union type has an error for each member.
            if key in mistakes and reason not in mistakes[key]:
                reason = f"{mistakes[key]}; or {reason}"
            mistakes[key] = reason
    return mistakes


def _remove(values: Any, keys: Sequence[str | int]) -> None:
    for key in keys[:-1]:
        values = values[key]
    values.pop(keys[-1], None)


def _explain(detail: Mapping[str, Any], location: Location) -> Mistakes:
    """Describe one of pydantic's errors."""
    error_type = detail["type"]
    value = detail["input"]
    context = detail.get("ctx", {})
    path = location.path
    if isinstance(context.get("error"), Conflicts):
        return {f"{path}.{key}".lstrip("."): reason for key, reason in context["error"].reasons.items()}
    if error_type == "extra_forbidden":
        return {path: _explain_unknown_key(location)}
    if error_type == "union_tag_invalid":
        return {f"{path}.name": _explain_wrong_name(context["tag"], context["expected_tags"])}
    if error_type == "union_tag_not_found":
        return {f"{path}.name": REQUIRED}
    if error_type == "too_long":  # The value itself would fill the screen.
        return {path: f"has more than {context['max_length']:,} entries, which is past the limit"}
    if error_type == "literal_error":
        return {path: _explain_wrong_choice(value, context["expected"])}
    if error_type == "too_short" and value:
        return {}  # The list is too short only without its wrong items, and each of those has its own line.
    if error_type == "string_pattern_mismatch" and context["pattern"] == NAME_PATTERN:
        return {path: f"should have only letters, digits and the signs _ . + = -, not {value!r}"}
    if error_type == "missing":
        return {path: REQUIRED}
    if error_type == "value_error":
        return {path: str(context["error"])}
    if error_type in ("model_type", "model_attributes_type", "dict_type"):
        return {path: f"should be a section of `key: value` settings, not {value!r}"}
    return {path: f"{detail['msg'].removeprefix('Input ')}, not {value!r}"}


def _locate(pydantic_location: Sequence[str | int]) -> Location:
    """Follow pydantic's location through the config classes, leaving out the union members that it names."""
    keys: list[str | int] = []
    sections: list[SectionClass] = [RunConfig]
    searched_sections = sections
    in_collection = False
    for part in pydantic_location:
        named_sections = [section for section in sections if part in names_of(section)]
        if in_collection:  # The part is an index, or a name of the user's choice.
            keys.append(part)
            in_collection = False
        elif named_sections and len(sections) > 1:
            sections = named_sections
        elif sections:
            keys.append(part)
            searched_sections = sections
            annotation = _annotation_of(str(part), sections)
            sections = sections_in(annotation)
            in_collection = is_collection(annotation)
    return Location(keys, searched_sections)


def _annotation_of(key: str, sections: Sequence[SectionClass]) -> Any:
    for section in sections:
        if key in section.model_fields:
            return section.model_fields[key].annotation
    return None


def _explain_unknown_key(location: Location) -> str:
    key = str(location.keys[-1])
    # Located without the union member's name, the key is sought in every kind of its section.
    kinds_with_the_key: list[str] = []
    for section in _locate(location.keys).sections:
        if key in section.model_fields:
            kinds_with_the_key += names_of(section)
    parent = location.path.rpartition(".")[0]
    if [names_of(section) for section in location.sections] == [("custom",)]:
        keys = [name for name in location.sections[0].model_fields if name != "name"]
        return f"unknown key; the keys here are {', '.join(keys)}, and your class's own settings go in {parent}.args"
    if kinds_with_the_key == ["custom"]:
        return f"unknown key here; it is for a class of your own, which takes {parent}.target and no {parent}.name"
    if kinds_with_the_key:
        return f"unknown key here; it goes with {parent}.name: {' or '.join(kinds_with_the_key)}"

    key = "lr" if key == "learning_rate" else key.lower()
    siblings = [name for section in location.sections for name in section.model_fields]
    same_key_elsewhere = [path for path in key_paths() if path.rpartition(".")[2] == key]
    same_key_elsewhere.sort(key=lambda path: path.count("."))
    suggestions = [
        *difflib.get_close_matches(key, siblings, n=1, cutoff=0.8),
        *same_key_elsewhere,
        *difflib.get_close_matches(key, siblings, n=1, cutoff=0.5),
    ]
    if suggestions:
        return f"unknown key; did you mean {suggestions[0]}?"
    return f"unknown key; the keys here are {', '.join(siblings)}"


def _explain_wrong_name(name: object, expected: str) -> str:
    """Users do not write `name: custom`: it follows from a `target`."""
    if "'custom'" not in expected:
        return _explain_wrong_choice(name, expected)
    message = _explain_wrong_choice(name, expected.replace("'custom'", ""))
    if message.endswith("?"):
        return message
    return f"{message}; for another class, set target in place of name"


def _explain_wrong_choice(value: object, expected: str) -> str:
    """`expected` is pydantic's text, in which each choice is quoted."""
    choices = re.findall(r"'([^']*)'", expected)
    message = f"{value!r} is not one of {', '.join(choices) or expected}"
    suggestions = difflib.get_close_matches(str(value).lower(), choices, n=1)
    if suggestions:
        message += f"; did you mean {suggestions[0]}?"
    return message
