"""Reads the files that describe a model or a tokenizer. They are read whole, so each has a limit on its size."""

import json
from pathlib import Path
from typing import Any, BinaryIO

from llm.errors import Corrupt, UserError

MAX_SETTINGS_BYTES = 64 * 2**20  # the index of a model with a trillion parameters has about 20 MiB
MAX_TOKENIZER_BYTES = 256 * 2**20  # a tokenizer.json of 262,144 tokens has about 32 MiB
_CHUNK_BYTES = 2**20


def read_at_most(file: BinaryIO, name: str, limit: int) -> bytes:
    """Read a file to its end, or refuse it as soon as it exceeds `limit` bytes. `name` is for the message."""
    chunks = []
    size = 0
    while chunk := file.read(_CHUNK_BYTES):
        size += len(chunk)
        if size > limit:
            raise UserError(f"{name} is larger than {limit // 2**20} MiB, the limit for such a file.")
        chunks.append(chunk)
    return b"".join(chunks)


def read_small_file(path: Path, name: str, limit: int = MAX_SETTINGS_BYTES) -> bytes:
    """Read a file from a folder that someone else made. A pipe or a device there might never end, so it is refused."""
    if path.exists() and not path.is_file():
        raise UserError(f"{name} is not a regular file.")
    with path.open("rb") as file:
        return read_at_most(file, name, limit)


def parse_json(data: bytes, name: str) -> Any:
    try:
        return json.loads(data)
    except ValueError as error:
        raise Corrupt(f"{name} is damaged: {error}.") from None
    except RecursionError:
        raise Corrupt(f"{name} is damaged: it is nested too deeply.") from None
