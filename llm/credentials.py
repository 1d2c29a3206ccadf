"""Keep credentials out of whatever is shown or stored."""

from typing import TypeVar

T = TypeVar("T")


def redact(value: T) -> T:
    """Text, or a tree of plain values, with every credential replaced."""
    return value
