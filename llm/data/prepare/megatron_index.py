"""Reads the `.idx` file that Megatron-LM, NeMo and GPT-NeoX write beside a `.bin` file of bare token ids.

An index lists sequences, and groups them into documents. A sequence is a whole document, unless the text was split
into sentences. An index can be larger than memory, so its arrays are read block by block.
"""

import itertools
import struct
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from llm.data.prepare.input_file import InputFile
from llm.errors import UserError

# The magic, the version, the dtype's code, and the numbers of sequences and of document starts. Then come each
# sequence's length (int32) and offset in bytes (int64), and the sequence at which each document starts (int64).
_MMAP_HEADER = struct.Struct("<9sQBQQ")
_MMAP_MAGIC = b"MMIDIDX\0\0"
# The older layout, `--dataset-impl lazy` or `cached`: the magic, the version, the dtype's code and size, and the
# numbers of sequences, of dimensions and of document starts. Then come four arrays of int64, of which the second
# has each sequence's offset in tokens and the last has the document starts.
_LAZY_HEADER = struct.Struct("<8s6Q")
_LAZY_MAGIC = b"TNTIDX\0\0"
_INTEGER_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_FLOAT_CODES = (6, 7)  # the forks disagree on which is float32 and which is float64
_ENTRIES_PER_BLOCK = 2**16


class MegatronIndex(NamedTuple):
    """What an index says of its `.bin` file."""

    dtype: np.dtype
    document_ends: Iterator[int]  # in tokens


def read_megatron_index(index: InputFile, data_size: int) -> MegatronIndex:
    """Check the index's header, and start to read it. `data_size` is that of the `.bin` file."""
    with index.open_raw() as stream:
        header = stream.read(_LAZY_HEADER.size)
    if header.startswith(_MMAP_MAGIC) and len(header) >= _MMAP_HEADER.size:
        return _read_mmap_layout(index, header, data_size)
    if header.startswith(_LAZY_MAGIC) and len(header) == _LAZY_HEADER.size:
        return _read_lazy_layout(index, header)
    raise UserError(
        f"{index.name} is damaged, or is no index of Megatron's. To read the .bin file as bare ids, move it away."
    )


def _read_mmap_layout(index: InputFile, header: bytes, data_size: int) -> MegatronIndex:
    _, version, code, num_sequences, num_starts = _MMAP_HEADER.unpack_from(header)
    lengths_at = _MMAP_HEADER.size
    offsets_at = lengths_at + 4 * num_sequences
    starts_at = offsets_at + 8 * num_sequences
    size = starts_at + 8 * num_starts
    _check_header(index, version, sizes=(size, size + num_sequences))  # multimodal data adds a byte for each sequence

    float_size = 0
    if code in _FLOAT_CODES:
        float_size = data_size // max(sum(_read_entries(index, lengths_at, "<i4", num_sequences)), 1)
    dtype = _dtype_of(index, code, float_size)

    def sequence_ends() -> Iterator[int]:
        lengths = _read_entries(index, lengths_at, "<i4", num_sequences)
        offsets = _read_entries(index, offsets_at, "<i8", num_sequences)
        end = 0
        for length, offset in zip(lengths, offsets, strict=True):
            if length < 0 or offset != end * dtype.itemsize:
                raise _damaged(index, f"its lengths and offsets disagree at token {end:,}")
            end += length
            yield end

    starts = _read_entries(index, starts_at, "<i8", num_starts)
    return MegatronIndex(dtype, _document_ends(index, sequence_ends(), starts))


def _read_lazy_layout(index: InputFile, header: bytes) -> MegatronIndex:
    _, version, code, item_size, num_sequences, num_dimensions, num_starts = _LAZY_HEADER.unpack(header)
    offsets_at = _LAZY_HEADER.size + 8 * (num_sequences + 1)
    starts_at = offsets_at + 8 * (num_sequences + 1 + num_dimensions)
    _check_header(index, version, sizes=(starts_at + 8 * num_starts,))
    dtype = _dtype_of(index, code, item_size)
    if dtype.itemsize != item_size:
        raise _damaged(index, f"it gives {dtype.name} a size of {item_size} bytes")
    sequence_ends = _read_entries(index, offsets_at + 8, "<i8", num_sequences)
    starts = _read_entries(index, starts_at, "<i8", num_starts)
    return MegatronIndex(dtype, _document_ends(index, sequence_ends, starts))


def _check_header(index: InputFile, version: int, sizes: tuple[int, ...]) -> None:
    if version != 1:
        raise UserError(f"{index.name} is a Megatron index of version {version}, which is not known.")
    if index.size not in sizes:
        raise _damaged(index, f"its header promises {sizes[0]:,} bytes, and it has {index.size:,}")


def _dtype_of(index: InputFile, code: int, float_size: int) -> np.dtype:
    if code in _INTEGER_DTYPES:
        return np.dtype(_INTEGER_DTYPES[code])
    if code in _FLOAT_CODES and float_size in (4, 8):
        return np.dtype(f"<f{float_size}")
    raise _damaged(index, f"its code for the type of the ids, {code}, is unknown or does not fit the data")


def _document_ends(index: InputFile, sequence_ends: Iterator[int], starts: Iterator[int]) -> Iterator[int]:
    """Group the sequences into documents. Those that the index leaves ungrouped, as old merges do, are one each."""
    num_sequences = 0
    for start in starts:
        if start < num_sequences:
            raise _damaged(index, "its documents are out of order")
        end = None
        for end in itertools.islice(sequence_ends, start - num_sequences):  # noqa: B007
            num_sequences += 1
        if num_sequences < start:
            raise _damaged(index, "a document starts beyond its last sequence")
        if end is not None:
            yield end
    yield from sequence_ends


def _read_entries(index: InputFile, offset: int, dtype: str, count: int) -> Iterator[int]:
    item_size = np.dtype(dtype).itemsize
    with index.open_raw() as stream:
        stream.seek(offset)
        for first in range(0, count, _ENTRIES_PER_BLOCK):
            block_size = min(_ENTRIES_PER_BLOCK, count - first)
            yield from np.frombuffer(stream.read(block_size * item_size), dtype, block_size).tolist()


def _damaged(index: InputFile, problem: str) -> UserError:
    return UserError(f"{index.name} is damaged: {problem}.")
