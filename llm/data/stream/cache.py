"""The folder of downloaded shards, which all ranks and jobs on a node share.

    shards/lock                     held briefly, by whoever adds or evicts a file
    shards/SPLIT/NAME.mds           a whole, verified and decompressed shard; its mtime is its last use
    shards/SPLIT/NAME.partial       a download, at its final size from the start, and locked by its writer
    shards/SPLIT/usage              an upper bound on the bytes of those files, so that few downloads list the folder
    shards/wanted/READER            the shards that one reader is about to use, locked while that reader lives

Processes agree only through `flock`, which the kernel releases. So one that dies never blocks another.
"""

import contextlib
import fcntl
import math
import os
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

_HEADROOM = 1 / 16  # of the limit, freed beyond need if that takes only shards that nobody wants


class _CachedFile(NamedTuple):
    path: Path
    size: int
    last_use: int


class ShardCache:
    """Keeps the files in some of the folders under `root` within `limit` bytes together, downloads included."""

    def __init__(self, root: Path, folder_names: Iterable[str], limit: int | None) -> None:
        self.root = root
        self.limit = limit
        self._folders = [root / name for name in dict.fromkeys(folder_names)]
        self._has_measured = False  # a usage file from before a power cut may be too low
        self._wanted_descriptor: int | None = None
        if self._folders and limit is not None:
            self._wanted_descriptor = self._create_wanted_file()

    def fetch(self, name: str, size: int, write: Callable[[BinaryIO], None], *, is_urgent: bool) -> bool:
        """Have `write` make the file `name`, unless it exists or another thread or process makes it meanwhile.

        Only an urgent fetch evicts shards that a reader wants. Any other returns False if there is no room.
        """
        path = self.root / name
        partial = path.with_suffix(".partial")
        file: BinaryIO | None
        while True:
            with self._locked():
                if path.exists():
                    return True
                path.parent.mkdir(exist_ok=True)
                if partial.exists() or self._make_room(path.parent, size, is_urgent):
                    file = os.fdopen(os.open(partial, os.O_RDWR | os.O_CREAT, 0o666), "r+b")
                    os.ftruncate(file.fileno(), size)
                elif is_urgent:
                    file = None
                else:
                    return False
            if file is None:
                self._wait_for_a_download()
                continue
            with file, _holding_lock(file.fileno()):
                if _is_at(file, partial):  # otherwise it was finished, given up or evicted while we waited
                    self._complete(file, partial, path, write)
                    return True

    def set_wanted(self, names: Iterable[str]) -> None:
        """Tell all processes on the node which shards this reader is about to use, soonest first."""
        if self._wanted_descriptor is not None:
            content = "\n".join(names).encode()
            os.pwrite(self._wanted_descriptor, content, 0)
            os.ftruncate(self._wanted_descriptor, len(content))

    def record_use(self, descriptor: int) -> None:
        if self.limit is not None:
            with contextlib.suppress(PermissionError):  # another user downloaded it
                os.utime(descriptor)

    def _complete(self, file: BinaryIO, partial: Path, path: Path, write: Callable[[BinaryIO], None]) -> None:
        try:
            write(file)
            file.flush()
            os.fsync(file.fileno())
            with self._locked():
                partial.replace(path)
        except BaseException as error:
            partial.unlink(missing_ok=True)
            if isinstance(error, OSError) and error.filename is None:
                error.filename = str(path)  # for the message about a full disk
            raise

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / "lock").open("ab") as file, _holding_lock(file.fileno()):
            yield

    def _create_wanted_file(self) -> int:
        with self._locked():
            (self.root / "wanted").mkdir(exist_ok=True)
            descriptor = os.open(self.root / "wanted" / uuid.uuid4().hex, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        weakref.finalize(self, os.close, descriptor)
        return descriptor

    def _make_room(self, folder: Path, size: int, is_urgent: bool) -> bool:
        """Reserve `size` bytes in one of the folders, evicting files if need be. Returns whether there was room."""
        if self.limit is None:
            (folder / "usage").unlink(missing_ok=True)  # so that a job with a limit measures the folder again
            return True
        usage = {each: _read_usage(each) for each in self._folders}
        if not self._has_measured or sum(usage.values()) + size > self.limit:
            files = self._evict(self.limit - size, is_urgent)
            for each in self._folders:
                usage[each] = sum(file.size for file in files if file.path.parent == each)
                _write_usage(each, usage[each])
            self._has_measured = True
        if sum(usage.values()) + size > self.limit:
            return False
        _write_usage(folder, usage[folder] + size)
        return True

    def _evict(self, max_bytes: int, is_urgent: bool) -> list[_CachedFile]:
        """Delete files until the rest have at most `max_bytes`, as far as that is allowed. Returns the rest.

        Files that nobody wants go first, the least recently used first. Then come those that are wanted last.
        """
        files = self._list_files()
        total = sum(file.size for file in files)
        if total <= max_bytes:
            return files
        wanted = self._read_wanted()
        files.sort(key=lambda file: (-wanted.get(file.path, math.inf), file.last_use))
        kept = []
        for file in files:
            if file.path in wanted and not is_urgent:
                goal = math.inf
            elif file.path in wanted:
                goal = max_bytes
            else:
                goal = max_bytes * (1 - _HEADROOM)
            if total > goal and _delete_unless_locked(file.path):
                total -= file.size
            else:
                kept.append(file)
        return kept

    def _list_files(self) -> list[_CachedFile]:
        files = []
        for folder in self._folders:
            for path in (*folder.glob("*.mds"), *folder.glob("*.partial")):
                with contextlib.suppress(FileNotFoundError):  # a failed download, or a damaged shard, was removed
                    status = path.stat()
                    files.append(_CachedFile(path, status.st_size, status.st_mtime_ns))
        return files

    def _read_wanted(self) -> dict[Path, int]:
        """Return each shard that a living reader wants, with its earliest place in any reader's list."""
        places: dict[Path, int] = {}
        for list_path in self.root.glob("wanted/*"):
            if _delete_unless_locked(list_path):
                continue
            for place, name in enumerate(list_path.read_text().split()):
                path = self.root / name
                places[path] = min(place, places.get(path, place))
        return places

    def _wait_for_a_download(self) -> None:
        """When unfinished downloads fill the cache, wait until one of them ends."""
        for folder in self._folders:
            for partial in folder.glob("*.partial"):
                with contextlib.suppress(FileNotFoundError), partial.open("r+b") as file, _holding_lock(file.fileno()):
                    return


@contextlib.contextmanager
def _holding_lock(descriptor: int) -> Iterator[None]:
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    try:
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a forked child has the file open


def _delete_unless_locked(path: Path) -> bool:
    """Delete a file, unless a living process is downloading it or owns it. Returns whether it is gone."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            path.unlink()
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


def _is_at(file: BinaryIO, path: Path) -> bool:
    """Whether `path` still names this open file."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), path.stat())
    except FileNotFoundError:
        return False


def _read_usage(folder: Path) -> float:
    try:
        return int((folder / "usage").read_text())
    except (FileNotFoundError, ValueError):
        return math.inf


def _write_usage(folder: Path, size: float) -> None:
    folder.mkdir(exist_ok=True)
    (folder / "usage").write_text(str(size))
