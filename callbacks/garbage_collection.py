"""Collect garbage at the same steps on all ranks. Left to itself, each rank pauses the others at its own time."""

import gc

from composer import Callback, Logger, State


class GarbageCollection(Callback):
    def __init__(self, batch_interval: int) -> None:
        self.batch_interval = batch_interval
        self._in_charge = False

    def batch_end(self, state: State, logger: Logger) -> None:
        if not self._in_charge:
            # After the first step, whose compilation leaves much behind. What is alive now is never scanned again.
            self._in_charge = True
            gc.collect(1)
            gc.freeze()
            gc.disable()
        elif int(state.timestamp.batch) % self.batch_interval == 0:
            gc.collect()

    def close(self, state: State, logger: Logger) -> None:
        if self._in_charge:
            self._in_charge = False
            gc.unfreeze()
            gc.enable()
