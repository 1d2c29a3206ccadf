"""Writes shards of token ids in Streaming's MDS format. `mds_reader.py` reads them.

Streaming's own writer takes seconds to import and cannot resume. The tests hold this one to the same bytes.

    shard:  number of rows | offset of each row, and of the end | column settings as JSON | rows
    row:    size of each cell | cells, one for each column in alphabetical order
    cell:   one byte: (number of dimensions << 2) + length code | length | values

Numbers of rows, offsets and sizes are little-endian uint32. The length takes 2 ** (length code) bytes.
"""

import itertools
import json
import shutil
import struct
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from llm.stores import Store
from llm.stores.base import file_checksum

MDS_VERSION = 2
IGNORE_INDEX = -100  # in the `labels` column, a position that is left out of the loss

_HASH_ALGORITHM = "xxh3_128"
_UINT32_SIZE = 4
_HEADER_ALLOWANCE = 256  # bytes of a shard's size limit that are kept for its column settings


def encode_row(columns: list[np.ndarray]) -> bytes:
    """Encode one row, given a one-dimensional array for each column."""
    cells = [_cell_header(len(column)) + column.tobytes() for column in columns]
    cell_sizes = [len(cell) for cell in cells]
    return struct.pack(f"<{len(cells)}I", *cell_sizes) + b"".join(cells)


def _cell_header(length: int) -> bytes:
    one_dimension = 1 << 2
    if length < 2**8:
        return struct.pack("<BB", one_dimension + 0, length)
    if length < 2**16:
        return struct.pack("<BH", one_dimension + 1, length)
    return struct.pack("<BI", one_dimension + 2, length)


class SplitWriter:
    """Packs one split's tokens into rows of `seq_len`, and its rows into shards of up to `shard_size` bytes.

    The shards depend on the tokens alone, not on how they were divided among the calls.
    """

    def __init__(
        self, store: Store, folder: str, seq_len: int, dtype: np.dtype, shard_size: int, first_number: int = 0
    ) -> None:
        self.store = store
        self.folder = folder
        self.seq_len = seq_len
        self.dtype = dtype
        self.shard_size = shard_size
        self.first_number = first_number  # in the first shard's name

        self.shards: list[dict[str, Any]] = []  # the index entries of the shards stored so far
        self.num_tokens = 0  # in finished rows
        self.num_documents = 0  # counted by the caller
        self.has_labels = False
        self.has_example_starts = False
        self._partial_row = np.empty(0, dtype)
        # The encoded rows of the next shard wait on disk, because a shard may be large.
        self._pending_rows = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)
        self._pending_row_sizes: list[int] = []

    def add_tokens(self, token_ids: np.ndarray) -> None:
        """Append tokens. A row that they leave unfilled is continued by the next call."""
        token_ids = np.concatenate([self._partial_row, token_ids])
        end_of_full_rows = len(token_ids) - len(token_ids) % self.seq_len
        for start in range(0, end_of_full_rows, self.seq_len):
            self._add_row([token_ids[start : start + self.seq_len]])
        self._partial_row = token_ids[end_of_full_rows:].copy()

    def add_example(self, token_ids: np.ndarray, labels: np.ndarray) -> None:
        """Append one example as a row of its own."""
        self.has_labels = True
        self._add_row([labels, token_ids])

    def add_examples(self, token_ids: Sequence[np.ndarray], labels: Sequence[np.ndarray]) -> None:
        """Append one or more examples as one row, which records where each of them starts."""
        self.has_labels = True
        self.has_example_starts = True
        starts = np.cumsum([0, *(len(example) for example in token_ids[:-1])]).astype(np.uint32)
        self._add_row([starts, np.concatenate(labels), np.concatenate(token_ids)])

    def finish(self) -> None:
        """Store the last shard. Its last row may be shorter than `seq_len`."""
        if len(self._partial_row):
            self._add_row([self._partial_row])
            self._partial_row = np.empty(0, self.dtype)
        if self._pending_row_sizes:
            self._flush_shard()

    def close(self) -> None:
        self._pending_rows.close()

    def state_dict(self) -> dict[str, Any]:
        """Return what a resume needs besides `pending_rows`. The keys are part of the stored format."""
        return {
            "shards": self.shards,
            "tokens": self.num_tokens,
            "documents": self.num_documents,
            "labelled": self.has_labels,
            "example_starts": self.has_example_starts,
            "rest": self._partial_row.tolist(),
            "sizes": self._pending_row_sizes,
        }

    def pending_rows(self) -> bytes:
        """Return the encoded rows that are in no shard yet."""
        self._pending_rows.seek(0)
        return self._pending_rows.read()

    def load_state_dict(self, state: dict[str, Any], pending_rows: bytes) -> None:
        self.shards = state["shards"]
        self.num_tokens = state["tokens"]
        self.num_documents = state["documents"]
        self.has_labels = state["labelled"]
        self.has_example_starts = state.get("example_starts", False)
        self._partial_row = np.array(state["rest"], self.dtype)
        self._pending_row_sizes = state["sizes"]
        self._pending_rows.write(pending_rows)

    def _column_settings(self) -> dict[str, Any]:
        """Return the settings that stand both in each shard's header and in its index entry."""
        encodings = {}
        if self.has_example_starts:
            encodings["example_starts"] = "ndarray:uint32"
        if self.has_labels:
            encodings["labels"] = "ndarray:int32"
        encodings["tokens"] = f"ndarray:{self.dtype.name}"
        return {
            "column_encodings": list(encodings.values()),
            "column_names": list(encodings),
            "column_sizes": [None] * len(encodings),
            "compression": None,
            "format": "mds",
            "hashes": [_HASH_ALGORITHM],
            "size_limit": self.shard_size,
            "version": MDS_VERSION,
        }

    def _add_row(self, columns: list[np.ndarray]) -> None:
        row = encode_row(columns)
        header_size = _HEADER_ALLOWANCE + _UINT32_SIZE * len(self._pending_row_sizes)
        if self.has_example_starts:
            header_size += _HEADER_ALLOWANCE  # the settings of three columns are longer
        size_with_row = header_size + self._pending_rows.tell() + len(row)
        if self._pending_row_sizes and size_with_row > self.shard_size:
            self._flush_shard()
        self._pending_rows.write(row)
        self._pending_row_sizes.append(len(row))
        self.num_tokens += len(columns[-1])

    def _shard_header(self) -> bytes:
        num_rows = len(self._pending_row_sizes)
        settings = json.dumps(self._column_settings()).encode()
        num_integers = num_rows + 2  # the number of rows, their offsets, and the offset of the end
        header_size = _UINT32_SIZE * num_integers + len(settings)
        offsets = itertools.accumulate(self._pending_row_sizes, initial=header_size)
        return struct.pack(f"<{num_integers}I", num_rows, *offsets) + settings

    def _flush_shard(self) -> None:
        """Store the pending rows as the next shard."""
        name = f"shard.{self.first_number + len(self.shards):05}.mds"
        with tempfile.NamedTemporaryFile() as file:
            path = Path(file.name)
            file.write(self._shard_header())
            self._pending_rows.seek(0)
            shutil.copyfileobj(self._pending_rows, file)
            file.flush()
            raw_data = {"basename": name, "bytes": file.tell(), "hashes": {_HASH_ALGORITHM: file_checksum(path)}}
            self.store.upload(f"{self.folder}/{name}", path)

        num_rows = len(self._pending_row_sizes)
        self.shards.append({**self._column_settings(), "raw_data": raw_data, "samples": num_rows, "zip_data": None})
        self._pending_row_sizes = []
        self._pending_rows.seek(0)
        self._pending_rows.truncate()
