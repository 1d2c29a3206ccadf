"""S3, Google Cloud Storage and Azure Blob Storage, through obstore."""

import asyncio
import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from obstore import exceptions

from llm.errors import Unavailable, UserError
from llm.stores.base import Entry, Store, UploadCancelled
from llm.stores.clients import Connection, Limits
from llm.stores.failures import Failure
from llm.stores.local import atomic_write
from llm.stores.ranges import open_ranges
from llm.stores.retries import default_timeout, retry

T = TypeVar("T")
Item = TypeVar("Item")
log = logging.getLogger("dalsegno")

_DOWNLOAD_PART_BYTES = 16 * 2**20
_CONCURRENCY = 8  # of downloads and deletions
_MAX_PARTS = 10_000  # S3's limit for one upload
_PART_RETRY_TIMEOUT = 30.0  # seconds for which one part or page is retried, before its upload or listing starts again
_CANCEL_POLL = 0.05  # seconds
_ORDINARY_LIMITS = Limits()
_OBSTORE_ERRORS = (exceptions.BaseError, FileNotFoundError)


class Pace(NamedTuple):
    """How a file is uploaded. The parts that are sent at once share the link, and each must arrive within `timeout`."""

    part_bytes: int
    parts_at_once: int
    timeout: float  # seconds

    @property
    def slowest_link(self) -> float:
        """The bytes a second that this pace needs."""
        return self.part_bytes * self.parts_at_once / self.timeout


# They need 1.1 MB/s, 70 kB/s and 6 kB/s. S3 takes no part under 5 MiB.
PACES = (Pace(16 * 2**20, 8, 120.0), Pace(8 * 2**20, 2, 240.0), Pace(5 * 2**20, 1, 900.0))


class _TimedOut(Unavailable):
    """A request took too long. The link may be down, or only slow."""


class RemoteStore(Store):
    """A prefix in an object store's bucket. Each request is retried through throttling and outages; see `retry`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/")
        self._connection = Connection(self.url)
        self._credentials_have_worked = False
        self._pace_index = 0
        retry(lambda: self._client)  # wrong settings are refused now

    @property
    def _client(self) -> Any:
        return self._connection.client(_ORDINARY_LIMITS)

    def read(self, key: str) -> bytes:
        return retry(lambda: self._send(key, lambda client: bytes(client.get(key).bytes())))

    def read_range(self, key: str, start: int, end: int) -> Any:
        """The bytes from `start` up to `end`, as an object with the buffer protocol."""
        return retry(lambda: self._send(key, lambda client: client.get_range(key, start=start, end=end)))

    def size(self, key: str) -> int:
        def request(client: Any) -> int:
            try:
                return client.head(key)["size"]
            except exceptions.BaseError as error:
                if Failure(error).status not in (400, 401, 403):
                    raise
            # The response to a HEAD has no body, and so no error code. That to a GET tells expiry from refusal.
            return client.get(key).meta["size"]

        return retry(lambda: self._send(key, request))

    def write(self, key: str, data: bytes) -> None:
        retry(lambda: self._put(key, data, len(data)))

    def create(self, key: str, data: bytes) -> bool:
        def put_if_absent(client: Any) -> None:
            with contextlib.suppress(exceptions.AlreadyExistsError, exceptions.PreconditionError):
                client.put(key, data, mode="create")

        def attempt() -> bool:
            self._send(key, put_if_absent)
            # If the response to our write was lost, its retry found the key taken. Reading back tells whose it is.
            try:
                return self.read(key) == data
            except FileNotFoundError:  # the conflict was with a request that has not finished, or that failed
                raise Unavailable(f"{self.url} is busy with another request for {key}.") from None

        return retry(attempt)

    def upload(self, key: str, source: Path, is_cancelled: Callable[[], bool] | None = None) -> None:
        size = source.stat().st_size
        retry(lambda: self._put(key, source, size, is_cancelled))

    def download(self, key: str, target: Path) -> None:
        size = self.size(key)

        def read_part(start: int) -> Any:
            return self.read_range(key, start, min(start + _DOWNLOAD_PART_BYTES, size))

        with atomic_write(target) as file:
            file.writelines(_in_parallel(read_part, range(0, size, _DOWNLOAD_PART_BYTES)))

    def open(self, key: str) -> BinaryIO:
        return open_ranges(functools.partial(self.read_range, key), self.size(key))

    def list(self, folder: str = "") -> dict[str, Entry]:
        limits = _ORDINARY_LIMITS

        def request(client: Any) -> dict[str, Entry]:
            nonlocal limits
            entries = {}
            for items in client.list(folder or None, chunk_size=1000):
                entries.update({item["path"]: Entry(item["size"], item["e_tag"]) for item in items})
                # If a later page fails, the next attempt insists on each page, or a long listing might never end.
                limits = Limits(retry_timeout=_part_retry_timeout())
            return entries

        return retry(lambda: self._send(folder, request, limits))

    def delete(self, keys: Iterable[str]) -> None:
        def delete_one(key: str) -> None:
            with contextlib.suppress(FileNotFoundError):
                retry(lambda: self._send(key, lambda client: client.delete(key)))

        for _ in _in_parallel(delete_one, tuple(keys)):
            pass

    def _send(self, key: str, request: Callable[[Any], T], limits: Limits = _ORDINARY_LIMITS) -> T:
        """Call `request` with a client, and turn obstore's exceptions into those that `Store` promises.

        A wrong region and expired credentials are each put right once, without a pause.
        """
        may_follow_region = True
        may_reload_credentials = True
        while True:
            client = self._client_with(limits)
            try:
                result = request(client)
            except _OBSTORE_ERRORS as error:
                failure = Failure(error)
            else:
                self._credentials_have_worked = True
                return result

            if failure.wrong_region and may_follow_region:
                may_follow_region = False
                self._connection.follow_region(client)
            elif (failure.expired or failure.bad_credentials) and may_reload_credentials:
                may_reload_credentials = False
                self._connection.reload_credentials(client)
            elif failure.timed_out:
                raise _TimedOut(f"{self.url} is not answering (timed out).")
            else:
                raise failure.as_error(self.url, key, self._credentials_have_worked)

    def _client_with(self, limits: Limits) -> Any:
        try:
            return self._connection.client(limits)
        except UserError as error:
            if self._credentials_have_worked:  # so the settings are right, and their source may recover
                raise Unavailable(f"The credentials for {self.url} cannot be renewed. {error}") from None
            raise

    def _put(self, key: str, source: Path | bytes, size: int, is_cancelled: Callable[[], bool] | None = None) -> None:
        """Upload a file. If that times out though the store answers, the link is slow: start again at a slower pace."""
        while True:
            index = self._pace_index
            started = time.monotonic()
            try:
                self._put_at_pace(key, source, size, PACES[index], is_cancelled)
                break
            except _TimedOut:
                if index + 1 == len(PACES) or not self._answers(key):
                    raise
            self._pace_index = index + 1
            log.warning(f"The link to {self.url} is slow, so uploads now send fewer parts at once and wait longer.")

        bytes_per_second = size / max(time.monotonic() - started, 1e-6)
        if index > 0 and size >= PACES[index].part_bytes and bytes_per_second > 2 * PACES[index - 1].slowest_link:
            self._pace_index = index - 1

    def _put_at_pace(
        self, key: str, source: Path | bytes, size: int, pace: Pace, is_cancelled: Callable[[], bool] | None
    ) -> None:
        part_bytes = max(pace.part_bytes, math.ceil(size / _MAX_PARTS))
        options = {"chunk_size": part_bytes, "max_concurrency": pace.parts_at_once}
        retry_timeout = min(_part_retry_timeout(), pace.timeout) if size > part_bytes else 0.0

        def request(client: Any) -> None:
            if is_cancelled is None:
                client.put(key, source, **options)
            else:
                asyncio.run(_unless_cancelled(lambda: client.put_async(key, source, **options), is_cancelled))

        self._send(key, request, Limits(pace.timeout, retry_timeout))

    def _answers(self, key: str) -> bool:
        """Whether the store sends any response to a small request."""
        try:
            self._client_with(_ORDINARY_LIMITS).head(key)
        except _OBSTORE_ERRORS as error:
            return Failure(error).status is not None
        return True


def _part_retry_timeout() -> float:
    return min(_PART_RETRY_TIMEOUT, default_timeout())


async def _unless_cancelled(start_upload: Callable[[], Any], is_cancelled: Callable[[], bool]) -> None:
    """Run an upload. Cancelling its task closes its connections, so the link is free at once, even in mid-part."""
    if is_cancelled():
        raise UploadCancelled
    upload = asyncio.ensure_future(start_upload())
    while not upload.done():
        if is_cancelled():
            upload.cancel()
            raise UploadCancelled
        await asyncio.wait([upload], timeout=_CANCEL_POLL)
    upload.result()


def _in_parallel(request: Callable[[Item], T], items: Sequence[Item]) -> Iterator[T]:
    """Yield the result for each item in order. Only a few are under way at a time, which bounds the memory.

    A request that fails is retried in the calling thread. That lowers the rate, and lets Ctrl-C end the wait.
    """
    with ThreadPoolExecutor(_CONCURRENCY) as pool:
        for first in range(0, len(items), _CONCURRENCY):
            batch = items[first : first + _CONCURRENCY]
            futures = [pool.submit(retry, functools.partial(request, item), 0) for item in batch]
            for item, future in zip(batch, futures, strict=True):
                if isinstance(future.exception(), Unavailable):
                    yield request(item)
                else:
                    yield future.result()
