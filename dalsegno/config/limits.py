"""The limits on a config's size, and their check on YAML text. A few lines of aliases can stand for gigabytes."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from llm.errors import UserError
from llm.small_files import read_at_most
from llm.text import decode_text

if TYPE_CHECKING:
    from llm.stores import Store

MAX_BYTES = 4 * 2**20  # of a file, and of all keys and values once aliases and interpolations are written out
MAX_VALUES = 100_000  # keys, values, sections and lists, counted in the same way
MAX_NESTING = 32
MAX_VALUE_LENGTH = 65_536
MAX_EXTENDS_DEPTH = 32
MAX_INTERPOLATION_DEPTH = 16
MAX_INTERPOLATIONS_IN_A_VALUE = 64
MAX_INTERPOLATIONS_BEHIND_A_VALUE = 256  # through all that it refers to
MAX_INTERPOLATIONS = 20_000

# The parser in C is fast. Where it gives up, the one in Python may still read on, so that is checked too.
_LOADERS = (getattr(yaml, "CSafeLoader", yaml.SafeLoader), yaml.SafeLoader)


class _Extent(NamedTuple):
    """The size of a YAML node with its aliases written out."""

    values: int = 1
    characters: int = 0
    nesting: int = 0


def too_large(name: str, excess: str) -> UserError:
    """The error for a config that is past a limit."""
    return UserError(f"{name} has {excess}, which is past the limit for a config.")


def read_stored_config(store: "Store", key: str) -> Any:
    """Parse a run folder's config, which someone else may have written. No interpolation is resolved."""
    name = f"{store.url}/{key}"
    with store.open(key) as file:
        text = decode_text(read_at_most(file, name, MAX_BYTES), name)
    check_yaml(text, name)
    return yaml.safe_load(text)


def check_yaml(text: str, name: str) -> None:
    """Refuse YAML that is past a limit, without building any of it. Errors of syntax are left to whoever parses it."""
    for loader in _LOADERS:
        with contextlib.suppress(yaml.YAMLError, UnicodeError):
            _check_events(yaml.parse(text, loader), name)
            return


def _check_events(events: Iterable[yaml.Event], name: str) -> None:
    anchors: dict[str, _Extent | None] = {}  # None while the node is still open
    open_nodes: list[tuple[str | None, _Extent]] = [(None, _Extent(values=0))]  # the file itself comes first
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            if len(open_nodes) > MAX_NESTING:
                raise too_large(name, f"more than {MAX_NESTING} levels of nesting")
            open_nodes.append((event.anchor, _Extent(nesting=1)))
            if event.anchor:
                anchors[event.anchor] = None
            continue

        if isinstance(event, yaml.CollectionEndEvent):
            anchor, extent = open_nodes.pop()
        elif isinstance(event, yaml.ScalarEvent):
            check_value(event.value, name)
            anchor = event.anchor
            extent = _Extent(characters=len(event.value))
        elif isinstance(event, yaml.AliasEvent):
            anchor = None
            aliased = anchors.get(str(event.anchor), _Extent())
            if aliased is None:
                raise UserError(f"{name} has the alias *{event.anchor} inside the section that it stands for.")
            extent = aliased
        else:
            continue

        if anchor:
            anchors[anchor] = extent
        parent_anchor, parent = open_nodes[-1]
        parent = _Extent(
            values=parent.values + extent.values,
            characters=parent.characters + extent.characters,
            nesting=max(parent.nesting, extent.nesting + 1),
        )
        open_nodes[-1] = (parent_anchor, parent)
        check_totals(parent.values, parent.characters, len(open_nodes) - 1 + extent.nesting, name)


def check_totals(values: int, characters: int, nesting: int, name: str) -> None:
    """Refuse a config by what has been counted of it so far."""
    written_out = "with its aliases and interpolations written out"
    if values > MAX_VALUES:
        raise too_large(name, f"more than {MAX_VALUES:,} keys and values {written_out}")
    if characters > MAX_BYTES:
        raise too_large(name, f"more than {MAX_BYTES // 2**20} MiB of text {written_out}")
    if nesting > MAX_NESTING:
        raise too_large(name, f"more than {MAX_NESTING} levels of nesting")


def check_value(text: str, name: str) -> None:
    """Refuse one key or value that is too long, or that has too many interpolations."""
    if len(text) > MAX_VALUE_LENGTH:
        raise too_large(name, f"a value of more than {MAX_VALUE_LENGTH:,} characters")
    if text.count("${") > MAX_INTERPOLATIONS_IN_A_VALUE:
        raise too_large(name, f"a value with more than {MAX_INTERPOLATIONS_IN_A_VALUE} interpolations")
