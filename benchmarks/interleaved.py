"""Time several programs step by step. On a CPU their steps are interleaved, so that noise slows them all alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, log_progress

_WARMUP_STEPS = 3
_CPU_ENVIRONMENT = {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}


class Worker:
    """A program of `benchmarks/workers` in a process of its own, which takes a step only when it is told to.

    `settings` are passed to it as JSON. Its side of the protocol is `workers/step_channel.py`.
    """

    def __init__(self, name: str, module: str, python: str | Path = sys.executable, **settings: Any) -> None:
        self.name = name
        self.module = module
        self.python = python
        self.settings = settings
        self.step_times: list[float] = []
        self.seconds_to_first_step = 0.0
        self.peak_gb = 0.0

    @property
    def step_seconds(self) -> float:
        """The median time of a step after the warm-up."""
        return statistics.median(self.step_times[_WARMUP_STEPS:])

    def start(self, folder: Path, gpu: bool) -> None:
        """Start the process, with its log in `folder`, and wait until it has taken its first step."""
        log_progress(f"Starting {self.name}")
        read_end, write_end = os.pipe()
        self._reports = os.fdopen(read_end)
        self._log = folder / f"{self.name}.log"
        settings = json.dumps(self.settings | {"pipe": write_end, "gpu": gpu})
        environment = dict(os.environ)
        if not gpu:
            environment |= _CPU_ENVIRONMENT

        started = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [self.python, "-m", f"benchmarks.workers.{self.module}", settings],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[write_end],
                cwd=ROOT,
                env=environment,
            )
        os.close(write_end)
        self._read_report()
        self.seconds_to_first_step = time.perf_counter() - started

    def step(self) -> None:
        """Let the process take one step, and wait for it."""
        assert self._process.stdin
        time.sleep(0.05)  # until the previous worker's threads have stopped spinning
        os.write(self._process.stdin.fileno(), b"\n")
        self._read_report()

    def stop(self) -> None:
        """Close the process's stdin, on which it exits."""
        self._process.communicate()
        self._reports.close()

    def _read_report(self) -> None:
        line = self._reports.readline()
        if not line:
            raise SystemExit(f"{self.name} failed:\n{self._log.read_text()[-4000:]}")
        seconds, self.peak_gb = json.loads(line)
        self.step_times.append(seconds)


def time_steps(workers: list[Worker], steps: int, folder: Path, gpu: bool) -> None:
    """Run each worker for the warm-up and `steps` more steps. A GPU has room for only one worker at a time."""
    if not gpu:
        _run_in_turns(workers, steps, folder, gpu)
        return
    for worker in workers:
        _run_in_turns([worker], steps, folder, gpu)


def _run_in_turns(workers: list[Worker], steps: int, folder: Path, gpu: bool) -> None:
    for worker in workers:
        worker.start(folder, gpu)  # this takes the first warm-up step
    for _ in range(_WARMUP_STEPS - 1 + steps):
        for worker in workers:
            worker.step()
    for worker in workers:
        worker.stop()


def time_startups(workers: list[Worker], folder: Path, rounds: int = 3) -> list[float]:
    """Return each worker's median seconds to its first step on a CPU.

    Each is started alone here, because in `time_steps` the workers that are already running slow a later one's start.
    """
    times_by_worker: list[list[float]] = [[] for _ in workers]
    for _ in range(rounds):
        for worker, times in zip(workers, times_by_worker, strict=True):
            worker.start(folder, gpu=False)
            worker.stop()
            times.append(worker.seconds_to_first_step)
    return [statistics.median(times) for times in times_by_worker]
