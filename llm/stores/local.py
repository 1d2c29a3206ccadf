"""A folder as a store. Unlike obstore's own, it syncs each file before naming it, so a power cut tears none."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from llm.stores.base import Entry, Store

PARTIAL = ".partial"


@contextlib.contextmanager
def atomic_write(target: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """A file that takes its name only once it is whole and on disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (os.replace if replace else os.link)(partial, target)
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
    except OSError as error:
        error.filename = str(target)
        raise
    finally:
        partial.unlink(missing_ok=True)


class LocalStore(Store):
    def __init__(self, root: Path) -> None:
        self.root, self.url = root.absolute(), str(root)

    def local_path(self, key: str = "") -> Path:
        return self.root / key

    def read(self, key: str) -> bytes:
        return (self.root / key).read_bytes()

    def write(self, key: str, data: bytes) -> None:
        with atomic_write(self.root / key) as file:
            file.write(data)

    def create(self, key: str, data: bytes) -> bool:
        try:
            with atomic_write(self.root / key, replace=False) as file:
                file.write(data)
        except FileExistsError:
            return False
        return True

    def upload(self, key: str, source: Path) -> None:
        with source.open("rb") as reader, atomic_write(self.root / key) as writer:
            shutil.copyfileobj(reader, writer)

    def download(self, key: str, target: Path) -> None:
        LocalStore(target.parent).upload(target.name, self.root / key)

    def open(self, key: str) -> io.BufferedReader:
        return (self.root / key).open("rb")

    def list(self, folder: str = "") -> dict[str, Entry]:
        entries = {}
        for parent, _, names in os.walk(self.root / folder, followlinks=True):
            for path in (Path(parent, name) for name in names):
                with contextlib.suppress(FileNotFoundError):
                    entries[path.relative_to(self.root).as_posix()] = Entry(path.stat().st_size)
        return entries

    def delete(self, keys: Iterable[str]) -> None:
        for path in (self.root / key for key in keys):
            path.unlink(missing_ok=True)
            if path.parent != self.root:
                with contextlib.suppress(OSError):
                    path.parent.rmdir()
