"""Decodes the small text files that users write, such as configs."""

import json

from llm.errors import UserError


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. `name` is for the error message."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
