"""How one rank receives a request to stop: a signal, a spot notice, or the death of its launcher."""

import math
import os
import signal
import sys
import threading
import time
from typing import Any

import psutil

from llm.errors import EXIT_STOPPED

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
GRACE_VARIABLE = "DALSEGNO_GRACE"
START_TIME_VARIABLE = "DALSEGNO_START_TIME"  # of a launcher that restarts its ranks, in seconds since the epoch
RANK_START_TIME_VARIABLE = "DALSEGNO_RANK_START_TIME"  # when a spare process became a rank, likewise
_DEFAULT_GRACE = 30.0  # seconds after which Composer's launcher kills the ranks
_UPLOAD_MARGIN = 10.0  # seconds that a last, failing upload may take
_STARTUP_EXIT_DELAY = 2.0  # seconds for the other ranks to hear of a stop during start-up
_STOP_KEY = "stop-during-start-up"


class StopRequest:
    """Records that this rank was asked to stop.

    The ranks act on it together at the end of a step, in callbacks/stop_coordinator.py. During start-up there is
    nothing to save, so the rank tells the others and exits.
    """

    def __init__(self) -> None:
        self.requested_at: float | None = None  # by time.monotonic()
        self.in_startup = True  # until the first step has finished
        self.is_final = False  # whether the job has stopped for `dalsegno stop`, so that no restart may follow
        self._grace = float(os.environ.get(GRACE_VARIABLE, _DEFAULT_GRACE))
        self._deadline = math.inf

    def listen(self) -> None:
        """Start listening for signals. Call before any other thread exists.

        The signals are blocked and then waited for. So Composer's handler, which exits, never runs; a signal is
        noticed even during a long native call; and a compiler that we started survives one sent to the process group.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        threading.Thread(target=self._wait_for_signal, name="signals", daemon=True).start()
        threading.Thread(target=self._poll, name="signals", daemon=True).start()

    def request(self, seconds_left: float | None = None) -> None:
        """Ask this rank to stop within `seconds_left`, by default the launcher's grace. The earliest deadline holds."""
        now = time.monotonic()
        self._deadline = min(self._deadline, now + (self._grace if seconds_left is None else seconds_left))
        if self.requested_at is None:
            self.requested_at = now

    def grace_left(self) -> float:
        """Seconds until this rank is killed. Infinite while no stop is requested."""
        return self._deadline - time.monotonic()

    def time_left(self) -> float:
        """`grace_left`, less a margin for a last, failing upload."""
        return self.grace_left() - _UPLOAD_MARGIN

    def _wait_for_signal(self) -> None:
        signal.sigwait(STOP_SIGNALS)
        self.request()

    def _poll(self) -> None:
        """Watch for the launcher's death, and for a stop request on any rank during start-up."""
        launcher_pid = os.getppid() if _has_launcher() else None
        while True:
            time.sleep(0.25)
            if launcher_pid is not None and os.getppid() != launcher_pid:
                self.request()  # or this rank would train on unseen, and keep the folder locked against a relaunch
            if not self.in_startup:
                continue
            if self.requested_at is not None:
                self._exit_during_startup()
            elif _call_rendezvous_store("check", [_STOP_KEY]):
                self.request()

    def _exit_during_startup(self) -> None:
        """Tell the other ranks and exit, unless the first step finishes meanwhile."""
        # In a thread, because the call may block.
        threading.Thread(target=_call_rendezvous_store, args=("set", _STOP_KEY, "1"), daemon=True).start()
        time.sleep(_STARTUP_EXIT_DELAY)
        if self.in_startup:
            print("Stopped during start-up. Run the same command to go on.", flush=True)
            os._exit(EXIT_STOPPED)


def job_start_time() -> float:
    """The time from which `time_limit` counts, by time.time(). A restart of the ranks does not move it."""
    return float(os.environ.get(START_TIME_VARIABLE) or psutil.Process().create_time())


def rank_start_time() -> float:
    """When this process became a rank, by time.time(). A spare process may be much older."""
    return float(os.environ.get(RANK_START_TIME_VARIABLE) or psutil.Process().create_time())


def _call_rendezvous_store(method: str, *arguments: Any) -> Any:
    """Call a method of torch.distributed's key-value store. Returns None while there is no such store."""
    torch_compat = sys.modules.get("llm.compat.torch")  # importing it here would import torch, which takes seconds
    if torch_compat is None:
        return None
    try:
        store = torch_compat.default_store()
        return getattr(store, method)(*arguments)
    except (AttributeError, ValueError, RuntimeError):  # still importing, no process group yet, or rank 0 has gone
        return None


def _has_launcher() -> bool:
    # Composer's launcher and ours set NODE_RANK; torchrun sets TORCHELASTIC_RUN_ID.
    return "LOCAL_RANK" in os.environ and ("NODE_RANK" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ)
