"""Runs downloads in background threads, the most urgent first."""

import collections
import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
log = logging.getLogger("dalsegno")


class FetchQueue(Generic[T]):
    """Calls `fetch` once for each item of a list that is replaced as time goes on.

    `fetch` returns False if the item cannot be fetched yet. The queue then pauses until it is given a list again.
    Threads exist only while there is work. They are daemons, so a download never delays the end of the process.
    """

    def __init__(self, fetch: Callable[[T], bool], max_threads: int) -> None:
        self._fetch = fetch
        self._max_threads = max_threads
        self._waiting: collections.deque[T] = collections.deque()
        self._started: set[T] = set()  # of the current list: running, done or failed
        self._num_threads = 0
        self._condition = threading.Condition()

    def replace(self, items: Sequence[T]) -> None:
        """Fetch these items, in order, in place of those that have not started yet."""
        with self._condition:
            self._started.intersection_update(items)
            self._waiting = collections.deque(item for item in items if item not in self._started)
            for _ in range(min(len(self._waiting), self._max_threads - self._num_threads)):
                threading.Thread(target=self._work, name="shard-fetch", daemon=True).start()
                self._num_threads += 1

    def wait(self) -> None:
        """Block until nothing is being fetched."""
        with self._condition:
            self._condition.wait_for(lambda: self._num_threads == 0)

    def _work(self) -> None:
        while True:
            with self._condition:
                if not self._waiting:
                    self._num_threads -= 1
                    self._condition.notify_all()
                    return
                item = self._waiting.popleft()
                self._started.add(item)
            try:
                is_fetched = self._fetch(item)
            except Exception as error:  # Whoever needs the item fetches it again, and then gets the error.
                log.debug(f"Fetching ahead failed: {error}")
                continue
            if not is_fetched:
                with self._condition:
                    self._started.discard(item)
                    self._waiting.clear()
