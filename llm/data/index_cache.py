"""Binary copies of large indexes in the node's cache, so that an `index.json` is parsed and checked only once.

A copy is a line of JSON, then raw arrays, then the xxh3_128 of both. It is used only if the index still has the
checksum that the copy records, so the index is always read. A copy that is stale or damaged is made again.
"""

import contextlib
import json
import logging
import os
import uuid
from collections.abc import Sequence
from typing import Any, BinaryIO

import xxhash

from llm.stores import cache_root

# Raise it when `ShardIndex` stores other arrays, or checks more.
COPY_VERSION = 1
_CHUNK_BYTES = 2 * 2**20

log = logging.getLogger("dalsegno")


class ChecksummedReader:
    """Reads a file, and keeps the checksum of all that has been read."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._hash = xxhash.xxh3_128()

    def read(self, size: int, /) -> bytes:
        data = self._file.read(size)
        self._hash.update(data)
        return data

    @property
    def checksum(self) -> str:
        return self._hash.hexdigest()


class IndexCopy:
    """The copy of one split's index. A split has at most one, so that of a grown index replaces the old one."""

    def __init__(self, location: str, index_size: int) -> None:
        self._path = cache_root() / "indexes" / xxhash.xxh3_128_hexdigest(location.encode())
        self._index_size = index_size
        self.summary: dict[str, Any] = {}
        self.buffers: list[bytearray] = []

    def load_if_made_from(self, index_file: BinaryIO) -> bool:
        """Fill `summary` and `buffers`, if there is an intact copy of this index. Without one, it is not read."""
        try:
            recorded_checksum = self._read()
        except (OSError, ValueError, LookupError, TypeError):
            return False
        reader = ChecksummedReader(index_file)
        while reader.read(_CHUNK_BYTES):
            pass
        if reader.checksum != recorded_checksum:
            self.buffers = []
            return False
        return True

    def _read(self) -> str:
        """Load the copy, and return the checksum of the index that it was made from."""
        with self._path.open("rb") as file:
            header_line = file.readline()
            header = json.loads(header_line)
            if header["version"] != COPY_VERSION or header["index_size"] != self._index_size:
                raise ValueError("it is of another version or index")
            if sum(header["sizes"]) > os.fstat(file.fileno()).st_size:
                raise ValueError("it is cut short")
            content_hash = xxhash.xxh3_128(header_line)
            buffers = [bytearray(size) for size in header["sizes"]]
            for buffer in buffers:
                file.readinto(buffer)
                content_hash.update(buffer)
            if file.read() != content_hash.digest():
                raise ValueError("it is damaged")
        self.summary = header["summary"]
        self.buffers = buffers
        return header["index_checksum"]

    def write(self, index_checksum: str, summary: dict[str, Any], buffers: Sequence[memoryview]) -> None:
        """Replace the copy. Several ranks may do so at once. A cache that cannot be written only costs time."""
        header = {
            "version": COPY_VERSION,
            "index_size": self._index_size,
            "index_checksum": index_checksum,
            "summary": summary,
            "sizes": [buffer.nbytes for buffer in buffers],
        }
        header_line = json.dumps(header).encode() + b"\n"
        partial_path = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            content_hash = xxhash.xxh3_128(header_line)
            with partial_path.open("wb") as file:
                file.write(header_line)
                for buffer in buffers:
                    file.write(buffer)
                    content_hash.update(buffer)
                file.write(content_hash.digest())
            partial_path.replace(self._path)
        except OSError as error:
            log.info(f"A large index will be parsed at every start, because its copy cannot be stored: {error}")
        finally:
            with contextlib.suppress(OSError):
                partial_path.unlink()
