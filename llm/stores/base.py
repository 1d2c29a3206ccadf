"""What every store can do."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import xxhash

from llm.errors import Corrupt


class Entry(NamedTuple):
    size: int
    tag: str | None = None  # changes whenever the content does, where the store has such a thing


class Store(ABC):
    """Files under one prefix, by keys such as `a/b.json`. A file appears whole or not at all.

    A missing key raises FileNotFoundError, an outage `Unavailable`, and a refusal `UserError`.
    """

    url: str

    @abstractmethod
    def read(self, key: str) -> bytes: ...

    @abstractmethod
    def write(self, key: str, data: bytes) -> None: ...

    @abstractmethod
    def create(self, key: str, data: bytes) -> bool:
        """Write only if the key is free, and say whether it was."""

    @abstractmethod
    def upload(self, key: str, source: Path) -> None: ...

    @abstractmethod
    def download(self, key: str, target: Path) -> None: ...

    @abstractmethod
    def open(self, key: str) -> BinaryIO:
        """A seekable reader."""

    @abstractmethod
    def list(self, folder: str = "") -> dict[str, Entry]:
        """Every key under a folder, at any depth."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Keys that are already gone are no error."""

    def local_path(self, key: str = "") -> Path | None:
        """Where the key lies on this machine, if it does."""
        return None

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
    digest = xxhash.xxh3_128()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()
