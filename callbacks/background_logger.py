"""Pass metrics to a tracker from a thread of its own, so that the tracker can neither end nor stall training."""

import collections
import functools
import json
import logging
import threading
import time
from collections.abc import Callable

from composer import Logger, State

from llm.trackers.base import Tracker, scalars_and_histograms
from llm.training.step_logger import StepLogger, Values

log = logging.getLogger("dalsegno")
MAX_WAITING = 20_000  # rows; the oldest make room
STUCK_AFTER = 120.0  # seconds in one call
RETRY_AFTER = 60.0  # seconds between tries to open


class BackgroundLogger(StepLogger):
    def __init__(self, tracker: Tracker, history: bytes, step: int) -> None:
        """`history` is metrics.jsonl at the checkpoint of `step`, from which the tracker gets what it has missed."""
        super().__init__()
        self.tracker, self._history, self._start, self._step = tracker, history, step, step
        self._waiting: collections.deque[tuple[int, Values]] = collections.deque(maxlen=MAX_WAITING)
        self._news, self._closed, self._finished = threading.Event(), threading.Event(), False
        self._calling_since: float | None = None
        # After a roll-back, the last attempt's relay may still be at work, and must finish first.
        earlier = [thread for thread in threading.enumerate() if thread.name == tracker.name]
        self._thread = threading.Thread(target=self._run, args=(earlier,), name=tracker.name, daemon=True)
        self._thread.start()

    def log_step(self, step: int, values: Values) -> None:
        self._step = step
        self.amend_step(values)

    def amend_step(self, values: Values) -> None:
        since = self._calling_since
        if len(self._waiting) == MAX_WAITING or (since is not None and time.monotonic() - since > STUCK_AFTER):
            self._complain("is not keeping up")
        self._waiting.append((self._step, values))
        self._news.set()

    def close(self, state: State, logger: Logger) -> None:
        """Returns at once."""
        self._finished = state.timestamp >= state.max_duration
        self._closed.set()
        self._news.set()

    def wait(self, may_wait: Callable[[], bool]) -> None:
        """After `close`: until the tracker has everything, for as long as `may_wait` holds."""
        while self._thread.is_alive() and may_wait():
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._complain("did not finish in time")

    def _run(self, earlier: list[threading.Thread]) -> None:
        self._calling_since = time.monotonic()
        for thread in earlier:
            thread.join()
        self._calling_since = None
        while not self._try(self._open):
            if self._closed.wait(RETRY_AFTER):
                return
        flushed, closed = float("-inf"), False
        while not closed:
            self._news.wait(1.0)
            self._news.clear()
            closed = self._closed.is_set()
            for _ in range(len(self._waiting)):
                self._try(functools.partial(self._write, *self._waiting.popleft()))
            if not closed and time.monotonic() - flushed >= self.tracker.flush_interval:
                self._try(self.tracker.flush)
                flushed = time.monotonic()
        self._try(lambda: self.tracker.close(self._finished))

    def _open(self) -> None:
        first, history = self.tracker.open(self._start), self._history
        missed, end = [], len(history)
        while end:  # backwards, because the history is long and little of it is missed
            begin = history.rfind(b"\n", 0, end - 1) + 1
            if json.loads(history[begin:end])["step"] < first:
                break
            missed.append((begin, end))
            end = begin
            self._give_way()
        for begin, end in reversed(missed):
            row = json.loads(history[begin:end])
            self._try(functools.partial(self._write, row.pop("step"), row))
            self._give_way()

    def _give_way(self) -> None:
        """A thread that never rests holds the interpreter's lock for 5 ms after each of training's operations."""
        if not self._closed.is_set():
            time.sleep(0.0005)

    def _write(self, step: int, values: Values) -> None:
        self.tracker.write(step, *scalars_and_histograms(values))

    def _try(self, work: Callable[[], None]) -> bool:
        self._calling_since = time.monotonic()
        try:
            work()
        except (Exception, SystemExit) as error:
            self._complain(f"failed ({type(error).__name__}: {' '.join(str(error).split())})")
            return False
        finally:
            self._calling_since = None
        return True

    def _complain(self, trouble: str) -> None:
        if self.tracker.name not in _complained:
            _complained.add(self.tracker.name)
            log.warning(f"{self.tracker.name} {trouble}. Training is not affected, and metrics.jsonl has every step.")


_complained: set[str] = set()  # outlives a roll-back, so that a launch says it once
