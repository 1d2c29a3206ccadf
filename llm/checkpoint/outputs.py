"""A run folder as callbacks see it: a store that only the newest attempt can write to."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from llm.stores.base import Entry, Store


class Outputs(Store):
    """The store for a run's samples, traces and TensorBoard files.

    `check_newest` raises unless this attempt may write. A file that this attempt has not written yet is first tried
    with a create-only write. So an upload that a newer attempt overtakes does not replace that attempt's file.
    """

    def __init__(self, store: Store, check_newest: Callable[[], None]) -> None:
        self.url = store.url
        self._store = store
        self._check_newest = check_newest
        self._written: set[str] = set()

    def write(self, key: str, data: bytes) -> None:
        if key in self._written or not self.create(key, data):
            self._check_newest()
            self._store.write(key, data)
        self._written.add(key)

    def create(self, key: str, data: bytes) -> bool:
        self._check_newest()
        return self._store.create(key, data)

    def upload(self, key: str, source: Path, is_cancelled: Callable[[], bool] | None = None) -> None:
        self.write(key, source.read_bytes())

    def delete(self, keys: Iterable[str]) -> None:
        self._check_newest()
        self._store.delete(keys)

    def read(self, key: str) -> bytes:
        return self._store.read(key)

    def download(self, key: str, target: Path) -> None:
        self._store.download(key, target)

    def open(self, key: str) -> BinaryIO:
        return self._store.open(key)

    def list(self, folder: str = "") -> dict[str, Entry]:
        return self._store.list(folder)

    def local_path(self, key: str = "") -> Path | None:
        return self._store.local_path(key)
