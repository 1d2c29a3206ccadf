"""Read the items of a multiple-choice task from a file, or download HellaSwag."""

import itertools
import re
from typing import Any, NamedTuple

from llm.config.tasks import Convention, TaskConfig
from llm.data.hub import hub_file
from llm.data.prepare.inputs import find_inputs, format_of
from llm.data.prepare.readers import read_rows
from llm.data.prepare.records import BadRecord, checked_text
from llm.errors import UserError

HELLASWAG = "hellaswag"

# The names that each field may have in a file, in any case.
_CONTEXT_FIELDS = ("context", "ctx", "query", "question", "prompt")
_CHOICES_FIELDS = ("choices", "endings", "options")
_LABEL_FIELDS = ("label", "gold", "answer")
# lm-evaluation-harness builds HellaSwag's context from these three.
_HELLASWAG_FIELDS = ("activity_label", "ctx_a", "ctx_b")


class Item(NamedTuple):
    """One multiple-choice question."""

    context: str
    choices: tuple[str, ...]
    label: int  # the index of the correct choice


def read_items(task: TaskConfig) -> list[Item]:
    """Read the first `task.limit` items. A malformed one is an error that names its file and line."""
    path = _download_hellaswag() if task.path == HELLASWAG else task.path
    file_format = format_of(path) or "jsonl"
    if file_format not in ("jsonl", "json", "parquet", "arrow"):
        raise UserError(f"{path} is named as {file_format}, and a task is JSONL, JSON, Parquet or Arrow.")

    files = find_inputs([path], file_format)[0]
    records = ((file, position, record) for file in files for position, record in read_rows(file))
    items = []
    for file, position, record in itertools.islice(records, task.limit):
        try:
            items.append(_parse_item(record, task.convention))
        except ValueError as error:
            raise UserError(f"{file.name}, {position}: {error}.") from None
    if not items:
        raise UserError(f"{path} contains no items.")
    return items


def _download_hellaswag() -> str:
    try:
        return str(hub_file("Rowan/hellaswag", "data/validation-00000-of-00001.parquet", kind="dataset"))
    except FileNotFoundError:
        raise UserError("The dataset Rowan/hellaswag was not found on Hugging Face. Give a local copy.") from None


def _parse_item(record: Any, convention: Convention) -> Item:
    """Raises ValueError, with the reason, if the record is malformed."""
    if isinstance(record, BadRecord):
        raise ValueError(record.reason)
    if not isinstance(record, dict):
        raise ValueError(f"expected an object, got {type(record).__name__}")

    choices = _parse_choices(_get_field(record, *_CHOICES_FIELDS))
    label = _parse_label(_get_field(record, *_LABEL_FIELDS), choices)

    is_hellaswag = any(key.strip().lower() in _HELLASWAG_FIELDS for key in record)
    if convention == "harness" and is_hellaswag:
        activity, ctx_a, ctx_b = (_require_text(_get_field(record, name), name) for name in _HELLASWAG_FIELDS)
        context = _strip_wikihow_markup(f"{activity}: {ctx_a} {ctx_b.capitalize()}")
        choices = [_strip_wikihow_markup(choice) for choice in choices]
    else:
        context = _require_text(_get_field(record, *_CONTEXT_FIELDS), "the context")
    return Item(context, tuple(choices), label)


def _get_field(record: dict[str, Any], *names: str) -> Any:
    """Return the value of the one field that has any of `names`."""
    keys = [key for key, value in record.items() if key.strip().lower() in names and value is not None]
    if len(keys) == 1:
        return record[keys[0]]
    requirement = f"an item needs one field named {' or '.join(names)}"
    if keys:
        raise ValueError(f"{requirement}, and this has both {keys[0]!r} and {keys[1]!r}")
    present = ", ".join(map(repr, record)) or "none"
    raise ValueError(f"{requirement}, and this has only {present}")


def _require_text(value: Any, subject: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{subject} must be text, not {type(value).__name__}")
    if isinstance(checked_text(value), BadRecord):
        raise ValueError(f"{subject} is not valid UTF-8; save the file as UTF-8")
    return value


def _parse_choices(value: Any) -> list[str]:
    has_several = isinstance(value, list) and len(value) >= 2
    if not has_several or not all(_require_text(choice, "each choice").strip() for choice in value):
        raise ValueError("the choices must be a list of two texts or more, none of them blank")
    return value


def _parse_label(value: Any, choices: list[str]) -> int:
    """Return the index of the correct choice, which a file may give as 1, 1.0 or "1"."""
    index = value
    if isinstance(value, str) and value.strip().isdecimal():
        index = int(value)
    is_number = type(index) in (int, float)  # unlike isinstance, this excludes booleans
    if not is_number or index not in range(len(choices)):
        raise ValueError(f"the label {value!r} is not the number of a choice, from 0 to {len(choices) - 1}")
    if value in choices and choices[int(index)] != value:
        raise ValueError(f"the label {value!r} could be a choice's text or its number; write the number without quotes")
    return int(index)


def _strip_wikihow_markup(text: str) -> str:
    """Clean a HellaSwag text as lm-evaluation-harness does."""
    text = text.strip().replace(" [title]", ". ")
    text = re.sub(r"\[.*?\]", "", text)
    return text.replace("  ", " ")
