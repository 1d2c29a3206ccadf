"""Send metrics to an experiment tracker, such as W&B, from a background thread."""

import collections
import functools
import logging
import threading
import time
from collections.abc import Callable

from composer import Logger, State

from llm.checkpoint.metric_history import MetricHistory
from llm.trackers.base import Tracker, scalars_and_histograms
from llm.training.step_logger import Metrics, StepLogger

log = logging.getLogger("dalsegno")

MAX_QUEUED = 20_000  # records; beyond this the oldest are dropped
STUCK_AFTER = 120.0  # seconds in one call to the tracker
RETRY_AFTER = 60.0  # seconds between tries to open the tracker

# The trackers that we have warned about. It outlives a rollback, so that a process warns once about each.
_warned_trackers: set[str] = set()


class BackgroundLogger(StepLogger):
    """Queues each step's metrics for a thread that calls the tracker, which can thus neither crash nor stall training.

    `history` has the metrics as of the checkpoint of `step`. The tracker is first sent the steps in it that it lacks.
    """

    def __init__(self, tracker: Tracker, history: MetricHistory, step: int) -> None:
        super().__init__()
        self.tracker = tracker
        self._history = history
        self._start_step = step
        self._last_step = step
        self._queue: collections.deque[tuple[int, Metrics]] = collections.deque(maxlen=MAX_QUEUED)
        self._wake_up = threading.Event()
        self._closed = threading.Event()
        self._run_finished = False
        self._call_started: float | None = None  # None while the thread is not in a call to the tracker
        self._thread = threading.Thread(target=self._run, name=tracker.name, daemon=True)

    def start(self) -> None:
        """Start sending. Until then the tracker is not called, and metrics are only queued."""
        # After a rollback, the previous attempt's thread may still be writing, and must finish first.
        self._earlier_threads = [thread for thread in threading.enumerate() if thread.name == self.tracker.name]
        self._thread.start()

    def log_step(self, step: int, metrics: Metrics) -> None:
        self._last_step = step
        self.amend_step(metrics)

    def amend_step(self, metrics: Metrics) -> None:
        if len(self._queue) == MAX_QUEUED or self._is_stuck():
            self._warn_once("is not keeping up")
        self._queue.append((self._last_step, metrics))
        self._wake_up.set()

    def close(self, state: State, logger: Logger) -> None:
        """Tell the thread to send what is queued and close the tracker. It returns at once; see `wait`."""
        self._run_finished = state.timestamp >= state.max_duration
        self._closed.set()
        self._wake_up.set()

    def wait(self, may_wait: Callable[[], bool]) -> None:
        """After `close`, block until the tracker has everything or `may_wait` returns False."""
        while self._thread.is_alive() and may_wait():
            self._thread.join(0.05)
        if self._thread.is_alive():
            self._warn_once("did not finish in time")

    def _is_stuck(self) -> bool:
        call_started = self._call_started  # read once, because the thread may reset it
        return call_started is not None and time.monotonic() - call_started > STUCK_AFTER

    def _warn_once(self, problem: str) -> None:
        if self.tracker.name not in _warned_trackers:
            _warned_trackers.add(self.tracker.name)
            log.warning(f"{self.tracker.name} {problem}. Training is not affected, and metrics.jsonl has every step.")

    # The methods below run in the background thread.

    def _run(self) -> None:
        self._call_started = time.monotonic()
        for thread in self._earlier_threads:
            thread.join()
        self._call_started = None

        while not self._call_safely(self._open_and_backfill):
            if self._closed.wait(RETRY_AFTER):
                return
        self._send_until_closed()
        self._call_safely(lambda: self.tracker.close(self._run_finished))

    def _send_until_closed(self) -> None:
        last_flush = float("-inf")
        while True:
            self._wake_up.wait(1.0)
            self._wake_up.clear()
            is_closed = self._closed.is_set()  # read before the queue is emptied, so that no last record is missed
            for _ in range(len(self._queue)):
                step, metrics = self._queue.popleft()
                self._call_safely(functools.partial(self._write, step, metrics))
            if is_closed:
                return
            if time.monotonic() - last_flush >= self.tracker.flush_interval:
                self._call_safely(self.tracker.flush)
                last_flush = time.monotonic()

    def _open_and_backfill(self) -> None:
        """Open the tracker, and send it the steps of the history that it lacks."""
        first_missing_step = self.tracker.open(self._start_step)
        for metrics in self._history.records_from(first_missing_step):
            step = metrics.pop("step")
            self._call_safely(functools.partial(self._write, step, metrics))
            self._release_gil()

    def _release_gil(self) -> None:
        """Let training run. A thread that never sleeps keeps the GIL for 5 ms after each of training's torch calls."""
        if not self._closed.is_set():
            time.sleep(0.0005)

    def _write(self, step: int, metrics: Metrics) -> None:
        scalars, histograms = scalars_and_histograms(metrics)
        self.tracker.write(step, scalars, histograms)

    def _call_safely(self, call: Callable[[], None]) -> bool:
        """Make a call to the tracker, turn any failure into a warning, and return whether it succeeded."""
        self._call_started = time.monotonic()
        try:
            call()
        except (Exception, SystemExit) as error:
            one_line = " ".join(str(error).split())
            self._warn_once(f"failed ({type(error).__name__}: {one_line})")
            return False
        finally:
            self._call_started = None
        return True
