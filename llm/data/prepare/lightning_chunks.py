"""Reads the token files of LitGPT: litdata's chunks, and the packed chunks of earlier versions and of TinyLlama."""

import functools
import io
import json
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from llm.data.prepare.input_file import InputFile
from llm.data.prepare.limits import MAX_LITDATA_INDEX_SIZE
from llm.data.prepare.records import BadRecord
from llm.data.prepare.token_arrays import BLOCK_SIZE, read_blocks, read_documents
from llm.errors import UserError

PACKED_MAGIC = b"LITPKDS"
_PACKED_HEADER = struct.Struct("<7sQBQ")  # the magic, the version, the dtype's code, the number of tokens
_PACKED_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f4", 7: "<f8", 8: "<u2"}

LITDATA_INDEX = "index.json"
# litdata names a type by its place in a list of torch's or numpy's. Its other formats include pickles.
_TORCH_DTYPES = {11: "u1", 12: "i1", 13: "<i2", 14: "<i2", 15: "<i4", 16: "<i4", 17: "<i8", 18: "<i8", 20: "<u2"}
_NUMPY_DTYPES = dict(enumerate(["i1", "<i2", "<i4", "<i8", "u1", "<u2", "<u4", "<u8"]))
_LITDATA_DTYPES = {
    **{f"no_header_tensor:{code}": dtype for code, dtype in _TORCH_DTYPES.items()},
    **{f"no_header_numpy:{code}": dtype for code, dtype in _NUMPY_DTYPES.items()},
}


def read_packed_chunk(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    """Yield the token ids in blocks. The last chunk of a data set is filled up with a separator token."""
    header = stream.read(_PACKED_HEADER.size).ljust(_PACKED_HEADER.size, b"\0")
    _, version, code, num_tokens = _PACKED_HEADER.unpack(header)
    if version != 1 or code not in _PACKED_DTYPES or num_tokens == 0:
        raise UserError(f"{name} has a LitGPT header that is damaged, or of a version that is not known.")
    return read_blocks(stream, name, np.dtype(_PACKED_DTYPES[code]), num_tokens)


class LitdataIndex(NamedTuple):
    """The content of litdata's `index.json`."""

    config: dict[str, Any]
    chunks: dict[str, dict[str, Any]]  # by file name


@functools.lru_cache(maxsize=1)  # all the chunks of a folder share one index
def read_litdata_index(file: InputFile) -> LitdataIndex | None:
    """Parse an `index.json`, or return None if it is not litdata's."""
    try:
        index = json.loads(file.read_whole(MAX_LITDATA_INDEX_SIZE))
        return LitdataIndex(dict(index["config"]), {chunk["filename"]: chunk for chunk in index["chunks"]})
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def read_litdata_chunk(
    stream: io.BufferedReader, name: str, index_file: InputFile, max_size: int
) -> Iterator[np.ndarray | BadRecord]:
    """Yield each item's token ids. A chunk has the number of its items, their offsets in bytes, and the items."""
    index = read_litdata_index(index_file)
    assert index is not None
    chunk = index.chunks[name.rpartition("/")[2]]
    dtype = _litdata_dtype(index.config, index_file.name)

    num_items = int.from_bytes(stream.read(4), "little")
    header_size = 4 * (num_items + 2)
    damaged = UserError(f"{name} is damaged: its header does not fit its items, or {index_file.name}.")
    if num_items != chunk.get("chunk_size") or header_size > max(max_size, BLOCK_SIZE):
        raise damaged
    header = stream.read(header_size - 4)
    if len(header) != header_size - 4:
        raise damaged
    offsets = np.frombuffer(header, "<u4").astype(np.int64) - header_size
    if offsets[0] != 0:
        raise damaged

    # Only `TokensLoader` counts a chunk's tokens, as `dim`. With the default loader, each item starts with its size.
    prefix_size = 4 if chunk.get("dim") is None and index.config.get("item_loader") != "TokensLoader" else 0
    sizes = np.diff(offsets) - prefix_size
    if (sizes < 0).any() or (sizes % dtype.itemsize).any():
        raise damaged
    if chunk.get("dim") not in (None, int(sizes.sum()) // dtype.itemsize):
        raise damaged
    if prefix_size == 0:
        yield from read_documents(stream, name, dtype, (offsets[1:] // dtype.itemsize).tolist(), name, max_size)
        return

    items = read_documents(stream, name, np.dtype("u1"), offsets[1:].tolist(), name, max_size)
    for item, size in zip(items, sizes, strict=True):
        if isinstance(item, BadRecord):
            yield item
            continue
        data = item.astype(np.uint8).tobytes()
        if int.from_bytes(data[:prefix_size], "little") != size:
            raise damaged
        if size:
            yield np.frombuffer(data, dtype, offset=prefix_size).astype(np.int64)


def _litdata_dtype(config: dict[str, Any], index_name: str) -> np.dtype:
    match config.get("data_format"):
        case [str(data_format)] if data_format in _LITDATA_DTYPES:
            dtype = np.dtype(_LITDATA_DTYPES[data_format])
        case other:
            raise UserError(
                f"The items of {index_name} are stored as {str(other)[:200]}. Only items that are one flat array of "
                "token ids are read, and nothing is unpickled. Export others as JSONL or Parquet."
            )
    if config.get("encryption") or config.get("compression_level") not in (None, "chunk"):
        raise UserError(
            f"The chunks of {index_name} are encrypted, or compressed in pieces, which is not supported. "
            'Write them with no encryption, and with compression_level="chunk".'
        )
    return dtype
