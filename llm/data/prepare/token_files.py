"""Reads files that already hold token ids: nanoGPT's and llm.c's `.bin`, `.npy` and `.pt`."""

import io
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from llm.data.prepare.input_file import InputFile, temporary_copy
from llm.data.prepare.pt_files import read_pt
from llm.data.prepare.records import Record
from llm.errors import UserError

TOKEN_FORMATS = ("bin", "npy", "pt")
_BLOCK_SIZE = 2**20  # tokens read at once


class _LlmcFormat(NamedTuple):
    """One of llm.c's two layouts of a `.bin` file."""

    version: int
    dtype: str


_LLMC_FORMAT_BY_MAGIC = {
    20240520: _LlmcFormat(version=1, dtype="<u2"),
    20240801: _LlmcFormat(version=7, dtype="<u4"),
}
_LLMC_HEADER_SIZE = 1024
_LLMC_HEADER_FIELDS = struct.Struct("<3i")  # magic number, version, number of tokens


def is_headerless_bin(file: InputFile) -> bool:
    """Whether this is a `.bin` file as nanoGPT writes it: 16-bit token ids, with no header to say so."""
    if file.format != "bin":
        return False
    with file.open() as stream:
        magic = int.from_bytes(stream.read(4), "little")
    return magic not in _LLMC_FORMAT_BY_MAGIC


def read_token_file(stream: io.BufferedReader, file: InputFile, eos_id: int | None) -> Iterator[Record]:
    """Yield the token ids unchanged, cut after each EOS token so that validation takes whole documents."""
    read_blocks = {"bin": _read_bin, "npy": _read_npy, "pt": _read_pt}[file.format]
    position = 0
    unfinished_document = np.empty(0, np.int64)
    for block in read_blocks(stream, file.name):
        token_ids = np.concatenate([unfinished_document, block.astype(np.int64)])
        document_ends = np.flatnonzero(token_ids == eos_id) + 1
        documents = np.split(token_ids, document_ends)
        unfinished_document = documents.pop()
        if len(unfinished_document) >= _BLOCK_SIZE:  # or a file without EOS tokens would fill the memory
            documents.append(unfinished_document)
            unfinished_document = np.empty(0, np.int64)
        for document in documents:
            yield Record(f"token {position}", document)
            position += len(document)
    if len(unfinished_document):
        yield Record(f"token {position}", unfinished_document)


def _read_bin(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    first_bytes = stream.peek(_LLMC_HEADER_FIELDS.size).ljust(_LLMC_HEADER_FIELDS.size, b"\0")
    magic, version, num_tokens = _LLMC_HEADER_FIELDS.unpack_from(first_bytes)
    llmc_format = _LLMC_FORMAT_BY_MAGIC.get(magic)
    if llmc_format is None:
        return _read_array(stream, name, np.dtype("<u2"), num_tokens=None)
    if version != llmc_format.version:
        raise UserError(f"{name} has an llm.c header of version {version}, which is not known.")
    stream.read(_LLMC_HEADER_SIZE)
    return _read_array(stream, name, np.dtype(llmc_format.dtype), num_tokens)


def _read_npy(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    npy_format: Any = np.lib.format
    try:
        if npy_format.read_magic(stream) == (1, 0):
            shape, fortran_order, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, fortran_order, dtype = npy_format.read_array_header_2_0(stream)
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file: {error}.") from None
    is_integer = dtype.kind in "iu"
    is_column_major = fortran_order and len(shape) > 1
    if not is_integer or is_column_major:
        raise UserError(f"{name} must hold integers in row order, and holds {dtype}. Pickled objects are never read.")
    return _read_array(stream, name, dtype, num_tokens=int(np.prod(shape)))


def _read_pt(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    with temporary_copy(stream) as path:
        tensor = read_pt(path, name)
        for start in range(0, tensor.size, _BLOCK_SIZE):
            yield tensor.flat[start : start + _BLOCK_SIZE]


def _read_array(stream: io.BufferedReader, name: str, dtype: np.dtype, num_tokens: int | None) -> Iterator[np.ndarray]:
    """Yield the rest of the stream in blocks, then check its size against `num_tokens` from the header, if any."""
    num_bytes = 0
    while data := stream.read(_BLOCK_SIZE * dtype.itemsize):
        num_bytes += len(data)
        yield np.frombuffer(data, dtype, count=len(data) // dtype.itemsize)
    if num_tokens is not None and num_bytes != num_tokens * dtype.itemsize:
        raise UserError(
            f"{name} is damaged: its header promises {num_tokens:,} tokens, and {num_bytes:,} bytes follow."
        )
    if num_bytes % dtype.itemsize:
        raise UserError(f"{name} has an odd number of bytes, so it does not hold 16-bit tokens.")
