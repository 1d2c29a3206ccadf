"""A worker's side of the protocol in benchmarks/interleaved.py."""

import json
import os
import resource
import sys
import time

import torch


class StepChannel:
    """Reads the worker's settings from its command line, reports each step, and waits for leave to take the next."""

    def __init__(self) -> None:
        self.settings = json.loads(sys.argv[1])
        self._reports = os.fdopen(self.settings["pipe"], "w", buffering=1)
        self._step_started = time.perf_counter()

    def step_done(self) -> None:
        """Report the step's time and the peak memory. Then wait for the next turn, or exit if there is none."""
        if self.settings["gpu"]:
            torch.cuda.synchronize()
            peak_bytes = torch.cuda.max_memory_allocated()
        else:
            peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        seconds = time.perf_counter() - self._step_started
        print(json.dumps([seconds, peak_bytes / 1e9]), file=self._reports)

        if not sys.stdin.readline():
            os._exit(0)
        self._step_started = time.perf_counter()
