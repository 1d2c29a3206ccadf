"""An exclusive lock on a folder, which is released when its process ends."""

import errno
import fcntl
import os
import time
from pathlib import Path

from llm.errors import UserError

LOCK_FILE = ".lock"
_held_here: set[Path] = set()  # the folders that this process has locked


class FolderLock:
    """A POSIX record lock on the folder's `.lock` file.

    It works across NFS and, unlike the `flock` that the filelock package takes, no forked child keeps it alive.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None

    def acquire(self, wait: float = 0.0) -> bool:
        """Try to take the lock for up to `wait` seconds, and return whether it was taken."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.folder / LOCK_FILE, os.O_CREAT | os.O_RDWR, 0o666)
        deadline = time.monotonic() + wait
        while True:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _held_here.add(self.folder.resolve())
                return True
            except OSError as error:
                held_by_another = error.errno in (errno.EACCES, errno.EAGAIN)
                if not held_by_another:
                    raise UserError(
                        f"{self.folder} cannot be locked ({error.strerror}). "
                        "Mount it with locking on, or use an object store."
                    ) from None
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.2)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
            _held_here.discard(self.folder.resolve())


def is_locked(folder: Path) -> bool | None:
    """Whether any process holds the folder's lock, or None if that cannot be told. The lock is not taken."""
    if folder.resolve() in _held_here:
        return True  # closing a second descriptor of the file would release the lock
    try:
        descriptor = os.open(folder / LOCK_FILE, os.O_RDONLY)
    except OSError:
        return None
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        return True if error.errno in (errno.EACCES, errno.EAGAIN) else None
    finally:
        os.close(descriptor)
    return False
