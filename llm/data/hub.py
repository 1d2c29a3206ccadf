"""Requests to the Hugging Face hub, retried through rate limits and outages."""

import contextlib
import email.utils
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from llm.errors import RunError, Unavailable, UserError
from llm.stores.ranges import open_ranges
from llm.stores.retries import Throttled, retry, store_timeout

T = TypeVar("T")
_STALL_TIMEOUT = 60.0  # seconds without a byte, after which a range has failed

# The hub's client uses httpx or requests, by its version. So their errors are known by the names of their base classes.
_NETWORK_ERRORS = {"ChunkedEncodingError", "ConnectionError", "Timeout", "TimeoutError", "TransportError"}
# A download that broke off has no type of its own, over HTTP or over Xet.
_BROKEN_DOWNLOAD = re.compile(r"Consistency check failed|CAS (service|client) error", re.IGNORECASE)


def hub_request(request: Callable[[], T]) -> T:
    """Call a function that uses the hub. Retries it while the hub is busy or unreachable, then raises `Unavailable`.

    Any other error is raised as it is.
    """

    def attempt() -> T:
        try:
            return request()
        except RunError:
            raise
        except Exception as error:  # The hub's client raises unrelated types for names, permissions and networks.
            outage = _as_outage(error)
            if outage is None:
                raise
            raise outage from None

    return retry(attempt)


def hub_request_if_reachable(request: Callable[[], T]) -> T | None:
    """Like `hub_request`, but return None at once if no connection can be made. For what the cache can stand in for."""
    try:
        with store_timeout(0):
            return hub_request(request)
    except Throttled:  # the hub is there, and only busy
        return hub_request(request)
    except Unavailable:
        return None


def hub_file(repository: str, file: str, revision: str | None = None, kind: str = "model") -> Path:
    """Return the local path of a file of a `model` or `dataset` repository, downloading it if need be.

    Raises FileNotFoundError if the repository is known not to have the file.
    """
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def download() -> Path | None:
        try:
            return Path(hf_hub_download(repository, file, revision=revision, repo_type=kind))
        except Exception as error:
            if _means_no_such_file(error, repository, file, revision, kind):
                return None
            # The client turns to its cache after most kinds of outage, but not after a dropped connection.
            cached = try_to_load_from_cache(repository, file, revision=revision, repo_type=kind)
            if isinstance(cached, str) and _as_outage(error) is not None:
                return Path(cached)
            raise

    with _refusing(f"{file} of {repository}"):
        path = hub_request(download)
    if path is None:
        raise FileNotFoundError(file)
    return path


def open_hub_file(path: str, size: int | None = None) -> BinaryIO:
    """Open a file such as `datasets/org/name/data.parquet` for reading by ranges, without downloading it."""
    from huggingface_hub import HfFileSystem
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status

    with _refusing(f"hf://{path}"):
        url = hub_request(lambda: HfFileSystem().url(path))
        if size is None:
            size = hub_request(lambda: HfFileSystem().info(path)["size"])

    def download_range(start: int, end: int) -> bytes:
        headers = build_hf_headers() | {"Range": f"bytes={start}-{end - 1}", "Accept-Encoding": "identity"}
        response = get_session().get(url, headers=headers, timeout=_STALL_TIMEOUT)
        hf_raise_for_status(response)
        data = response.content
        if len(data) == size:  # a mirror may ignore the range
            data = data[start:end]
        if len(data) != end - start:
            raise Unavailable(f"Hugging Face sent {len(data):,} bytes of hf://{path} in place of {end - start:,}.")
        return data

    def read_range(start: int, end: int) -> bytes:
        with _refusing(f"hf://{path}"):
            return hub_request(lambda: download_range(start, end))

    return open_ranges(read_range, size)


@contextlib.contextmanager
def _refusing(name: str) -> Iterator[None]:
    """Turn the errors that `hub_request` does not retry into a `UserError`."""
    try:
        yield
    except RunError:
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None:
            raise  # from this machine, such as a full disk
        raise UserError(
            f"Hugging Face did not give {name} ({type(error).__name__}). "
            "Check the name and HF_TOKEN, or give a local copy."
        ) from None


def _as_outage(error: BaseException | None) -> Unavailable | None:
    """The `Unavailable` that an error or one of its causes amounts to, or None if waiting would not help."""
    from huggingface_hub.errors import OfflineModeIsEnabled

    while error is not None and not isinstance(error, OfflineModeIsEnabled):
        response: Any = getattr(error, "response", None)
        status = getattr(response, "status_code", None)
        if status == 429:
            return Throttled("Hugging Face limits the rate of requests (429).", _retry_after(response.headers))
        if status is not None:
            if status != 408 and status < 500:
                return None
            return Throttled(f"Hugging Face is not answering ({status}).", _retry_after(response.headers))
        class_names = {base.__name__ for base in type(error).__mro__}
        if class_names & _NETWORK_ERRORS or _BROKEN_DOWNLOAD.search(str(error)):
            return Unavailable(f"Hugging Face is not answering ({type(error).__name__}).")
        error = error.__cause__
    return None


def _retry_after(headers: Any) -> float:
    """The seconds that the hub asks to wait: by `Retry-After`, as a number or a date, or by its `RateLimit` header."""
    value = headers.get("Retry-After", "").strip()
    if value.isdecimal():
        return float(value)
    with contextlib.suppress(ValueError):
        return max(0.0, email.utils.parsedate_to_datetime(value).timestamp() - time.time())
    used_up = re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))  # no requests remain for t seconds
    return float(used_up[1]) if used_up else 0.0


def _means_no_such_file(error: Exception, repository: str, file: str, revision: str | None, kind: str) -> bool:
    """Tell a file that the repository lacks from a download that failed."""
    from huggingface_hub import constants, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    if not isinstance(error, LocalEntryNotFoundError):
        return isinstance(error, EntryNotFoundError)

    # A mirror may answer with a bare 404, which the client reports as a miss in its cache.
    response = getattr(error.__cause__, "response", None)
    if getattr(response, "status_code", None) == 404:
        return True
    # With no answer from the hub, the cache may remember that the file was absent.
    if try_to_load_from_cache(repository, file, revision=revision, repo_type=kind) is not None:
        return True
    return constants.HF_HUB_OFFLINE and revision is not None
