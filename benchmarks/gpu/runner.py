"""Child processes that share one log file and one time limit."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.common import ROOT, log_progress


class Failed(Exception):
    """A process or a check of the benchmark failed."""


class TimedOut(Failed):
    """The part's time limit has passed."""


class Runner:
    """Runs the Python processes of one part, one at a time. `scratch` is a folder for their temporary files."""

    def __init__(self, log: Path, scratch: Path, seconds: float) -> None:
        self.log = log
        self.scratch = scratch
        self.seconds = seconds
        self._deadline = time.monotonic() + seconds

    def run(self, label: str, arguments: Sequence[str | Path], exit_code: int = 0) -> str:
        """Run Python with these arguments, and return its output. Any other exit code than `exit_code` is a failure."""
        log_progress(f"Starting {label}")
        command = [sys.executable, *map(str, arguments)]
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n===== {label}: {shlex.join(command)}\n".encode())
            start = log.tell()
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=ROOT, env=self._environment()
            )
        try:
            process.wait(max(self._deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            raise TimedOut(f"{label} had not finished when the part's {self.seconds:g} s were over.") from None
        finally:
            _kill_tree(process)
        output = self.log.read_bytes()[start:].decode(errors="replace")
        if process.returncode != exit_code:
            raise Failed(f"{label} ended with exit code {process.returncode}:\n{output[-2000:]}")
        return output

    def run_worker(self, label: str, module: str, *arguments: str) -> dict[str, Any]:
        """Run a module whose first argument is the JSON file to write, and return what it wrote."""
        path = self.scratch / f"{label}.json"
        self.run(label, ["-m", module, path, *arguments])
        return json.loads(path.read_text())

    def _environment(self) -> dict[str, str]:
        return os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "DALSEGNO_CACHE": str(self.scratch / "cache"),
            "HF_HUB_OFFLINE": "1",
        }


def _kill_tree(process: subprocess.Popen[bytes]) -> None:
    """Kill a process that is still running, with all its descendants, so that the next part has the GPU to itself."""
    if process.poll() is not None:
        return
    descendants = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for descendant in descendants:
        with contextlib.suppress(psutil.NoSuchProcess):
            descendant.kill()
    process.wait()
