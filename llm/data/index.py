"""Check an MDS `index.json` before anything acts on it.

An index may come from a stranger, and it names the decoders, hash functions, codecs and files that a reader uses.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, Literal

import xxhash
from pydantic import BaseModel, ConfigDict, NonNegativeInt, ValidationError

from llm.errors import UserError

INDEX = "index.json"

HASH_FUNCTIONS: dict[str, Callable[[bytes], Any]] = {
    **{name: getattr(hashlib, name) for name in hashlib.algorithms_guaranteed if not name.startswith("shake_")},
    **{name: getattr(xxhash, name) for name in xxhash.algorithms_available},
}

_NUMBER = r"(u?int(8|16|32|64)|float(16|32|64))"
_SHAPE = r"[1-9]\d*(,[1-9]\d*)*"
# The MDS encodings that decode to plain data. Others, such as `pkl`, can run code.
_SAFE_ENCODING = re.compile(rf"ndarray(:{_NUMBER}(:{_SHAPE})?)?|bytes|str(_int|_float|_decimal)?|int|{_NUMBER}")
_COMPRESSION = re.compile(r"(br|bz2|gz|snappy|zstd)(:\d+)?")


class _File(BaseModel):
    """A shard's file, compressed or not."""

    model_config = ConfigDict(strict=True, extra="forbid")

    basename: str
    bytes: NonNegativeInt
    hashes: dict[str, str]


class _Shard(BaseModel):
    """A shard's entry in the index, as Streaming's MDSWriter writes it."""

    model_config = ConfigDict(strict=True, extra="forbid")

    format: Literal["mds"]
    version: Literal[2]
    samples: NonNegativeInt
    column_names: list[str]
    column_encodings: list[str]
    column_sizes: list[NonNegativeInt | None]
    compression: str | None
    hashes: list[str]
    size_limit: int | float | str | None
    raw_data: _File
    zip_data: _File | None


def check_index(url: str, index: Any) -> None:
    """Raise UserError unless every shard of the split at `url` is safe to read and holds token ids."""
    shards = index.get("shards") if isinstance(index, dict) else None
    if not isinstance(shards, list) or not shards or index.get("version") != 2:
        raise UserError(f"{url}/{INDEX} is not an MDS index of version 2 with at least one shard.")
    for number, entry in enumerate(shards):
        try:
            shard = _Shard.model_validate(entry)
        except ValidationError as error:
            first = error.errors()[0]
            field = ".".join(map(str, ("shards", number, *first["loc"])))
            raise UserError(f"{url}/{INDEX} is not a valid MDS index ({field!r}: {first['msg']}).") from None
        _check_columns(url, shard)
        _check_files(url, shard)


def _check_columns(url: str, shard: _Shard) -> None:
    """Streaming decodes every column of a row, so each must be plain data, whether or not it is used."""
    names = shard.column_names
    if not len(names) == len(shard.column_encodings) == len(shard.column_sizes):
        raise UserError(f"{url}/{INDEX} does not give one encoding and one size for each column of a shard.")
    encodings: dict[str, str] = {}
    for name, encoding in zip(names, shard.column_encodings, strict=True):
        if not _SAFE_ENCODING.fullmatch(encoding):
            found = f"the column {name!r} is stored as {encoding!r}"
            raise UserError(f"{url}: {found}. Only arrays, numbers and text are read; a pickle can run code.")
        if name in encodings:
            raise UserError(f"{url}/{INDEX} has two columns named {name!r}, so it is not clear which to read.")
        encodings[name] = encoding
    if not encodings.get("tokens", "").startswith(("ndarray", "bytes")):
        raise UserError(f"{url} has no `tokens` column of token ids, only {names}. Tokenize it first.")
    if not encodings.get("labels", "ndarray").startswith("ndarray"):
        raise UserError(f"{url} stores `labels` as {encodings['labels']}. They must be an ndarray of token ids.")


def _check_files(url: str, shard: _Shard) -> None:
    files = [shard.raw_data]
    if shard.zip_data is not None:
        files.append(shard.zip_data)
        if not _COMPRESSION.fullmatch(shard.compression or ""):
            raise UserError(f"{url}/{INDEX} names the compression {shard.compression!r}, which Streaming lacks.")
    for file in files:
        parts = file.basename.split("/")
        if ".." in parts or parts[0] == "" or parts[-1] in ("", ".") or "\0" in file.basename:
            raise UserError(f"{url}/{INDEX} names a shard outside its folder: {file.basename!r}.")
        for name in file.hashes:
            if name not in HASH_FUNCTIONS:
                raise UserError(f"{url}/{INDEX} names the hash function {name!r}, which Streaming lacks.")
