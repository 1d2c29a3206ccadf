"""Run Python's garbage collector on a schedule."""

import gc

from composer import Callback, Logger, State


class GarbageCollection(Callback):
    """Turns automatic garbage collection off, and collects every `batch_interval` steps instead.

    All ranks then pause at the same step. Otherwise each would hold the others up at a different one.
    """

    state_key = "GarbageCollection"

    def __init__(self, batch_interval: int) -> None:
        self.batch_interval = batch_interval
        self._has_disabled_gc = False

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self._has_disabled_gc:
            # Done after the first step, whose compilation leaves much garbage. What survives is never scanned again.
            self._has_disabled_gc = True
            gc.collect(1)
            gc.freeze()
            gc.disable()
        elif int(state.timestamp.batch) % self.batch_interval == 0:
            gc.collect()

    def close(self, state: State, logger: Logger) -> None:
        if self._has_disabled_gc:
            self._has_disabled_gc = False
            gc.unfreeze()
            gc.enable()
