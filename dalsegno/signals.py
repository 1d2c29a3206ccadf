"""Requests to stop, as one rank receives them."""

import os
import signal
import sys
import threading
import time
from typing import Any

from llm.errors import EXIT_STOPPED

STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
GRACE_VARIABLE = "DALSEGNO_GRACE"
_STOP_KEY = "stop-during-start-up"
_NOTICE = 2.0  # seconds that a rank stays, when stopped during start-up, for the others to hear of it


class StopRequest:
    """A signal only records a wish; the ranks act on it together at the end of a step."""

    def __init__(self) -> None:
        self.requested_at: float | None = None
        self.starting = True  # no step has finished, so there is nothing to save and the rank may just exit
        self.grace = float(os.environ.get(GRACE_VARIABLE, 30))  # Composer's launcher kills after 30 s

    def listen(self) -> None:
        """Call before any thread exists.

        The signals are blocked and then waited for. So Composer's handler, which exits, never runs; a signal is
        noticed even during a long native call; and a compiler that we started survives one sent to the group.
        """
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for work in (self._wait_for_signal, self._watch):
            threading.Thread(target=work, name="signals", daemon=True).start()

    def request(self) -> None:
        self.requested_at = self.requested_at or time.monotonic()

    def time_left(self) -> float:
        """Until the launcher's kill, less a margin for the last failing upload."""
        return (self.requested_at or time.monotonic()) + self.grace - 10 - time.monotonic()

    def _wait_for_signal(self) -> None:
        signal.sigwait(STOP_SIGNALS)
        self.request()

    def _watch(self) -> None:
        launcher = os.getppid() if _has_launcher() else None
        while True:
            time.sleep(0.25)
            if launcher not in (None, os.getppid()):
                self.request()  # or we would train on unseen, and hold the folder against the relaunch
            if not self.starting:
                continue
            if self.requested_at is not None:
                threading.Thread(target=_store, args=("set", _STOP_KEY, "1"), daemon=True).start()
                time.sleep(_NOTICE)
                if self.starting:
                    print("Stopped during start-up. Run the same command to go on.", flush=True)
                    os._exit(EXIT_STOPPED)
            elif _store("check", [_STOP_KEY]):
                self.request()


def _store(method: str, *arguments: Any) -> Any:
    """Use the ranks' shared key-value store, once they have met."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        return getattr(c10d._get_default_store(), method)(*arguments) if c10d else None
    except (AttributeError, ValueError, RuntimeError):  # still importing, not yet met, or rank 0 has gone
        return None


def _has_launcher() -> bool:
    # Composer's launcher always sets NODE_RANK, as does ours; torchrun sets the other.
    return "LOCAL_RANK" in os.environ and any(name in os.environ for name in ("NODE_RANK", "TORCHELASTIC_RUN_ID"))
