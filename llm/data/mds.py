"""Writing and reading the MDS shards of token rows.

Streaming's writer takes seconds to import and cannot resume. The tests hold this one to the same bytes.
A shard is: the row count, each row's offset and the end (all uint32), the columns as JSON, then the rows.
"""

import io
import itertools
import json
import shutil
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from llm.stores import Store, patiently
from llm.stores.base import file_checksum

HASH = "xxh3_128"
PATIENCE = 60.0
_SHAPE_TYPES = ("<B", "<H", "<I")


def encode_row(columns: list[np.ndarray]) -> bytes:
    """Each column's size, then for each its rank and the type of its length, its length, and its values."""
    kind = (len(columns[0]) >= 2**8) + (len(columns[0]) >= 2**16)
    head = bytes([1 << 2 | kind]) + struct.pack(_SHAPE_TYPES[kind], len(columns[0]))
    cells = [head + column.tobytes() for column in columns]
    return struct.pack(f"<{len(cells)}I", *map(len, cells)) + b"".join(cells)


def row_bytes(shard: bytes, row: int) -> bytes:
    start, end = struct.unpack_from("<2I", shard, 4 + 4 * row)
    return shard[start:end]


def decode_tokens(row: bytes, entry: dict[str, Any]) -> np.ndarray:
    """The `tokens` column of a row that `encode_row` made."""
    column = entry["column_names"].index("tokens")
    sizes = struct.unpack_from(f"<{len(entry['column_names'])}I", row)
    start = 4 * len(sizes) + sum(sizes[:column])
    cell = row[start : start + sizes[column]]
    header_size = 1 + 2 ** (cell[0] % 4)
    return np.frombuffer(cell[header_size:], entry["column_encodings"][column].removeprefix("ndarray:"))


class SplitWriter:
    """Packs one split's tokens into rows and its rows into shards. The shards depend on the tokens alone."""

    def __init__(self, store: Store, folder: str, seq_len: int, dtype: np.dtype, shard_size: int) -> None:
        self.store, self.folder, self.seq_len, self.dtype, self.shard_size = store, folder, seq_len, dtype, shard_size
        self.shards: list[dict[str, Any]] = []
        self.tokens = self.documents = 0
        self.labelled = False
        self._rest = np.empty(0, dtype)
        self._sizes: list[int] = []
        self._body = tempfile.TemporaryFile()  # noqa: SIM115 (closed by `close`)

    def add_tokens(self, ids: np.ndarray) -> None:
        ids = np.concatenate([self._rest, ids])
        whole = len(ids) - len(ids) % self.seq_len
        for start in range(0, whole, self.seq_len):
            self._add_row([ids[start : start + self.seq_len]])
        self._rest = ids[whole:].copy()

    def add_example(self, ids: np.ndarray, labels: np.ndarray) -> None:
        self.labelled = True
        self._add_row([labels, ids])

    def finish(self) -> None:
        """Write what is left, the last row shorter than the others."""
        if len(self._rest):
            self._add_row([self._rest])
            self._rest = self._rest[:0]
        if self._sizes:
            self._flush()

    def close(self) -> None:
        self._body.close()

    def state(self) -> tuple[dict[str, Any], bytes]:
        """All that `restore` needs to go on from here."""
        self._body.seek(0)
        counts = {"shards": self.shards, "tokens": self.tokens, "documents": self.documents, "labelled": self.labelled}
        return counts | {"rest": self._rest.tolist(), "sizes": self._sizes}, self._body.read()

    def restore(self, state: dict[str, Any], body: bytes) -> None:
        self.shards, self.tokens, self.documents = state["shards"], state["tokens"], state["documents"]
        self.labelled, self._rest, self._sizes = state["labelled"], np.array(state["rest"], self.dtype), state["sizes"]
        self._body.write(body)

    def _config(self) -> dict[str, Any]:
        columns = {"labels": "ndarray:int32"} if self.labelled else {}
        columns["tokens"] = f"ndarray:{self.dtype.name}"
        return {
            "column_encodings": list(columns.values()),
            "column_names": list(columns),
            "column_sizes": [None] * len(columns),
            "compression": None,
            "format": "mds",
            "hashes": [HASH],
            "size_limit": self.shard_size,
            "version": 2,
        }

    def _add_row(self, columns: list[np.ndarray]) -> None:
        row, headroom = encode_row(columns), 256
        if self._sizes and headroom + 4 * len(self._sizes) + self._body.tell() + len(row) > self.shard_size:
            self._flush()
        self._body.write(row)
        self._sizes.append(len(row))
        self.tokens += len(columns[0])

    def _flush(self) -> None:
        name, config, rows = f"shard.{len(self.shards):05}.mds", json.dumps(self._config()).encode(), len(self._sizes)
        offsets = itertools.accumulate(self._sizes, initial=4 * (rows + 2) + len(config))
        with tempfile.NamedTemporaryFile() as file:
            file.write(struct.pack(f"<{rows + 2}I", rows, *offsets) + config)
            self._body.seek(0, io.SEEK_SET)
            shutil.copyfileobj(self._body, file)
            file.flush()
            raw = {"basename": name, "bytes": file.tell(), "hashes": {HASH: file_checksum(Path(file.name))}}
            patiently(lambda: self.store.upload(f"{self.folder}/{name}", Path(file.name)), PATIENCE)
        self.shards.append(self._config() | {"raw_data": raw, "samples": rows, "zip_data": None})
        self._sizes = []
        self._body.seek(0)
        self._body.truncate()
