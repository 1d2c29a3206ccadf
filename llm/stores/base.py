"""The interface of a store, and the checksum that all stored formats use."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from llm.errors import Corrupt, RunError


class UploadCancelled(RunError):
    """An upload was ended on request. The file is stored whole or not at all."""


class Entry(NamedTuple):
    """What a listing says about one file."""

    size: int
    tag: str | None = None  # an object store's ETag, which changes whenever the content does


class FileDigest(NamedTuple):
    """The size and checksum by which a file is verified."""

    bytes: int
    xxh3_128: str


class Store(ABC):
    """A local folder or an object-store prefix, whose files have keys such as `a/b.json`. Writes are atomic.

    A missing key raises FileNotFoundError, and an outage that outlasts the time-out raises `Unavailable`. A missing
    right raises `AccessDenied`, and any other refusal `UserError`.
    """

    url: str

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write the file only if it does not exist, and return whether it was written."""

    @abstractmethod
    def upload(self, key: str, source: Path, is_cancelled: Callable[[], bool] | None = None) -> None:
        """Store a local file. A remote store raises `UploadCancelled` as soon as `is_cancelled` returns True."""

    @abstractmethod
    def download(self, key: str, target: Path) -> None: ...

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """Open a file for reading, with support for seeking."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Entry]:
        """Every key under a folder, at any depth."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Delete files. A key that does not exist is not an error."""

    def local_path(self, key: str = "") -> Path | None:
        """The file's path, or None if the store is remote."""
        return None

    def read_range(self, key: str, start: int, end: int) -> Any:
        """The bytes from `start` up to `end`, as an object with the buffer protocol."""
        with self.open(key) as file:
            file.seek(start)
            return file.read(end - start)

    def read_json(self, key: str) -> Any:
        """The parsed file, or None if there is none."""
        try:
            return json.loads(self.read(key))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ValueError as error:
            raise Corrupt(f"{self.url}/{key} is damaged: {error}.") from None

    def write_json(self, key: str, value: Any) -> None:
        self.write(key, json.dumps(value, indent=1).encode())


def checksum(data: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(data)


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()  # type: ignore[type-var]
