"""A worker's side of taking turns: it steps only when told to, so that rivals share the machine's moods."""

import json
import os
import resource
import sys
import time

import torch


class Turns:
    def __init__(self) -> None:
        self.settings = json.loads(sys.argv[1])
        self._reports = os.fdopen(self.settings["pipe"], "w", buffering=1)
        self._started = time.perf_counter()

    def step_done(self) -> None:
        """Report the time since the last turn began, and wait for the next. Ends the process if there is none."""
        if self.settings["gpu"]:
            torch.cuda.synchronize()
            peak = torch.cuda.max_memory_allocated()
        else:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps([time.perf_counter() - self._started, peak / 1e9]), file=self._reports)
        if not sys.stdin.readline():
            os._exit(0)
        self._started = time.perf_counter()
