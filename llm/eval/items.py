"""The items of a multiple-choice task, from a file or by name."""

import itertools
import re
from typing import Any, NamedTuple

from llm.config.tasks import Convention, TaskConfig
from llm.data.hub import hub_file
from llm.data.inputs import find_inputs, format_of
from llm.data.readers import read_rows
from llm.data.records import BadRecord, checked_text
from llm.errors import UserError

HELLASWAG = "hellaswag"
_CONTEXT = ("context", "ctx", "query", "question", "prompt")
_CHOICES = ("choices", "endings", "options")
_LABEL = ("label", "gold", "answer")
_HELLASWAG_PARTS = ("activity_label", "ctx_a", "ctx_b")


class Item(NamedTuple):
    context: str
    choices: tuple[str, ...]
    label: int


def read_items(task: TaskConfig) -> list[Item]:
    path = _fetch_hellaswag() if task.path == HELLASWAG else task.path
    if (format := format_of(path) or "jsonl") not in ("jsonl", "json", "parquet", "arrow"):
        raise UserError(f"{path} is named as {format}, and a task is JSONL, JSON, Parquet or Arrow.")
    rows = ((file, *row) for file in find_inputs([path], format)[0] for row in read_rows(file))
    items = []
    for file, place, row in itertools.islice(rows, task.limit):
        try:
            items.append(_item(row, task.convention))
        except ValueError as error:
            raise UserError(f"{file.name}, {place}: {error}.") from None
    if not items:
        raise UserError(f"{path} holds no items.")
    return items


def _fetch_hellaswag() -> str:
    try:
        return str(hub_file("Rowan/hellaswag", "data/validation-00000-of-00001.parquet", kind="dataset"))
    except FileNotFoundError:
        raise UserError("Hugging Face did not give the data set Rowan/hellaswag. Give a local copy.") from None


def _item(row: Any, convention: Convention) -> Item:
    if not isinstance(row, dict):
        raise ValueError(row.reason if isinstance(row, BadRecord) else f"expected an object, got {type(row).__name__}")

    def field(*names: str) -> Any:
        found = [key for key in row if key.strip().lower() in names and row[key] is not None]
        if len(found) != 1:
            has = f"both {found[0]!r} and {found[1]!r}" if found else f"only {', '.join(map(repr, row)) or 'none'}"
            raise ValueError(f"an item needs one field named {' or '.join(names)}, and this has {has}")
        return row[found[0]]

    choices = field(*_CHOICES)
    if not isinstance(choices, list) or len(choices) < 2 or not all(_text(c, "each choice").strip() for c in choices):
        raise ValueError("the choices must be a list of two texts or more, none of them blank")
    label = _label(field(*_LABEL), choices)
    if convention == "harness" and any(key.strip().lower() in _HELLASWAG_PARTS for key in row):
        activity, first, second = (_text(field(name), name) for name in _HELLASWAG_PARTS)
        return Item(_clean(f"{activity}: {first} {second.capitalize()}"), tuple(map(_clean, choices)), label)
    return Item(_text(field(*_CONTEXT), "the context"), tuple(choices), label)


def _text(value: Any, what: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{what} must be text, not {type(value).__name__}")
    if isinstance(checked_text(value), BadRecord):
        raise ValueError(f"{what} is not valid UTF-8; save the file as UTF-8")
    return value


def _label(value: Any, choices: list[str]) -> int:
    number = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if type(number) not in (int, float) or number not in range(len(choices)):
        raise ValueError(f"the label {value!r} is not the number of a choice, from 0 to {len(choices) - 1}")
    if value in choices and choices[int(number)] != value:
        raise ValueError(f"the label {value!r} could be a choice's text or its number; write the number without quotes")
    return int(number)


def _clean(text: str) -> str:
    """As lm-evaluation-harness takes WikiHow's markup out of HellaSwag."""
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")
