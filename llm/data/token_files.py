"""Files that already hold token ids: nanoGPT's and llm.c's `.bin`, `.npy` and `.pt`."""

import io
import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from llm.data.inputs import InputFile, on_disk
from llm.data.pt_files import read_pt
from llm.data.records import Record
from llm.errors import UserError

TOKEN_FORMATS = ("bin", "npy", "pt")
_LLMC_HEADER = 1024
_LLMC_KINDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # magic: version, type
_BLOCK = 2**20


def is_bare(file: InputFile) -> bool:
    """Whether the file has no header to say how wide its ids are."""
    with file.open() as stream:
        return file.format == "bin" and int.from_bytes(stream.read(4), "little") not in _LLMC_KINDS


def read_token_file(stream: io.BufferedReader, file: InputFile, eos_id: int | None) -> Iterator[Record]:
    """The ids, unchanged, cut after each end-of-text token so that validation takes whole documents."""
    position, rest = 0, np.empty(0, np.int64)
    for block in {"bin": _bin, "npy": _npy, "pt": _pt}[file.format](stream, file.name):
        ids = np.concatenate([rest, block.astype(np.int64)])
        *documents, rest = np.split(ids, np.flatnonzero(ids == eos_id) + 1)
        if len(rest) >= _BLOCK:
            documents, rest = [*documents, rest], rest[:0]
        for document in documents:
            yield f"token {position}", document
            position += len(document)
    if len(rest):
        yield f"token {position}", rest


def _blocks(stream: io.BufferedReader, name: str, dtype: np.dtype, count: int | None) -> Iterator[np.ndarray]:
    size = 0
    while data := stream.read(_BLOCK * dtype.itemsize):
        size += len(data)
        yield np.frombuffer(data, dtype, len(data) // dtype.itemsize)
    if count is not None and size != count * dtype.itemsize:
        raise UserError(f"{name} is damaged: its header promises {count:,} tokens, and {size:,} bytes follow.")
    if size % dtype.itemsize:
        raise UserError(f"{name} has an odd number of bytes, so it does not hold 16-bit tokens.")


def _bin(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    magic, version, count = struct.unpack("<3i", stream.peek(12)[:12].ljust(12, b"\0"))
    if magic not in _LLMC_KINDS:
        return _blocks(stream, name, np.dtype("<u2"), None)
    if version != _LLMC_KINDS[magic][0]:
        raise UserError(f"{name} has an llm.c header of version {version}, which is not known.")
    stream.read(_LLMC_HEADER)
    return _blocks(stream, name, np.dtype(_LLMC_KINDS[magic][1]), count)


def _npy(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    npy: Any = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read_header(stream)
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file: {error}.") from None
    if dtype.kind not in "iu" or (by_column and len(shape) > 1):
        raise UserError(f"{name} must hold integers in row order, and holds {dtype}. Pickled objects are never read.")
    return _blocks(stream, name, dtype, int(np.prod(shape)))


def _pt(stream: io.BufferedReader, name: str) -> Iterator[np.ndarray]:
    with on_disk(stream) as path:
        tensor = read_pt(path, name)
        for start in range(0, tensor.size, _BLOCK):
            yield tensor.flat[start : start + _BLOCK]
