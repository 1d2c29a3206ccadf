"""Retrying a request while its store is unavailable."""

import logging
from collections.abc import Callable
from typing import TypeVar

import tenacity

from llm.errors import Unavailable

T = TypeVar("T")
log = logging.getLogger("dalsegno")

_PAUSES = (0.5, 1.5, 3.5, 7.5, 10.0)  # seconds between attempts; the last repeats


def retry(request: Callable[[], T], timeout: float) -> T:
    """Call `request` until it stops raising `Unavailable`, for up to `timeout` seconds.

    It is called at least once, and a last time when the time is up. Any other error is raised at once.
    """
    backoff = tenacity.wait_chain(*(tenacity.wait_fixed(pause) for pause in _PAUSES))

    def next_pause(state: tenacity.RetryCallState) -> float:
        time_left = timeout - (state.seconds_since_start or 0.0)
        return min(backoff(state), max(time_left, 0.01))

    def warn_once(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome is not None:
            log.warning(f"{state.outcome.exception()} Waiting up to {timeout:g} s for it.")

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(Unavailable),
        stop=tenacity.stop_after_delay(timeout),
        wait=next_pause,
        before_sleep=warn_once,
        reraise=True,
    )
    try:
        return retrying(request)
    except Unavailable as error:
        raise Unavailable(f"{error} Gave up after {timeout:g} s.") from None
