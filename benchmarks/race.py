"""Time rivals step by step. On a CPU they take turns, so that a noisy machine slows them alike."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.common import ROOT, note

WARM_UP = 3


class Rival:
    def __init__(self, name: str, worker: str, python: str | Path = sys.executable, **settings: Any) -> None:
        self.name, self.worker, self.python, self.settings = name, worker, python, settings
        self.times: list[float] = []
        self.first_step = self.peak_gb = 0.0

    @property
    def seconds(self) -> float:
        return statistics.median(self.times[WARM_UP:])

    def start(self, folder: Path, gpu: bool) -> None:
        note(f"Starting {self.name}")
        reading, writing = os.pipe()
        settings = json.dumps(self.settings | {"pipe": writing, "gpu": gpu})
        self._log, self._reports, started = folder / f"{self.name}.log", os.fdopen(reading), time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [self.python, "-m", f"benchmarks.workers.{self.worker}", settings],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writing],
                cwd=ROOT,
                env=os.environ | ({} if gpu else {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": ""}),
            )
        os.close(writing)
        self._listen()
        self.first_step = time.perf_counter() - started

    def step(self) -> None:
        assert self._process.stdin
        time.sleep(0.05)  # until the threads of the rival before have stopped spinning
        os.write(self._process.stdin.fileno(), b"\n")
        self._listen()

    def stop(self) -> None:
        self._process.communicate()
        self._reports.close()

    def _listen(self) -> None:
        line = self._reports.readline()
        if not line:
            raise SystemExit(f"{self.name} failed:\n{self._log.read_text()[-4000:]}")
        seconds, self.peak_gb = json.loads(line)
        self.times.append(seconds)


def race(rivals: list[Rival], steps: int, folder: Path, gpu: bool) -> None:
    """A GPU has room for one rival at a time."""
    for heat in [[rival] for rival in rivals] if gpu else [rivals]:
        for rival in heat:
            rival.start(folder, gpu)
        for _ in range(WARM_UP - 1 + steps):
            for rival in heat:
                rival.step()
        for rival in heat:
            rival.stop()


def time_starts(rivals: list[Rival], folder: Path, rounds: int = 3) -> list[float]:
    """Median seconds to the first step on a CPU, each alone: a race slows those that start late."""
    times: list[list[float]] = [[] for _ in rivals]
    for _ in range(rounds):
        for rival, own in zip(rivals, times, strict=True):
            rival.start(folder, gpu=False)
            rival.stop()
            own.append(rival.first_step)
    return [statistics.median(own) for own in times]
