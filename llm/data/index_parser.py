"""Parses an MDS `index.json` a few thousand entries at a time, and checks the type of every field.

The index of a million shards has 330 MB, and would take several gigabytes as one tree of dicts.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal, Protocol

import msgspec

from llm.errors import Corrupt, UserError

MAX_ENTRY_BYTES = 16 * 2**20  # of text, for one shard's entry or for what surrounds the list of shards
MAX_COLUMNS = 1_000

_CHUNK_BYTES = 2 * 2**20
_START_OF_SHARDS = re.compile(rb'"shards"\s*:\s*\[')
_UP_TO_LAST_ENTRY = re.compile(rb"(.*\})\s*+,\s*+(?=\{)", re.DOTALL)

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**62)]
_Name = Annotated[str, msgspec.Meta(max_length=1_024)]


class Readable(Protocol):
    """What the parser needs of an open file."""

    def read(self, size: int, /) -> bytes: ...


class FileEntry(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A shard's file, compressed or not."""

    basename: _Name
    bytes: _Count
    hashes: dict[str, _Name]


class ShardEntry(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A shard's entry in the index, as Streaming's MDSWriter writes it."""

    format: Literal["mds"]
    version: Literal[2]
    samples: _Count
    column_names: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=MAX_COLUMNS)]
    column_encodings: tuple[_Name, ...]
    column_sizes: tuple[_Count | None, ...]
    compression: _Name | None
    hashes: Annotated[tuple[_Name, ...], msgspec.Meta(max_length=100)]
    size_limit: int | float | _Name | None
    raw_data: FileEntry
    zip_data: FileEntry | None


class _Document(msgspec.Struct):
    """The top level of the index."""

    shards: list[ShardEntry]
    version: Any = None


def parse_entries(file: Readable, url: str) -> Iterator[list[ShardEntry]]:
    """Yield the entries of the index at `url` in batches. It is valid only if the iteration ends without an error.

    The text is cut where `}, {` suggests that an entry ends. Such a guess is safe, because the piece before a wrong
    cut is not valid JSON. It is then parsed again with more text.
    """
    head = b""  # the text up to the first entry, once it is found
    chunks = _utf8_chunks(file, url)
    text = next(chunks, b"")
    num_parsed = 0
    for chunk in chunks:
        if not head and (head := _find_head(text)):
            text = text[len(head) :]
        match = _UP_TO_LAST_ENTRY.match(text) if head else None
        if match:
            try:
                entries = _decode(b"[" + match[1] + b"]", list[ShardEntry], url, num_parsed)
            except Corrupt:
                if len(text) > MAX_ENTRY_BYTES:
                    raise
            else:
                yield entries
                num_parsed += len(entries)
                text = text[match.end() :]
        if len(text) > MAX_ENTRY_BYTES:
            raise UserError(f"{url} is not an MDS index, or one of its entries has over {MAX_ENTRY_BYTES:,} bytes.")
        text += chunk

    document = _decode(head + text, _Document, url, num_parsed)
    if document.version != 2 or not document.shards:
        raise _not_an_index(url)
    yield document.shards


def _utf8_chunks(file: Readable, url: str) -> Iterator[bytes]:
    """Yield the file's text in pieces. Like `json.loads`, this also reads UTF-16 and UTF-32."""
    first_chunk = file.read(_CHUNK_BYTES)
    chunks = itertools.chain([first_chunk], iter(lambda: file.read(_CHUNK_BYTES), b""))
    encoding = json.detect_encoding(first_chunk)
    if encoding.startswith("utf-8"):
        yield from chunks
        return
    try:
        for text in codecs.iterdecode(chunks, encoding):
            yield text.encode()
    except UnicodeError:
        raise Corrupt(f"{url} is damaged: it starts as {encoding.upper()} text, and does not go on as such.") from None


def _find_head(text: bytes) -> bytes:
    """Return the text up to the opening bracket of the top-level list of shards, or nothing if it is not found."""
    match = _START_OF_SHARDS.search(text)
    if match is None:
        return b""
    head = text[: match.end()]
    try:
        _decode(head + b"]}", _Document, "", 0)
    except (Corrupt, UserError):
        return b""
    return head


def _decode(text: bytes, expected_type: Any, url: str, first_shard: int) -> Any:
    try:
        return msgspec.json.decode(text.removeprefix(codecs.BOM_UTF8), type=expected_type)
    except msgspec.ValidationError as error:
        raise _invalid_field(url, str(error), first_shard) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        problem = re.sub(r" \(byte \d+\)", "", str(error))  # a position within the piece, not within the file
        raise Corrupt(f"{url} is damaged: {problem}.") from None


def _invalid_field(url: str, message: str, first_shard: int) -> UserError:
    """Reword a message of msgspec, such as "Expected `int` >= 0 - at `$[7].samples`", for the whole index."""
    problem, _, path = message.rpartition(" - at ")
    place = re.search(r"\[(\d+)\]([^`]*)", path)
    if not problem or place is None:
        return _not_an_index(url)
    field = f"shards.{first_shard + int(place[1])}{place[2]}"
    if named_field := re.search(r"field `(.*)`", problem):
        field += f".{named_field[1]}"
    return UserError(f"{url} is not a valid MDS index ({field[:200]!r}: {problem[:200]}).")


def _not_an_index(url: str) -> UserError:
    return UserError(f"{url} is not an MDS index of version 2 with at least one shard.")
