"""A split's `index.json`, checked whole before anything acts on it, and held in arrays.

An index may be untrusted, and it names the decoders, hash functions, codecs and files that a reader uses.
"""

import bisect
import hashlib
import io
import json
import re
from array import array
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, NamedTuple

import msgspec
import numpy as np
import xxhash

from llm.data.index_cache import ChecksummedReader, IndexCopy
from llm.data.index_parser import FileEntry, ShardEntry, parse_entries
from llm.errors import UserError
from llm.stores import Store

INDEX_FILE = "index.json"

MIN_CACHED_INDEX_BYTES = 16 * 2**20  # a smaller index is parsed in a quarter of a second
_CHECKSUM_BATCH_SIZE = 8_192

MAX_INDEX_BYTES = 4 * 2**30
MAX_SHARDS = 8_000_000
MAX_LAYOUTS = 1_000
MAX_SHARD_BYTES = 2**32 - 1  # MDS offsets have 32 bits

HASH_FUNCTIONS: dict[str, Callable[[], Any]] = {
    **{name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake_")},
    **{name: getattr(xxhash, name) for name in xxhash.algorithms_available},
}

_NUMBER = r"(u?int(8|16|32|64)|float(16|32|64))"
_SHAPE = r"[1-9]\d*(,[1-9]\d*)*"
# The MDS encodings that decode to plain data. Others, such as `pkl`, can run code.
_SAFE_ENCODING = re.compile(rf"ndarray(:{_NUMBER}(:{_SHAPE})?)?|bytes|str(_int|_float|_decimal)?|int|{_NUMBER}")
_COMPRESSION = re.compile(r"(br|bz2|gz|snappy|zstd)(:\d+)?")


class Layout(NamedTuple):
    """The settings that a shard was written with. Usually all shards of a split have the same."""

    column_names: tuple[str, ...]
    column_encodings: tuple[str, ...]
    column_sizes: tuple[int | None, ...]
    compression: str | None
    hashes: tuple[str, ...]
    size_limit: int | float | str | None


class ShardFile(NamedTuple):
    """A file's name within the split's folder, its size, and its checksums by the name of the hash function."""

    basename: str
    bytes: int
    hashes: dict[str, str]


class Shard(NamedTuple):
    """What the index says about one shard."""

    rows: int
    layout: Layout
    raw: ShardFile
    zip: ShardFile | None

    @property
    def stored(self) -> ShardFile:
        """The file that is in the store: the compressed one, if the shard is compressed."""
        return self.zip or self.raw

    def entry(self) -> dict[str, Any]:
        """Return the shard's entry, for writing it to another index."""
        return {
            **self.layout._asdict(),
            "format": "mds",
            "version": 2,
            "samples": self.rows,
            "raw_data": self.raw._asdict(),
            "zip_data": self.zip._asdict() if self.zip else None,
        }


_FILES_DECODER = msgspec.msgpack.Decoder(tuple[ShardFile, ShardFile | None])


class IndexChecksum:
    """A running checksum of shards' row counts, sizes and checksums. It is part of the stored format.

    Its value is the xxh3_128 of one JSON list, with `[rows, bytes, hashes]` for each shard.
    """

    def __init__(self) -> None:
        self.num_shards = 0
        self._hash: Any = xxhash.xxh3_128(b"[")

    def update(self, shards: list[tuple[int, int, dict[str, str]]]) -> None:
        if shards and self.num_shards:
            self._hash.update(b", ")
        self._hash.update(json.dumps(shards, sort_keys=True, check_circular=False)[1:-1].encode())
        self.num_shards += len(shards)

    def copy(self) -> "IndexChecksum":
        other = IndexChecksum()
        other.num_shards = self.num_shards
        other._hash = self._hash.copy()
        return other

    def hexdigest(self) -> str:
        whole = self._hash.copy()
        whole.update(b"]")
        return whole.hexdigest()


class ShardIndex:
    """The shards of a split, as a read-only sequence that takes about 100 bytes of memory for each."""

    def __init__(self, url: str, source: Iterable[list[ShardEntry]] | IndexCopy) -> None:
        """Check and keep the entries of the split at `url`. Raises UserError unless every one is safe to read.

        `source` has the entries in batches, or is a valid copy of an index that has been checked before.
        """
        self._url = url
        self._layout_ids: dict[tuple[Any, ...], int] = {}
        self._shard_layouts = array("H")
        self._rows = array("q")
        self._has_checksum = array("B")
        self._files = bytearray()  # each shard's `raw` and `zip` as MessagePack, one after another
        self._file_offsets = array("q", [0])
        self._checksums = [IndexChecksum()]  # as it stood after each batch
        self.largest_shard_bytes = 0  # when decompressed
        self.stored_bytes = 0
        self.is_compressed = False  # whether any shard is
        if isinstance(source, IndexCopy):
            self._load(source)
        else:
            for entries in source:
                self._extend(entries)
            self._whole_checksum = self._checksums[-1].hexdigest()

        self._layouts = [Layout(*key) for key in self._layout_ids]
        self.shard_rows = np.frombuffer(self._rows, np.int64)
        self.shard_rows.flags.writeable = False
        self.has_checksum = np.frombuffer(self._has_checksum, bool)
        self._row_ends = np.cumsum(self.shard_rows)
        self.rows = int(self._row_ends[-1])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> Shard:
        number = range(len(self))[number]
        start, end = self._file_offsets[number : number + 2]
        raw, compressed = _FILES_DECODER.decode(self._files[start:end])
        return Shard(self._rows[number], self._layouts[self._shard_layouts[number]], raw, compressed)

    def __iter__(self) -> Iterator[Shard]:
        return (self[number] for number in range(len(self)))

    def locate(self, row: int) -> tuple[int, int]:
        """Return the number of the shard that holds a row of the split, and the row's index within that shard."""
        if not 0 <= row < self.rows:
            raise IndexError(f"{self._url} has {self.rows:,} rows, so there is no row {row:,}.")
        number = int(self._row_ends.searchsorted(row, side="right"))
        return number, int(row - self._row_ends[number]) + self._rows[number]

    def shards_of(self, rows: np.ndarray) -> list[int]:
        """Return the numbers of the shards that hold these rows, each once, in the order of their first use."""
        if len(rows) and not 0 <= rows.min() <= rows.max() < self.rows:
            raise IndexError(f"{self._url} has {self.rows:,} rows, so some of those asked for do not exist.")
        return list(dict.fromkeys(self._row_ends.searchsorted(rows, side="right").tolist()))

    def checksum(self, num_shards: int) -> str:
        """Return the `IndexChecksum` of the first `num_shards` shards."""
        if num_shards == len(self):
            return self._whole_checksum
        # An index that was loaded from a copy has no running checksums, until they are first needed.
        checksums = list(self._checksums)
        while checksums[-1].num_shards + _CHECKSUM_BATCH_SIZE <= num_shards:
            checksums.append(self._advance(checksums[-1], checksums[-1].num_shards + _CHECKSUM_BATCH_SIZE))
        self._checksums = checksums
        nearest = bisect.bisect_right(checksums, num_shards, key=lambda checksum: checksum.num_shards) - 1
        return self._advance(checksums[nearest], num_shards).hexdigest()

    def _advance(self, start: IndexChecksum, num_shards: int) -> IndexChecksum:
        """Return the running checksum of the first `num_shards` shards, given that of fewer."""
        checksum = start.copy()
        shards = [self[number] for number in range(start.num_shards, num_shards)]
        checksum.update([(shard.rows, shard.raw.bytes, shard.raw.hashes) for shard in shards])
        return checksum

    def save(self, copy: IndexCopy, index_checksum: str) -> None:
        """Store a binary copy. `index_checksum` is that of the `index.json` that was parsed."""
        summary = {
            "layouts": self._layouts,
            "largest_shard_bytes": self.largest_shard_bytes,
            "stored_bytes": self.stored_bytes,
            "is_compressed": self.is_compressed,
            "whole_checksum": self._whole_checksum,
        }
        arrays: list[Any] = [self._shard_layouts, self._rows, self._has_checksum, self._file_offsets, self._files]
        copy.write(index_checksum, summary, [memoryview(each) for each in arrays])

    def _load(self, copy: IndexCopy) -> None:
        summary = copy.summary
        for layout_id, fields in enumerate(summary["layouts"]):
            key = tuple(tuple(field) if isinstance(field, list) else field for field in fields)
            self._layout_ids[key] = layout_id
        self.largest_shard_bytes = summary["largest_shard_bytes"]
        self.stored_bytes = summary["stored_bytes"]
        self.is_compressed = summary["is_compressed"]
        self._whole_checksum = summary["whole_checksum"]

        shard_layouts, rows, has_checksum, file_offsets, self._files = copy.buffers
        self._shard_layouts = array("H", shard_layouts)
        self._rows = array("q", rows)
        self._has_checksum = array("B", has_checksum)
        self._file_offsets = array("q", file_offsets)

    def _extend(self, entries: list[ShardEntry]) -> None:
        if len(self) + len(entries) > MAX_SHARDS:
            raise UserError(f"{self._url} has over {MAX_SHARDS:,} shards. Use larger shards, or several sources.")
        encoder = msgspec.msgpack.Encoder()
        for entry in entries:
            self._shard_layouts.append(self._layout_id(entry))
            _check_files(self._url, entry)
            raw = msgspec.structs.astuple(entry.raw_data)
            compressed = entry.zip_data and msgspec.structs.astuple(entry.zip_data)
            encoder.encode_into((raw, compressed), self._files, len(self._files))
            self._file_offsets.append(len(self._files))

        self._rows.extend([entry.samples for entry in entries])
        self._has_checksum.extend([bool(entry.raw_data.hashes) for entry in entries])
        self.largest_shard_bytes = max(self.largest_shard_bytes, *[entry.raw_data.bytes for entry in entries])
        self.stored_bytes += sum([(entry.zip_data or entry.raw_data).bytes for entry in entries])
        self.is_compressed |= any(entry.zip_data for entry in entries)
        checksum = self._checksums[-1].copy()
        checksum.update([(entry.samples, entry.raw_data.bytes, entry.raw_data.hashes) for entry in entries])
        self._checksums.append(checksum)

    def _layout_id(self, entry: ShardEntry) -> int:
        """Return the number of an entry's layout. A layout is checked when it first appears."""
        key = (
            entry.column_names,
            entry.column_encodings,
            entry.column_sizes,
            entry.compression,
            entry.hashes,
            entry.size_limit,
        )
        layout_id = self._layout_ids.get(key)
        if layout_id is None:
            _check_columns(self._url, entry)
            layout_id = len(self._layout_ids)
            if layout_id == MAX_LAYOUTS:
                raise UserError(f"The shards of {self._url} have over {MAX_LAYOUTS:,} different column settings.")
            self._layout_ids[key] = layout_id
        return layout_id


def read_index(store: Store) -> ShardIndex | None:
    """Read and check the index of the split in `store`. Returns None if there is none."""
    url = f"{store.url}/{INDEX_FILE}"
    try:
        file = store.open(INDEX_FILE)
    except (FileNotFoundError, NotADirectoryError):
        return None
    with file:
        size = file.seek(0, io.SEEK_END)
        if size > MAX_INDEX_BYTES:
            raise UserError(f"{url} has {size:,} bytes, and an index may have up to {MAX_INDEX_BYTES:,}.")
        file.seek(0)
        if size < MIN_CACHED_INDEX_BYTES:
            return ShardIndex(store.url, parse_entries(file, url))
        return _read_through_cache(store, file, size)


def _read_through_cache(store: Store, file: BinaryIO, size: int) -> ShardIndex:
    """Load the node's binary copy if it was made from exactly these bytes. Otherwise parse them, and store a copy."""
    copy = IndexCopy(str(store.local_path() or store.url), size)
    if copy.load_if_made_from(file):
        return ShardIndex(store.url, copy)
    file.seek(0)
    reader = ChecksummedReader(file)
    shards = ShardIndex(store.url, parse_entries(reader, f"{store.url}/{INDEX_FILE}"))
    shards.save(copy, reader.checksum)
    return shards


def _check_columns(url: str, shard: ShardEntry) -> None:
    """Require a `tokens` column, and plain data in every column, also in those that training does not use."""
    names = list(shard.column_names)
    if not len(names) == len(shard.column_encodings) == len(shard.column_sizes):
        raise UserError(f"{url}/{INDEX_FILE} does not give one encoding and one size for each column of a shard.")
    encodings: dict[str, str] = {}
    for name, encoding in zip(names, shard.column_encodings, strict=True):
        if not _SAFE_ENCODING.fullmatch(encoding):
            raise UserError(
                f"{url}: the column {name!r} is stored as {encoding!r}. "
                "Only arrays, numbers and text are read; a pickle can run code."
            )
        if name in encodings:
            raise UserError(f"{url}/{INDEX_FILE} has two columns named {name!r}, so it is not clear which to read.")
        encodings[name] = encoding
    if not encodings.get("tokens", "").startswith(("ndarray", "bytes")):
        raise UserError(f"{url} has no `tokens` column of token ids, only {names}. Tokenize it first.")
    if not encodings.get("labels", "ndarray").startswith("ndarray"):
        raise UserError(f"{url} stores `labels` as {encodings['labels']}. They must be an ndarray of token ids.")


def _check_files(url: str, shard: ShardEntry) -> None:
    """Require a known compression, and a size that has room for the rows' offsets."""
    _check_file(url, shard.raw_data)
    if shard.zip_data is not None:
        _check_file(url, shard.zip_data)
        if not _COMPRESSION.fullmatch(shard.compression or ""):
            raise UserError(f"{url}/{INDEX_FILE} names the compression {shard.compression!r}, which Streaming lacks.")
    if 4 * shard.samples > shard.raw_data.bytes:
        raise UserError(
            f"{url}/{INDEX_FILE} gives the shard {shard.raw_data.basename!r} {shard.samples:,} rows, "
            f"which do not fit in its {shard.raw_data.bytes:,} bytes."
        )


def _check_file(url: str, file: FileEntry) -> None:
    """Require a name within the split's folder, a size that MDS can address, and known hash functions."""
    parts = file.basename.split("/")
    if ".." in parts or parts[0] == "" or parts[-1] in ("", ".") or "\0" in file.basename:
        raise UserError(f"{url}/{INDEX_FILE} names a shard outside its folder: {file.basename!r}.")
    if file.bytes > MAX_SHARD_BYTES:
        raise UserError(
            f"{url}/{INDEX_FILE} gives the shard {file.basename!r} {file.bytes:,} bytes. An MDS shard is under 4 GiB."
        )
    for name in file.hashes:
        if name not in HASH_FUNCTIONS:
            raise UserError(f"{url}/{INDEX_FILE} names the hash function {name[:200]!r}, which Streaming lacks.")
