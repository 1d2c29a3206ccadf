"""The records that readers yield, and the choice of which fields of a JSON object or table row hold the content."""

import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.prepare.conversations import (
    CONVERSATION_FIELDS,
    EXTRA_FIELDS,
    Conversation,
    InvalidConversation,
    holds_messages,
    read_conversation,
)
from llm.data.prepare.surrogates import UNDECODABLE_MARK
from llm.errors import UserError

log = logging.getLogger("dalsegno")

NUM_SAMPLE_ROWS = 32  # the fields are chosen from this many rows at the start of a file
_USUAL_TEXT_FIELDS = ("content", "contents", "document", "body", "raw_content", "article", "code", "story")
_NEVER_TEXT = ("id", "uuid", "url", "source", "title", "date", "timestamp", "language", "lang", "label", "prompt")

# What readers may change in the input. These are keys of the report, which counts each.
REPLACED_CHARACTERS = "replaced_characters"
PADDING_REMOVED = "padding_removed"
SPECIAL_TOKENS_ADDED = "special_tokens_added"
CHANGES = (REPLACED_CHARACTERS, PADDING_REMOVED, SPECIAL_TOKENS_ADDED)


class PromptResponse(NamedTuple):
    """A prompt, which is left out of the loss, and the response to it."""

    prompt: str
    response: str


class LabeledExample(NamedTuple):
    """Token ids with labels of their own. The labels are not shifted, and are -100 where there is no loss."""

    token_ids: np.ndarray
    labels: np.ndarray


class BadRecord(NamedTuple):
    """A record that cannot be used. It is yielded and not raised, so that `--skip-bad-records` can read on."""

    reason: str


# A plain array holds token ids that already include their special tokens.
Content = str | PromptResponse | Conversation | LabeledExample | np.ndarray | BadRecord


class Record(NamedTuple):
    """One document or example of an input file."""

    location: str  # within the file, such as "line 7"
    content: Content
    changes: Mapping[str, int] = MappingProxyType({})  # counts, by the names in CHANGES


class RawRow(NamedTuple):
    """A JSON value or a table row with all its fields, before the content is picked out of it."""

    location: str
    value: Any  # usually a dict; a BadRecord if it could not be parsed


def record_too_long(max_size: int) -> BadRecord:
    return BadRecord(f"the record is over the limit of {max_size:,} bytes (split it, or raise --max-record-size)")


def checked_text(text: str) -> str | BadRecord:
    """Return the text, or a BadRecord if the decoder marked bytes in it that it could not decode."""
    position = text.find(UNDECODABLE_MARK)
    if position < 0:
        return text
    preceding_text = ascii(text[max(position - 20, 0) : position])
    return BadRecord(f"the text after {preceding_text} is not valid UTF-8 (for another encoding, give --encoding)")


class ContentFields(NamedTuple):
    """The fields that hold the content of a file's rows."""

    kind: Literal["text", "prompt_response", "token_ids", "chat"]
    # (text,), (prompt, response), (token ids,), (token ids, labels), or (messages,) and any of EXTRA_FIELDS
    names: tuple[str, ...]

    def extract(self, row: Any, from_table: bool = False) -> Content:
        """Pick the content out of one row."""
        if isinstance(row, BadRecord):
            return row
        if isinstance(row, str) and self.kind == "text":
            return checked_text(row)
        if not isinstance(row, dict):
            return BadRecord(f"expected an object with the field {self.names[0]!r}, got {type(row).__name__}")
        if self.kind == "chat":
            return _from_messages(row, self.names[0], from_table)

        expected_type = list if self.kind == "token_ids" else str
        values = []
        for name in self.names:
            if name not in row:
                return BadRecord(f"the field {name!r} is missing")
            if row[name] is None:
                return BadRecord(f"the field {name!r} is null")
            if not isinstance(row[name], expected_type):
                return BadRecord(f"the field {name!r} holds {type(row[name]).__name__}")
            values.append(row[name])

        if self.kind == "token_ids":
            return _from_token_lists(values)
        for value in values:
            text = checked_text(value)
            if isinstance(text, BadRecord):
                return text
        if self.kind == "prompt_response":
            return PromptResponse(*values)
        return values[0]


def _from_messages(row: dict[str, Any], name: str, from_table: bool) -> Content:
    if row.get(name) is None:
        return BadRecord(f"the field {name!r} is {'null' if name in row else 'missing'}")
    try:
        return read_conversation(row, name, from_table)
    except InvalidConversation as error:
        return BadRecord(str(error))


def _from_token_lists(lists: list[list[Any]]) -> Content:
    """Convert a list of token ids, and the list of labels if one follows it, to arrays."""
    for values in lists:
        if not all(type(value) is int and abs(value) < 2**31 for value in values):
            return BadRecord("token ids and labels must be integers of 32 bits")
    token_ids = np.array(lists[0], np.int64)
    if len(lists) == 1:
        return token_ids
    labels = np.array(lists[1], np.int64)
    if len(token_ids) != len(labels):
        return BadRecord(f"there are {len(token_ids)} token ids and {len(labels)} labels")
    return LabeledExample(token_ids, labels)


def choose_fields(
    first_rows: Sequence[Any], config: PrepareConfig, file_name: str, is_csv: bool = False
) -> ContentFields:
    """Decide from a file's first rows which fields hold the content, or refuse if that is not clear.

    The user's options come first, then the standard names, then the only field that could hold text.
    """
    rows = [row for row in first_rows if isinstance(row, dict)]
    if not rows:
        return ContentFields("text", (config.text_field or "text",))
    names = list(dict.fromkeys(name for row in rows for name in row))
    chat_names = [name for name in names if any(holds_messages(row.get(name)) for row in rows)]

    def refusal(problem: str) -> UserError:
        listing = ", ".join(repr(name[:40]) for name in names[:20])
        message = f"{file_name} {problem}. Its fields are {listing}; choose one with --text-field"
        message += ", or a conversation with --messages-field." if chat_names else "."
        if is_csv:
            message += " The first row must be the header."
        return UserError(message)

    if config.messages_field:
        messages_name = _find_field(names, config.messages_field)
        if not messages_name:
            raise refusal(f"has no field {config.messages_field!r}")
        return _chat_fields(messages_name, names)

    requested_names = [name for name in (config.text_field, config.prompt_field, config.response_field) if name]
    if requested_names:
        matching_names = []
        for requested_name in requested_names:
            name = _find_field(names, requested_name)
            if not name:
                raise refusal(f"has no field {requested_name!r}")
            matching_names.append(name)
        return ContentFields("text" if config.text_field else "prompt_response", tuple(matching_names))

    standard_fields = _standard_fields(names)
    candidates = _text_candidates(rows, names, is_csv)
    was_read_as_text = config.input_rules == 1 and len(candidates) == 1  # release 1 knew no conversations
    if (
        chat_names
        and not was_read_as_text
        and not standard_fields
        and not any(name.strip().lower() in _USUAL_TEXT_FIELDS for name in candidates)
    ):
        usual_chat_names = [name for name in chat_names if name.strip().lower() in CONVERSATION_FIELDS]
        if len(usual_chat_names) != 1:
            listing = " and ".join(repr(name[:40]) for name in chat_names[:5])
            raise refusal(f"has a conversation in {listing}, and it is not clear what to read")
        return _chat_fields(usual_chat_names[0], names)
    if chat_names:
        log.warning(f"{file_name}: {chat_names[0]!r} is not read. To train on it as chat, give --messages-field.")

    if len(standard_fields) == 1:
        return standard_fields[0]
    if standard_fields or len(candidates) > 1:
        raise refusal("has several fields that could hold the text")
    if not candidates:
        raise refusal("has no text field")
    log.info(f"{file_name}: reading the text from {candidates[0]!r}.")
    return ContentFields("text", (candidates[0],))


def _chat_fields(messages_name: str, names: list[str]) -> ContentFields:
    return ContentFields("chat", (messages_name, *(name for name in EXTRA_FIELDS if name in names)))


def _find_field(names: list[str], name: str) -> str | None:
    """Return `name`, or else the one field that differs from it only in letter case and surrounding spaces."""
    if name in names:
        return name
    matches = [candidate for candidate in names if candidate.strip().lower() == name.lower()]
    return matches[0] if len(matches) == 1 else None


def _standard_fields(names: list[str]) -> list[ContentFields]:
    """List each way to read the rows by standard names: `text`, `prompt` with `response`, and `input_ids`."""
    choices = []
    text = _find_field(names, "text")
    if text:
        choices.append(ContentFields("text", (text,)))

    prompt = _find_field(names, "prompt")
    response = _find_field(names, "response") or _find_field(names, "completion")
    if prompt and response:
        choices.append(ContentFields("prompt_response", (prompt, response)))

    token_ids = _find_field(names, "input_ids")
    labels = _find_field(names, "labels")
    if token_ids and labels:
        choices.append(ContentFields("token_ids", (token_ids, labels)))
    elif token_ids:
        choices.append(ContentFields("token_ids", (token_ids,)))
    return choices


def _text_candidates(rows: list[dict[str, Any]], names: list[str], is_csv: bool) -> list[str]:
    """List the fields that could hold the text.

    In a CSV only the usual names count: an unknown one may be the first document of a file without a header.
    """
    string_fields = [name for name in names if any(isinstance(row.get(name), str) for row in rows)]
    usual_fields = [name for name in string_fields if name.strip().lower() in _USUAL_TEXT_FIELDS]
    if usual_fields or is_csv:
        return usual_fields
    return [name for name in string_fields if name.strip().lower() not in _NEVER_TEXT]
