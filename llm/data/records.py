"""What a reader yields, and which of a record's fields hold it."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from llm.config.data import PrepareConfig
from llm.errors import UserError

log = logging.getLogger("dalsegno")
SAMPLE_ROWS = 32  # from which the fields are chosen
_TEXT_NAMES = ("content", "contents", "document", "body", "raw_content", "article", "code", "story")
_NEVER_TEXT = ("id", "uuid", "url", "source", "title", "date", "timestamp", "language", "lang", "label", "prompt")


class Pair(NamedTuple):
    prompt: str
    response: str


class Example(NamedTuple):
    """One row as it is stored. Labels are aligned with the ids, and -100 where not scored."""

    ids: np.ndarray
    labels: np.ndarray


class Bad(NamedTuple):
    reason: str


def too_long(limit: int) -> Bad:
    return Bad(f"the record is over the limit of {limit:,} bytes (split it, or raise --max-record-size)")


# A bare array is a stretch of tokens that already has its special ones.
Content = str | Pair | Example | np.ndarray | Bad
Record = tuple[str, Content]  # where in the file, such as "line 7", and what


class Fields(NamedTuple):
    kind: str  # text, pair or ids
    names: tuple[str, ...]

    def content(self, row: Any) -> Content:
        if isinstance(row, Bad):
            return row
        if isinstance(row, str) and self.kind == "text":
            return checked_text(row)
        if not isinstance(row, dict):
            return Bad(f"expected an object with the field {self.names[0]!r}, got {type(row).__name__}")
        for name in self.names:
            if row.get(name) is None:
                return Bad(f"the field {name!r} is {'null' if name in row else 'missing'}")
            if not isinstance(row[name], list if self.kind == "ids" else str):
                return Bad(f"the field {name!r} holds {type(row[name]).__name__}")
        values = [row[name] for name in self.names]
        if self.kind == "ids":
            return _ids(values)
        texts = [checked_text(value) for value in values]
        return next((text for text in texts if isinstance(text, Bad)), None) or (
            Pair(*values) if self.kind == "pair" else values[0]
        )


def checked_text(text: str) -> str | Bad:
    """Readers keep undecodable bytes as lone surrogates, so that they are reported with their line."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError as error:
            near = ascii(text[max(error.start - 20, 0) : error.start])
            return Bad(f"the text after {near} is not valid UTF-8 (for another encoding, give --encoding)")
    return text


def _ids(lists: list[list[Any]]) -> Content:
    if not all(type(value) is int and abs(value) < 2**31 for values in lists for value in values):
        return Bad("ids and labels must be integers of 32 bits")
    if len(lists) == 1:
        return np.array(lists[0], np.int64)
    if len(lists[0]) != len(lists[1]):
        return Bad(f"there are {len(lists[0])} ids and {len(lists[1])} labels")
    return Example(np.array(lists[0], np.int64), np.array(lists[1], np.int64))


def choose_fields(sample: Sequence[Any], config: PrepareConfig, file: str, any_name: bool = True) -> Fields:
    """Decide from a file's first rows. With `any_name`, a lone text field is taken whatever it is called."""
    rows = [row for row in sample if isinstance(row, dict)]
    if not rows:
        return Fields("text", (config.text_field or "text",))
    names = list(dict.fromkeys(name for row in rows for name in row))

    def find(wanted: str) -> str | None:
        alike = [name for name in names if name.strip().lower() == wanted.lower()]
        return wanted if wanted in names else alike[0] if len(alike) == 1 else None

    def refuse(problem: str) -> UserError:
        shown = ", ".join(repr(name[:40]) for name in names[:20])
        header = "" if any_name else " The first row must be the header."
        return UserError(f"{file} {problem}. Its fields are {shown}; choose one with --text-field.{header}")

    if asked := [name for name in (config.text_field, config.prompt_field, config.response_field) if name]:
        if missing := [name for name in asked if not find(name)]:
            raise refuse(f"has no field {missing[0]!r}")
        return Fields("text" if config.text_field else "pair", tuple(find(name) or name for name in asked))
    options = []
    if text := find("text"):
        options.append(Fields("text", (text,)))
    if (prompt := find("prompt")) and (response := find("response") or find("completion")):
        options.append(Fields("pair", (prompt, response)))
    if ids := find("input_ids"):
        options.append(Fields("ids", (ids, labels) if (labels := find("labels")) else (ids,)))
    if len(options) == 1:
        return options[0]
    strings = [name for name in names if any(isinstance(row.get(name), str) for row in rows)]
    known = [name for name in strings if name.strip().lower() in _TEXT_NAMES]
    candidates = known or [name for name in strings if any_name and name.strip().lower() not in _NEVER_TEXT]
    if options or len(candidates) != 1:
        raise refuse("has several fields that could hold the text" if options or candidates else "has no text field")
    log.info(f"{file}: reading the text from {candidates[0]!r}.")
    return Fields("text", (candidates[0],))
