"""Handles text that is not valid Unicode.

Half a surrogate pair is what remains of an emoji that was cut in two. It is replaced by U+FFFD, as tiktoken does.
Any other undecodable byte suggests a wrong encoding, so it is marked, and the record that holds it is refused.
"""

import codecs
import re
from typing import Any

DECODING_ERRORS = "dalsegno.mark"  # the `errors` argument with which input files are decoded
# Two surrogates in a row. No JSON escape yields this, since the parser joins an escaped pair into one character.
UNDECODABLE_MARK = chr(0xDBFF) + chr(0xDFFF)
_SURROGATE = re.compile("[\ud800-\udfff]")
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def _keep_surrogate_or_mark(error: UnicodeError) -> tuple[str | bytes, int]:
    assert isinstance(error, UnicodeDecodeError)
    try:
        return codecs.lookup_error("surrogatepass")(error)
    except UnicodeDecodeError:
        return UNDECODABLE_MARK, error.end


codecs.register_error(DECODING_ERRORS, _keep_surrogate_or_mark)


def replace_surrogates(value: Any) -> tuple[Any, int]:
    """Replace each lone surrogate in a string, or in the strings within a container. Also returns their number."""
    if isinstance(value, str):
        return _replace_in_text(value)
    if isinstance(value, dict):
        items, count = replace_surrogates(list(value.items()))
        return dict(items), count
    if not isinstance(value, list | tuple):
        return value, 0

    results = [replace_surrogates(item) for item in value]
    items = [item for item, _ in results]
    rebuild = getattr(value, "_make", type(value))  # a NamedTuple is built by `_make`
    return rebuild(items), sum(count for _, count in results)


def _replace_in_text(text: str) -> tuple[str, int]:
    if text.isascii():
        return text, 0
    try:
        text.encode()  # many times faster than searching
    except UnicodeEncodeError:
        # Java and some databases write the two halves of a pair to UTF-8 one by one.
        text = _SURROGATE_PAIR.sub(lambda pair: pair[0].encode("utf-16", "surrogatepass").decode("utf-16"), text)
        return _SURROGATE.subn("\ufffd", text)
    return text, 0
