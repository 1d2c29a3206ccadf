"""Detects the encoding of text, and decodes the small text files that users write, such as configs."""

import json
import re
import statistics

from llm.errors import UserError

SAMPLE_SIZE = 4096  # bytes from which the encoding is detected
_COMMON_ASCII = re.compile('[\n "]')
_SWAPPED_NEWLINE = "\u0a00"  # no character; a newline of UTF-16 reads like this in the wrong byte order


def detect_encoding(start: bytes) -> str:
    """Name the encoding of text that begins with these bytes: UTF-8, UTF-16 or UTF-32.

    Without a byte-order mark, `json.detect_encoding` takes the first character for ASCII and looks at its zero
    bytes. The first character of prose can be anything, so a typical one is tried as well. UTF-16 that neither
    reveals is called UTF-8, and its readers then refuse its zero bytes.
    """
    encoding = json.detect_encoding(start)
    if encoding not in ("utf-8", "utf-16-le", "utf-16-be") or b"\0" not in start or len(start) < 2:
        return encoding
    if encoding == "utf-8" or not _COMMON_ASCII.search(start.decode(encoding, "ignore")):
        typical_character = bytes(statistics.median_high(start[offset::2]) for offset in (0, 1))
        encoding = json.detect_encoding(typical_character)
    if _SWAPPED_NEWLINE in start.decode(encoding, "ignore"):
        return "utf-8"
    return encoding


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. `name` is for the error message."""
    try:
        text = data.decode(detect_encoding(data[:SAMPLE_SIZE]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{name}, line {line} has a zero byte, as UTF-16 does. Save the file as UTF-8.")
    return text
