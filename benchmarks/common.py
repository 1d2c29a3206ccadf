"""What the benchmarks share: their command line, llm-foundry's environment, and ways to time work."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parent.parent
_FOUNDRY = "llm-foundry==0.22.0"
_FOUNDRY_EXTRA_PACKAGES = ["setuptools<80"]  # it imports pkg_resources without depending on it
_WARMUP_ROUNDS = 2


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the `--json` option that every benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def log_progress(text: str) -> None:
    """Print to stderr, since stdout is for the result alone."""
    print(text, file=sys.stderr, flush=True)


def foundry_python() -> Path:
    """Return the Python of llm-foundry's own environment, which is made on first use. It pins other versions."""
    folder = ROOT / ".peers/llm-foundry"
    python = folder / "bin/python"
    installed_marker = folder / _FOUNDRY
    if installed_marker.exists():
        return python

    log_progress(f"Installing {_FOUNDRY} into {folder}")
    uv = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
    if uv:
        venv_options = ["--without-pip"]
        install = [uv, "pip", "install", "--compile-bytecode", "--python", str(python)]
    else:
        venv_options = []
        install = [str(python), "-m", "pip", "install"]
    subprocess.run([sys.executable, "-m", "venv", *venv_options, folder], check=True)
    subprocess.run([*install, "--quiet", _FOUNDRY, *_FOUNDRY_EXTRA_PACKAGES], check=True, stdout=sys.stderr)
    installed_marker.touch()
    return python


class ProcessResult(NamedTuple):
    """The wall time, peak memory and standard output of a whole process."""

    seconds: float
    peak_gb: float
    output: str


def measure_process(command: Sequence[Any], log: Path, **environment: str) -> ProcessResult:
    """Run a command to its end, with its stderr in `log`. If it fails, end the benchmark."""
    arguments = [str(argument) for argument in command]
    started = time.perf_counter()
    with log.open("w") as stderr:
        process = subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=stderr, cwd=ROOT, env=os.environ | environment
        )
        assert process.stdout is not None
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)  # unlike Popen.wait, it gives the peak memory
    if status != 0:
        raise SystemExit(f"{' '.join(arguments)} failed:\n{output[-2000:]}{log.read_text()[-3000:]}")
    return ProcessResult(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output)


def median_seconds(functions: Mapping[str, Callable[[], object]], rounds: int, gpu: bool = False) -> dict[str, float]:
    """Return each function's median time. They are called in turn, for two warm-up rounds and `rounds` timed ones."""
    import torch

    times_by_name: dict[str, list[float]] = {name: [] for name in functions}
    for _ in range(_WARMUP_ROUNDS + rounds):
        for name, function in functions.items():
            started = time.perf_counter()
            function()
            if gpu:
                torch.cuda.synchronize()
            times_by_name[name].append(time.perf_counter() - started)
    return {name: statistics.median(times[_WARMUP_ROUNDS:]) for name, times in times_by_name.items()}
