"""Which encoding a text file is in. One rule serves configs, corpora and task files."""

import codecs

from llm.errors import UserError

_MARKS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


def detect_encoding(head: bytes, declared: str | None = None) -> str:
    """A byte-order mark decides, then the user's word; UTF-16 without a mark shows as a zero in every other byte."""
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    if declared:
        try:
            return codecs.lookup(declared).name
        except LookupError:
            raise UserError(f"{declared!r} is not an encoding; examples are utf-8, cp1252 and shift_jis.") from None
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 40:
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def decode_text(data: bytes, name: str) -> str:
    try:
        return data.decode(detect_encoding(data[:4096]))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UserError(f"{name}, line {line} is not valid {error.encoding.upper()}. Save the file as UTF-8.") from None
