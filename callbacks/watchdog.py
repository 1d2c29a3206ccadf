"""End a job that has stopped making progress, and say which rank it was waiting for."""

import contextlib
import faulthandler
import os
import sys
import threading
import time
import traceback

import torch.distributed as dist
from composer import Callback, Event, Logger, State

from llm.compat.torch import default_store
from llm.errors import EXIT_UNAVAILABLE

_ROLL_CALL = 3.0  # seconds for the other ranks to say where they are
_WAITING_IN = ("torch/distributed/", "torch/autograd/graph.py", "composer/utils/dist.py", "torch/nn/parallel/")


class Watchdog(Callback):
    """Start it before the ranks meet. The longer limit holds until a step has finished, and again after the last."""

    def __init__(self, step_timeout: float, startup_timeout: float) -> None:
        self.step_timeout, self.startup_timeout = step_timeout, startup_timeout
        self._armed, self._done = 0.0, threading.Event()
        self.relax()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def relax(self) -> None:
        self._limit, self._key, self._armed = self.startup_timeout, "startup_timeout", 0.0
        self._beat()

    def stop(self) -> None:
        self._done.set()
        # If it has fired, its report explains the failure that brought us here, and it ends the process.
        self._thread.join()
        faulthandler.cancel_dump_traceback_later()

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event == Event.BATCH_END and self._key != "step_timeout":
            self._limit, self._key, self._armed = self.step_timeout, "step_timeout", 0.0
        self._beat()

    def _beat(self) -> None:
        self._last = time.monotonic()
        if self._last - self._armed > 5:
            # The last resort, for a rank stuck in native code that holds the interpreter's lock.
            self._armed = self._last
            faulthandler.dump_traceback_later(self._limit + 30, exit=True, file=2)

    def _watch(self) -> None:
        while not self._done.wait(0.25):
            if time.monotonic() - self._last > self._limit:
                report = [f"No progress for {self._limit:g} s ({self._key}), so the job ends."]
                # The roll call goes through rank 0, which may be the stuck one.
                asking = threading.Thread(target=_roll_call, args=(report,), daemon=True)
                asking.start()
                asking.join(2 * _ROLL_CALL)
                unanswered = ["Rank 0 does not answer."] * asking.is_alive()
                print("\n".join(report + unanswered), file=sys.__stderr__, flush=True)
                os._exit(EXIT_UNAVAILABLE)


def _roll_call(report: list[str]) -> None:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    waiting = any(place in stack[-1].filename for place in _WAITING_IN)
    places = {
        int(os.environ.get("RANK", 0)): ("waiting" if waiting else "stuck") + " in:\n" + "".join(stack.format()[-6:])
    }
    if dist.is_initialized():
        with contextlib.suppress(RuntimeError):  # rank 0 has already gone
            store = default_store()
            store.set(f"roll-call/{dist.get_rank()}", places[dist.get_rank()])
            time.sleep(_ROLL_CALL)
            for rank in range(dist.get_world_size()):
                key = f"roll-call/{rank}"
                places[rank] = store.get(key).decode() if store.check([key]) else "not answering."
    suspects = {rank: place for rank, place in places.items() if not place.startswith("waiting")} or places
    report += [f"Rank {rank} is {place}" for rank, place in list(suspects.items())[:4]]
