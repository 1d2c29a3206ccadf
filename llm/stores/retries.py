"""Waiting for a store or the hub that is throttled or down."""

import contextlib
import logging
import os
import random
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeVar

from llm.errors import Unavailable, UserError

T = TypeVar("T")
log = logging.getLogger("dalsegno")

TIMEOUT_VARIABLE = "DALSEGNO_STORE_TIMEOUT"
_DEFAULT_TIMEOUT = 600.0  # seconds, as are the pauses
_FIRST_PAUSE = 0.5
_LONGEST_PAUSE = 15.0

_scoped_timeout: ContextVar[float | None] = ContextVar("store_timeout", default=None)
# Not the `random` module's own generator: training seeds that alike on all ranks, and must find it undisturbed.
_jitter = random.SystemRandom()


class Throttled(Unavailable):
    """The server answered that it is busy. `retry_after` is the pause that it asked for, in seconds."""

    def __init__(self, message: str, retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class GaveUp(Unavailable):
    """A request was retried for its whole time-out. An enclosing `retry` does not wait for it again."""


def retry(request: Callable[[], T], timeout: float | None = None) -> T:
    """Call `request` until it stops raising `Unavailable`, for up to `timeout` seconds after its first failure.

    Any other error is raised at once. Each request of a remote store retries by itself, so around code that uses a
    store, this function only sets the time-out. None keeps the current time-out, and 0 makes one attempt.
    """
    if timeout is None:
        timeout = current_timeout()
    deadline = 0.0
    failures = 0
    while True:
        try:
            with store_timeout(timeout):
                return request()
        except Unavailable as error:
            if timeout == 0 or isinstance(error, GaveUp):
                raise
            failures += 1
            if failures == 1:
                deadline = time.monotonic() + timeout
                log.warning(f"{error} Waiting up to {timeout:g} s for it.")
            time_left = deadline - time.monotonic()
            if time_left <= 0:
                raise GaveUp(f"{error} Gave up after {timeout:g} s.") from None
            pause = backoff(failures)
            if isinstance(error, Throttled):
                pause += error.retry_after
        time.sleep(min(pause, time_left))


def backoff(failures: int) -> float:
    """Seconds to pause after so many failures in a row. The pause doubles, and is random so that ranks spread out."""
    doublings = min(failures - 1, 16)
    longest = min(_FIRST_PAUSE * 2**doublings, _LONGEST_PAUSE)
    return _jitter.uniform(longest / 2, longest)


@contextlib.contextmanager
def store_timeout(timeout: float) -> Iterator[None]:
    """Within this block, and in this thread, a failed request is retried for `timeout` seconds."""
    token = _scoped_timeout.set(timeout)
    try:
        yield
    finally:
        _scoped_timeout.reset(token)


def current_timeout() -> float:
    """The time-out of the innermost `store_timeout` or `retry`, or else the default."""
    timeout = _scoped_timeout.get()
    return default_timeout() if timeout is None else timeout


def default_timeout() -> float:
    """The time-out of this process, in seconds."""
    text = os.environ.get(TIMEOUT_VARIABLE)
    if not text:
        return _DEFAULT_TIMEOUT
    from llm.config.base import parse_time

    with contextlib.suppress(ValueError):
        amount, unit = parse_time(text)
        if unit == "s":
            return float(amount)
    raise UserError(f"{TIMEOUT_VARIABLE}={text} is not a length of time. Write it like 30s, 10m or 1h.")


def set_default_timeout(timeout: float) -> None:
    """Set the time-out of all threads of this process, and of the processes that it starts."""
    os.environ[TIMEOUT_VARIABLE] = f"{timeout:f}s"
