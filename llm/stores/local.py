"""A local folder as a store."""

import contextlib
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from llm.stores.base import Entry, Store


@contextlib.contextmanager
def atomic_write(target: Path, replace: bool = True) -> Iterator[BinaryIO]:
    """Open a temporary file that becomes `target` once it is complete and synced to disk.

    Without `replace`, an existing `target` raises FileExistsError.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if replace:
            os.replace(partial, target)
        else:
            os.link(partial, target)
        _sync_folder(target.parent)
    except OSError as error:
        error.filename = str(target)  # for the message, which should not name the temporary file
        raise
    finally:
        partial.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Make a rename within the folder survive a power cut."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class LocalStore(Store):
    """A local folder. Unlike obstore's, it syncs each file before renaming it, so a power cut truncates none."""

    def __init__(self, root: Path) -> None:
        self.root = root.absolute()
        self.url = str(root)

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

    def upload(self, key: str, source: Path, is_cancelled: Callable[[], bool] | None = None) -> None:
        with source.open("rb") as reader, atomic_write(self.root / key) as writer:
            shutil.copyfileobj(reader, writer)

    def download(self, key: str, target: Path) -> None:
        LocalStore(target.parent).upload(target.name, self.root / key)

    def open(self, key: str) -> io.BufferedReader:
        return (self.root / key).open("rb")

    def list(self, folder: str = "") -> dict[str, Entry]:
        entries = {}
        for parent, _, names in os.walk(self.root / folder, followlinks=True):
            for name in names:
                path = Path(parent, name)
                with contextlib.suppress(FileNotFoundError):  # deleted since the walk saw it
                    entries[path.relative_to(self.root).as_posix()] = Entry(path.stat().st_size)
        return entries

    def delete(self, keys: Iterable[str]) -> None:
        for key in keys:
            path = self.root / key
            path.unlink(missing_ok=True)
            if path.parent != self.root:
                with contextlib.suppress(OSError):  # the folder is not empty yet
                    path.parent.rmdir()
