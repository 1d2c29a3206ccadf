"""A callback that both trainers of `benchmarks.goodput` run, so that their steps are timed in the same way."""

import json
import os
import time

from composer import Callback, Logger, State


class StepLog(Callback):
    """Appends a line to a file for each finished step: the process, the step, and when it began and ended."""

    def __init__(self, path: str) -> None:
        self.path = path
        self._began = 0.0

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self._began = time.time()

    def batch_end(self, state: State, logger: Logger) -> None:
        line = json.dumps([os.getpid(), int(state.timestamp.batch), self._began, time.time()])
        with open(self.path, "a") as file:
            file.write(line + "\n")
