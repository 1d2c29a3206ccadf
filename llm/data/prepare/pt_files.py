"""Reads one tensor of integers from a file that `torch.save` wrote, without torch.

`torch.load(weights_only=True)` lets a pickle call torch's own constructors, and before torch 2.10 a crafted file can
corrupt memory through them. Here a pickle can only build a description of a tensor, which is checked before use.
"""

import io
import math
import os
import pickle
import pickletools
import shutil
import struct
import tempfile
import zipfile
from dataclasses import dataclass
from typing import IO, Any, Literal, NamedTuple

import numpy as np

from llm.data.prepare.limits import MAX_PICKLE_SIZE
from llm.errors import UserError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_ZIP_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of its name and its extra field
# A tensor's pickle is far within these. Beyond them, a few bytes can make the unpickler take hours or gigabytes.
_MAX_OPCODES = 1000
_MAX_REFERENCES = 16
_MAX_EXPANDED_SIZE = 2**24  # elements of a tensor that has more than its storage, by repeating some
_DTYPES = {
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ShortStorage": "int16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "uint16": "uint16",
    "uint32": "uint32",
    "uint64": "uint64",
    "BoolStorage": "bool",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "FloatStorage": "float32",
    "DoubleStorage": "float64",
}


class _StorageSpec(NamedTuple):
    """The key under which a storage's bytes are saved, and its dtype."""

    key: Any
    dtype: Any


@dataclass(frozen=True)
class _TensorSpec:
    """Where a tensor lies in its storage. The fields hold whatever the file says, and count in elements."""

    storage_key: Any
    dtype: Any
    offset: Any
    shape: Any
    strides: Any


class _SpecUnpickler(pickle.Unpickler):
    """Answers the few names that a saved tensor uses with stand-ins, and refuses all others. It imports nothing."""

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes on what it is given, so each stand-in is either new or immutable.
        match module, name:
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _TensorSpec(
                    storage.key, storage.dtype, offset, shape, strides
                )
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda storage, offset, shape, strides, _grad, _hooks, dtype, *_: _TensorSpec(
                    storage.key, dtype, offset, shape, strides
                )
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return dict
            case "torch.storage", "UntypedStorage":
                return "uint8"
            case "torch", _ if name in _DTYPES:
                return _DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is no part of a tensor")

    def persistent_load(self, pid: Any) -> _StorageSpec:
        _, dtype, key, *_ = pid
        return _StorageSpec(key, dtype)


def _load_description(file: IO[bytes]) -> Any:
    """Load the pickle at the file's position with `_SpecUnpickler`, if it is as small and simple as a tensor's."""
    start = file.tell()
    data = io.BytesIO(file.read(MAX_PICKLE_SIZE))
    num_references = 0
    for index, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        if opcode.name == "DUP" or opcode.name.endswith("GET"):
            num_references += 1
        is_far_in_memo = opcode.name.endswith("PUT") and int(argument or 0) > _MAX_OPCODES
        if index >= _MAX_OPCODES or num_references > _MAX_REFERENCES or is_far_in_memo:
            raise pickle.UnpicklingError("more than one tensor needs")
    size = data.tell()
    file.seek(start + size)
    return _SpecUnpickler(io.BytesIO(data.getvalue()[:size])).load()


def read_pt(path: str, name: str) -> np.ndarray:
    """Return the tensor in the file at `path`, memory-mapped where the file allows. `name` is for messages."""
    try:
        with open(path, "rb") as file:
            is_zip = file.read(2) == b"PK"
            file.seek(0)
            return _read_zip(file, name) if is_zip else _read_legacy(file, name)
    except UserError:
        raise
    except Exception:  # A damaged pickle or archive raises errors of almost any type.
        raise UserError(f"{name} is damaged or holds pickled objects. Only a plain tensor is read.") from None


def _read_zip(file: IO[bytes], name: str) -> np.ndarray:
    """Read the current format: a zip archive with the pickle and one member for each storage."""
    with zipfile.ZipFile(file) as archive:
        folder = archive.namelist()[0].partition("/")[0]
        with archive.open(f"{folder}/data.pkl") as pickled:
            spec = _read_spec(pickled, name)
        # Torch has recorded the byte order since 2.1.
        big_endian = (
            f"{folder}/byteorder" in archive.namelist() and _read_start(archive, f"{folder}/byteorder") == b"big"
        )
        member = archive.getinfo(f"{folder}/data/{spec.storage_key}")
        if member.compress_type == zipfile.ZIP_STORED:
            if member.CRC:  # torch can be told to leave it at 0
                with archive.open(member) as stored:
                    while stored.read(2**20):  # zipfile compares the checksum at the end
                        pass
            file.seek(member.header_offset)
            name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            start = member.header_offset + _ZIP_HEADER.size + name_length + extra_length
            storage = _memory_map(file, start, member.file_size)
        else:
            with archive.open(member) as compressed, tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(compressed, copy)
                copy.flush()
                storage = _memory_map(copy, 0, None)
    return _view_as_tensor(storage, spec, ">" if big_endian else "<")


def _read_start(archive: zipfile.ZipFile, member_name: str) -> bytes:
    with archive.open(member_name) as member:
        return member.read(16)


def _read_legacy(file: IO[bytes], name: str) -> np.ndarray:
    """Read the format before torch 1.6: five pickles, then each storage as its length and its elements."""
    if _load_description(file) != _LEGACY_MAGIC:
        raise ValueError("not written by torch.save")
    _load_description(file)  # the format's version
    _load_description(file)  # the machine that wrote it
    spec = _read_spec(file, name)
    if _load_description(file) != [spec.storage_key]:
        raise ValueError("not the storage of one tensor")
    file.seek(8, os.SEEK_CUR)  # the storage's length
    return _view_as_tensor(_memory_map(file, file.tell(), None), spec, "<")


def _read_spec(file: IO[bytes], name: str) -> _TensorSpec:
    spec = _load_description(file)
    if not isinstance(spec, _TensorSpec):
        raise UserError(f"{name} must hold one tensor of integers, and holds a {type(spec).__name__}.")
    if spec.dtype not in _DTYPES.values():
        raise ValueError("not a dtype")
    if "int" not in spec.dtype:
        raise UserError(f"{name} must hold one tensor of integers, and holds {spec.dtype}.")
    return spec


def _memory_map(file: IO[bytes], start: int, size: int | None) -> np.ndarray:
    return np.memmap(file, np.uint8, "r")[start:][:size]


def _view_as_tensor(storage: np.ndarray, spec: _TensorSpec, byte_order: Literal["<", ">"]) -> np.ndarray:
    """View a storage's bytes as the tensor, after checking that each of its elements lies inside them."""
    dtype = np.dtype(spec.dtype).newbyteorder(byte_order)
    shape = tuple(spec.shape)
    strides = tuple(spec.strides)
    if not all(isinstance(number, int) and number >= 0 for number in (spec.offset, *shape, *strides)):
        raise ValueError("not a tensor's layout")
    if 0 in shape:
        return np.empty(0, dtype)
    last_element = spec.offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if (last_element + 1) * dtype.itemsize > len(storage):
        raise ValueError("the tensor reaches past its storage")
    if math.prod(shape) > max(len(storage) // dtype.itemsize, _MAX_EXPANDED_SIZE):
        raise ValueError("the tensor is far larger than its storage")
    byte_strides = tuple(stride * dtype.itemsize for stride in strides)
    return np.ndarray(shape, dtype, storage, spec.offset * dtype.itemsize, byte_strides)
