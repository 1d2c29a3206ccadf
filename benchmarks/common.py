"""What the benchmarks share: the peer's environment, measured processes, and the printing of results."""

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
FOUNDRY = "llm-foundry==0.22.0"
FOUNDRY_NEEDS = ["setuptools<80"]  # it imports pkg_resources without asking for it


def parser(description: str | None) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--json", action="store_true", help="print the result as JSON")
    return options


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def foundry_python() -> Path:
    """llm-foundry pins other versions than we do, so it gets an environment of its own, made on first use."""
    folder = ROOT / ".peers/llm-foundry"
    python, done = folder / "bin/python", folder / FOUNDRY
    if not done.exists():
        note(f"Installing {FOUNDRY} into {folder}")
        uv = shutil.which("uv", path=f"{ROOT / '.tools/bin'}{os.pathsep}{os.environ['PATH']}")
        subprocess.run([sys.executable, "-m", "venv", *["--without-pip"] * bool(uv), folder], check=True)
        install = (
            [uv, "pip", "install", "--compile-bytecode", "--python", str(python)]
            if uv
            else [str(python), "-m", "pip", "install"]
        )
        subprocess.run([*install, "--quiet", FOUNDRY, *FOUNDRY_NEEDS], check=True, stdout=sys.stderr)
        done.touch()
    return python


class Cost(NamedTuple):
    seconds: float
    peak_gb: float
    output: str


def measure(command: Sequence[Any], log: Path, **environment: str) -> Cost:
    """Run a whole process to its end."""
    started = time.perf_counter()
    with log.open("w") as errors:
        process = subprocess.Popen(
            list(map(str, command)), stdout=subprocess.PIPE, stderr=errors, cwd=ROOT, env=os.environ | environment
        )
        output = process.stdout.read().decode() if process.stdout else ""
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(map(str, command))} failed:\n{output[-2000:]}{log.read_text()[-3000:]}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss * 1024 / 1e9, output)


def median_seconds(work: Mapping[str, Callable[[], object]], rounds: int, gpu: bool = False) -> dict[str, float]:
    """The pieces of work take turns, after two rounds to warm up."""
    import torch

    times: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(2 + rounds):
        for name, piece in work.items():
            started = time.perf_counter()
            piece()
            if gpu:
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(own[2:]) for name, own in times.items()}
