"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import contextlib
import io
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from obstore import exceptions

from llm.errors import Unavailable, UserError
from llm.stores.base import Entry, Store
from llm.stores.clients import connect
from llm.stores.local import atomic_write
from llm.stores.retries import retry

_PART = 16 * 2**20
_MAX_PARTS = 10_000
_NO_BUCKET = re.compile(r"NoSuchBucket|ContainerNotFound")
_REFUSED = re.compile(r"status code: 40[0134]|redirect without LOCATION", re.IGNORECASE)


class RemoteStore(Store):
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        try:
            self._client = connect(self.url)
        except (exceptions.BaseError, ValueError) as error:
            raise UserError(f"{self.url} cannot be opened: {_gist(error)}.") from None

    @contextlib.contextmanager
    def _asking(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError(key) from None
        except (FileNotFoundError, exceptions.BaseError) as error:
            text = str(error)
            # obstore reports a missing bucket as it does a missing key, which would pass for an empty folder.
            if _NO_BUCKET.search(text):
                raise UserError(f"The bucket of {self.url} does not exist. Create it, or correct the name.") from None
            if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
                raise FileNotFoundError(2, "No such file", f"{self.url}/{key}") from None
            denied = isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError)
            if denied or (_REFUSED.search(text) and "RequestTimeout" not in text):
                cure = "Check the credentials, their rights, and the region."
                raise UserError(f"{self.url} refused the request ({_gist(error)}). {cure}") from None
            raise Unavailable(f"{self.url} is not answering ({_gist(error)}).") from None

    def read(self, key: str) -> bytes:
        with self._asking(key):
            return bytes(self._client.get(key).bytes())

    def read_range(self, key: str, start: int, end: int) -> Any:
        with self._asking(key):
            return self._client.get_range(key, start=start, end=end)

    def size(self, key: str) -> int:
        with self._asking(key):
            return self._client.head(key)["size"]

    def write(self, key: str, data: bytes) -> None:
        with self._asking(key):
            self._client.put(key, data)

    def create(self, key: str, data: bytes) -> bool:
        with contextlib.suppress(FileExistsError), self._asking(key):
            self._client.put(key, data, mode="create")
        # Reading back settles a write whose answer was lost and whose retry then found the key taken.
        return self.read(key) == data

    def upload(self, key: str, source: Path) -> None:
        part = max(_PART, source.stat().st_size // _MAX_PARTS + 1)
        with self._asking(key):
            self._client.put(key, source, chunk_size=part, max_concurrency=8)

    def download(self, key: str, target: Path) -> None:
        size = self.size(key)
        with atomic_write(target) as file, ThreadPoolExecutor(8) as pool:
            for wave in range(0, size, 8 * _PART):
                starts = range(wave, min(wave + 8 * _PART, size), _PART)
                file.writelines(pool.map(lambda at: self.read_range(key, at, min(at + _PART, size)), starts))

    def open(self, key: str) -> BinaryIO:
        return io.BufferedReader(_Reader(self, key), buffer_size=_PART // 2)

    def list(self, folder: str = "") -> dict[str, Entry]:
        with self._asking(folder):
            found = self._client.list(folder or None).collect()
        return {item["path"]: Entry(item["size"], item["e_tag"]) for item in found}

    def delete(self, keys: Iterable[str]) -> None:
        def remove(key: str) -> None:
            with contextlib.suppress(FileNotFoundError), self._asking(key):
                self._client.delete(key)

        with ThreadPoolExecutor(8) as pool:
            tuple(pool.map(remove, keys))


class _Reader(io.RawIOBase):
    """Reads by ranges, so that a dropped connection costs one range and not hours of a long file."""

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key, self._at, self._size = store, key, 0, store.size(key)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_PART), b""))

    def readinto(self, buffer: Any) -> int:
        count = max(min(len(buffer), self._size - self._at), 0)
        if count:
            data = retry(lambda: self._store.read_range(self._key, self._at, self._at + count), 60)
            memoryview(buffer).cast("B")[:count] = memoryview(data)
        self._at += count
        return count


def _gist(error: Exception) -> str:
    """The telling part of obstore's long message, and never a URL's query, which may hold a signature."""
    text = str(error)
    telling = r"<Code>(\w+)</Code>|status code: (\d+[ \w]*)|(Connection ?refused|timed ?out|dns error)"
    for pattern in telling.split("|", 2):
        if match := re.search(pattern, text, re.IGNORECASE):
            return match[1]
    return re.sub(r"\?\S+", "", text.splitlines()[0])[:200]
