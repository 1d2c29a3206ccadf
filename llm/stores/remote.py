"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import contextlib
import errno
import io
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from obstore import exceptions

from llm.errors import AccessDenied, Unavailable, UserError
from llm.stores.base import Entry, Store
from llm.stores.clients import connect
from llm.stores.local import atomic_write
from llm.stores.retries import retry

_PART_BYTES = 16 * 2**20  # of a multipart upload or a ranged download
_MAX_PARTS = 10_000  # S3's limit for one upload
_CONCURRENCY = 8
_READ_PATIENCE = 60  # seconds for which an open file retries a range

# obstore's exceptions carry no status or error code, so what their types do not tell is read from their text.
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_REFUSED = re.compile(r"status code: 40[0134]|redirect without LOCATION", re.IGNORECASE)
_SUMMARY_PATTERNS = (r"<Code>(\w+)</Code>", r"status code: (\d+[ \w]*)", r"(Connection ?refused|timed ?out|dns error)")


class RemoteStore(Store):
    """A prefix in an object store's bucket."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._client = connect(self.url)
        except (exceptions.BaseError, ValueError) as error:
            raise UserError(f"{self.url} cannot be opened: {_summarize(error)}.") from None

    @contextlib.contextmanager
    def _translating_errors(self, key: str = "") -> Iterator[None]:
        """Turn obstore's exceptions into those that `Store` promises."""
        try:
            yield
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(key) from None
        except (FileNotFoundError, exceptions.BaseError) as error:
            # obstore reports a missing bucket as it does a missing key, which would pass for an empty folder.
            if _NO_BUCKET.search(str(error)):
                raise UserError(f"The bucket of {self.url} does not exist. Create it, or correct the name.") from None
            if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
                raise FileNotFoundError(errno.ENOENT, "No such file", f"{self.url}/{key}") from None
            if _is_refusal(error):
                refusal = AccessDenied if isinstance(error, exceptions.PermissionDeniedError) else UserError
                raise refusal(
                    f"{self.url} refused the request ({_summarize(error)}). "
                    "Check the credentials, their rights, and the region."
                ) from None
            raise Unavailable(f"{self.url} is not answering ({_summarize(error)}).") from None

    def read(self, key: str) -> bytes:
        with self._translating_errors(key):
            return bytes(self._client.get(key).bytes())

    def read_range(self, key: str, start: int, end: int) -> Any:
        """The bytes from `start` up to `end`, as an object with the buffer protocol."""
        with self._translating_errors(key):
            return self._client.get_range(key, start=start, end=end)

    def size(self, key: str) -> int:
        with self._translating_errors(key):
            return self._client.head(key)["size"]

    def write(self, key: str, data: bytes) -> None:
        with self._translating_errors(key):
            self._client.put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        with contextlib.suppress(FileExistsError), self._translating_errors(key):
            self._client.put(key, data, mode="create")
        # If the response to our write was lost, its retry found the key taken. Reading back tells whose it is.
        return self.read(key) == data

    def upload(self, key: str, source: Path) -> None:
        part_bytes = max(_PART_BYTES, source.stat().st_size // _MAX_PARTS + 1)
        with self._translating_errors(key):
            self._client.put(key, source, chunk_size=part_bytes, max_concurrency=_CONCURRENCY)

    def download(self, key: str, target: Path) -> None:
        size = self.size(key)

        def read_part(start: int) -> Any:
            return self.read_range(key, start, min(start + _PART_BYTES, size))

        starts = range(0, size, _PART_BYTES)
        with atomic_write(target) as file, ThreadPoolExecutor(_CONCURRENCY) as pool:
            for first in range(0, len(starts), _CONCURRENCY):  # a few parts at a time, to bound the memory
                file.writelines(pool.map(read_part, starts[first : first + _CONCURRENCY]))

    def open(self, key: str) -> BinaryIO:
        return io.BufferedReader(_RangeReader(self, key), buffer_size=_PART_BYTES // 2)

    def list(self, folder: str = "") -> dict[str, Entry]:
        with self._translating_errors(folder):
            objects = self._client.list(folder or None).collect()
        return {item["path"]: Entry(item["size"], item["e_tag"]) for item in objects}

    def delete(self, keys: Iterable[str]) -> None:
        def delete_one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError), self._translating_errors(key):
                self._client.delete(key)

        with ThreadPoolExecutor(_CONCURRENCY) as pool:
            tuple(pool.map(delete_one, keys))  # taking the results raises any error


class _RangeReader(io.RawIOBase):
    """A remote file that is read by ranges, so that a dropped connection costs one range and not the whole file."""

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store = store
        self._key = key
        self._position = 0
        self._size = store.size(key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readall(self) -> bytes:
        """Read in large ranges; the inherited method would send a request for every few kilobytes."""
        parts = []
        while part := self.read(_PART_BYTES):
            parts.append(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), self._size)
        if end <= start:
            return 0
        data = retry(lambda: self._store.read_range(self._key, start, end), _READ_PATIENCE)
        memoryview(buffer).cast("B")[: end - start] = memoryview(data)
        self._position = end
        return end - start


def _is_refusal(error: Exception) -> bool:
    """Whether the store rejected the request, so that retrying would not help."""
    if isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError):
        return True
    text = str(error)
    return _REFUSED.search(text) is not None and "RequestTimeout" not in text  # S3 gives a timeout the status 400


def _summarize(error: Exception) -> str:
    """The informative part of obstore's long message. Never a URL's query, which may hold a signature."""
    text = str(error)
    for pattern in _SUMMARY_PATTERNS:
        if match := re.search(pattern, text, re.IGNORECASE):
            return match[1]
    return re.sub(r"\?\S+", "", text.splitlines()[0])[:200]
