"""Decodes rows of token ids from MDS shards, whichever tool wrote them. `mds.py` describes the format.

Streaming's own reader takes seconds to import. The tests hold this one to the same results.
"""

import functools
import math
import os
import struct
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from llm.data.index import Layout, Shard
from llm.data.shard_files import REPAIR_ADVICE
from llm.errors import Corrupt, UserError

ARRAY_COLUMNS = ("tokens", "labels", "example_starts")  # any other column is skipped, and never decoded
MAX_ROW_BYTES = 256 * 2**20

# The first byte of a cell whose encoding names no dtype.
_DTYPES_BY_CODE = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}


class _Column(NamedTuple):
    """How to decode one column. A dtype or shape of None is stored in each cell."""

    name: str
    position: int
    dtype: str | None
    shape: tuple[int, ...] | None


_RAW_BYTES = (-1,)  # the shape of a `bytes` column, which has no header


def read_row(descriptor: int, shard: Shard, row: int, split_url: str) -> dict[str, np.ndarray]:
    """Read one row from an open shard file. Returns those of `ARRAY_COLUMNS` that it has, as one-dimensional arrays."""
    return read_row_by_ranges(lambda start, end: os.pread(descriptor, end - start, start), shard, row, split_url)


def read_row_by_ranges(
    read_range: Callable[[int, int], bytes], shard: Shard, row: int, split_url: str
) -> dict[str, np.ndarray]:
    """Like `read_row`, with a function that returns the shard's bytes from a start up to an end. It is called twice."""
    try:
        start, end = struct.unpack("<2I", read_range(4 * (row + 1), 4 * (row + 3)))
        if not 4 * (shard.rows + 2) <= start < end <= shard.raw.bytes:
            raise ValueError("its offsets are outside the file")
        if end - start > MAX_ROW_BYTES:
            raise UserError(
                f"Row {row} of the shard {split_url}/{shard.raw.basename} has {end - start:,} bytes, "
                f"and a row may have up to {MAX_ROW_BYTES:,}. Write the data with shorter rows."
            )
        return decode_row(read_range(start, end), shard.layout)
    except (ValueError, LookupError, struct.error) as error:
        shard_url = f"{split_url}/{shard.raw.basename}"
        raise Corrupt(f"Row {row} of the shard {shard_url} cannot be decoded ({error}). {REPAIR_ADVICE}") from None


def decode_row(data: bytes, layout: Layout) -> dict[str, np.ndarray]:
    """Decode a row's bytes. They start with the size of each cell whose size the layout does not fix."""
    sizes = []
    header_size = 0
    for size in layout.column_sizes:
        if not size:
            (size,) = struct.unpack_from("<I", data, header_size)
            header_size += 4
        sizes.append(size)
    if header_size + sum(sizes) != len(data):
        raise ValueError("its cells do not add up to its size")

    arrays = {}
    for column in _array_columns(layout):
        start = header_size + sum(sizes[: column.position])
        arrays[column.name] = _decode_cell(memoryview(data)[start : start + sizes[column.position]], column)
    if "labels" in arrays and len(arrays["labels"]) != len(arrays["tokens"]):
        raise ValueError("its labels and tokens differ in length")
    return arrays


@functools.lru_cache(maxsize=256)
def _array_columns(layout: Layout) -> list[_Column]:
    columns = []
    for position, (name, encoding) in enumerate(zip(layout.column_names, layout.column_encodings, strict=True)):
        kind, _, details = encoding.partition(":")
        if name == "tokens" and kind == "bytes":  # older llm-foundry shards hold the raw bytes of int64s
            columns.append(_Column(name, position, "int64", _RAW_BYTES))
        elif name in ARRAY_COLUMNS and kind == "ndarray":
            dtype, _, lengths = details.partition(":")
            shape = tuple(map(int, lengths.split(","))) if lengths else None
            columns.append(_Column(name, position, dtype or None, shape))
    return columns


def _decode_cell(cell: memoryview, column: _Column) -> np.ndarray:
    dtype = column.dtype
    if dtype is None:
        dtype = _DTYPES_BY_CODE[cell[0]]
        cell = cell[1:]

    shape = column.shape
    if shape is None:
        num_dimensions, length_code = divmod(cell[0], 4)
        shape = struct.unpack_from(f"<{num_dimensions}{'BHIQ'[length_code]}", cell, 1)
        cell = cell[1 + num_dimensions * 2**length_code :]

    values = np.frombuffer(cell, dtype)
    if shape != _RAW_BYTES and not len(values) == math.prod(shape) == max(shape, default=None):
        raise ValueError(f"`{column.name}` should be one sequence, and has {len(values)} values in the shape {shape}")
    return values
