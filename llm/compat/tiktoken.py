"""The private attributes of a tiktoken encoding, which has no public way to give its definition."""

from typing import Any


def mergeable_ranks(encoding: Any) -> dict[bytes, int]:
    """The id of each ordinary token. It is also the token's priority in merging, the lowest first."""
    return encoding._mergeable_ranks


def special_tokens(encoding: Any) -> dict[str, int]:
    return encoding._special_tokens


def split_pattern(encoding: Any) -> str:
    """The regular expression that splits text into words before BPE."""
    return encoding._pat_str
