"""A lock on a folder that dies with its process."""

import errno
import fcntl
import os
import time
from pathlib import Path

from llm.errors import UserError


class FolderLock:
    """A POSIX record lock: it holds across NFS, and no forked child keeps it alive."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._descriptor: int | None = None

    def acquire(self, wait: float = 0.0) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        self._descriptor = os.open(self.folder / ".lock", os.O_CREAT | os.O_RDWR, 0o666)
        deadline = time.monotonic() + wait
        while True:
            try:
                fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    cure = "Mount it with locking on, or use an object store."
                    raise UserError(f"{self.folder} cannot be locked ({error.strerror}). {cure}") from None
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.2)

    def release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
