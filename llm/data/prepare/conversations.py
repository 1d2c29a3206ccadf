"""Reads `messages` and ShareGPT records into the list of messages that a chat template takes."""

import json
from typing import Any, NamedTuple

Message = dict[str, Any]

CONVERSATION_FIELDS = ("messages", "conversations", "conversation")
EXTRA_FIELDS = ("system", "tools")  # read beside the messages, where a record has them
MAX_NESTING = 64

# Other data sets' names for the roles that chat templates know.
_ROLES = {
    "system": "system",
    "user": "user",
    "human": "user",
    "assistant": "assistant",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "function_call": "assistant",
    "tool": "tool",
    "observation": "tool",
    "function_response": "tool",
}


class Conversation(NamedTuple):
    """A conversation in the form that transformers' `apply_chat_template` takes. Each `content` is a string."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None

    @property
    def trained_turns(self) -> list[int]:
        """The indexes of the assistant's messages, less those that `"weight": 0` leaves out of the loss."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and message.get("weight", 1) == 1
        ]


class InvalidConversation(Exception):
    """One conversation cannot be used. The message completes "line 7: ..."."""


def holds_messages(value: Any) -> bool:
    """Whether a field's value looks like a list of messages, or like one that is stored as JSON text."""
    try:
        messages = _parse_if_text(value, "the messages")
    except InvalidConversation:
        return False
    if not isinstance(messages, list) or not messages or not isinstance(messages[0], dict):
        return False
    return "role" in messages[0] or "from" in messages[0]


def read_conversation(row: dict[str, Any], field: str, from_table: bool) -> Conversation:
    """Read the conversation in `row[field]`, with the row's `system` prompt and `tools`.

    A table gives every object all the keys that any object in its column has, so there a null counts as absent.
    """
    items = _parse_if_text(_checked_copy(row[field], drop_nulls=from_table), f"the field {field!r}")
    if not isinstance(items, list):
        raise InvalidConversation(f"the field {field!r} holds {type(items).__name__}, and not a list of messages")
    messages = [_read_message(item, f"message {number}") for number, item in enumerate(items, start=1)]

    system_prompt = _checked_copy(row.get("system"), drop_nulls=from_table)
    if system_prompt:
        system_message = _read_message({"role": "system", "content": system_prompt}, "the field 'system'")
        if not messages or messages[0]["role"] != "system":
            messages.insert(0, system_message)
        elif messages[0]["content"] != system_message["content"]:
            raise InvalidConversation("the field 'system' and the first message give two different system prompts")

    tools = _parse_if_text(_checked_copy(row.get("tools"), drop_nulls=from_table) or [], "the field 'tools'")
    if not isinstance(tools, list):
        raise InvalidConversation(f"the field 'tools' holds {type(tools).__name__}, and not a list")
    tools = [_parse_if_text(tool, "a tool") for tool in tools]
    if not all(isinstance(tool, dict) for tool in tools):
        raise InvalidConversation("each of the 'tools' must be an object")
    return Conversation(messages, tools or None)


def _read_message(item: Any, name: str) -> Message:
    if not isinstance(item, dict):
        raise InvalidConversation(f"{name} is {type(item).__name__}, and not an object")
    # As in transformers, a template sees no key whose value is null.
    message = {key: value for key, value in item.items() if value is not None and value != []}
    is_sharegpt = "role" not in message
    speaker = message.pop("from" if is_sharegpt else "role", None)
    content = message.pop("value" if is_sharegpt else "content", None)
    if not isinstance(speaker, str):
        raise InvalidConversation(f"{name} has no 'role' or 'from'")
    speaker = speaker.strip()
    if is_sharegpt and speaker.lower() not in _ROLES:
        raise InvalidConversation(f"{name} is from {speaker[:40]!r}, which is none of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise InvalidConversation(f"{name} has a 'weight' other than 0 and 1")

    if speaker.lower() == "function_call":
        calls = _parse_if_text(content, name)
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [{"type": "function", "function": call} for call in calls]
        content = None
    if "tool_calls" in message:
        message["tool_calls"] = _read_tool_calls(message["tool_calls"], name)
    elif content is None:
        raise InvalidConversation(f"{name} has no content")
    return {"role": _ROLES.get(speaker.lower(), speaker), "content": _text_of(content, name), **message}


def _read_tool_calls(value: Any, name: str) -> list[dict[str, Any]]:
    calls = _parse_if_text(value, f"the tool calls of {name}")
    if not isinstance(calls, list):
        raise InvalidConversation(f"the tool calls of {name} are not a list")
    for call in calls:
        if not isinstance(call, dict) or not isinstance(call.get("function", call), dict):
            raise InvalidConversation(f"a tool call of {name} is not an object")
    return calls


def _text_of(content: Any, name: str) -> str:
    """Return a message's text. Content that is given as a list of parts is joined, with nothing between them."""
    if content is None:
        return ""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise InvalidConversation(f"the content of {name} is {type(content).__name__}, and not text or a list of parts")
    texts = []
    for part in content:
        text = part.get("text") if isinstance(part, dict) else part
        if not isinstance(text, str):
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise InvalidConversation(f"{name} has a part of the type {str(kind)[:40]!r}, and only text is trained on")
        texts.append(text)
    return "".join(texts)


def _parse_if_text(value: Any, name: str) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return _checked_copy(json.loads(value, strict=False), drop_nulls=False)
    except (ValueError, RecursionError):
        raise InvalidConversation(f"{name} holds text that is not valid JSON") from None


def _checked_copy(value: Any, drop_nulls: bool, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise InvalidConversation(f"the conversation is nested more than {MAX_NESTING} levels deep")
    if isinstance(value, list):
        return [_checked_copy(item, drop_nulls, depth + 1) for item in value]
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if item is not None or not drop_nulls}
        return {key: _checked_copy(item, drop_nulls, depth + 1) for key, item in kept.items()}
    return value
