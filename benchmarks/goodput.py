"""Measure goodput under random kills, beside stock Composer's autoresume in a restart loop under the same kills."""

import contextlib
import json
import os
import random
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.common import ROOT, argument_parser, log_progress
from benchmarks.goodput_at_scale import MeasuredCosts, calculate_7b
from dalsegno.commands.printing import show

RECIPE = "tiny"
# The run outlasts the benchmark, and has no validation, which would count as time outside the steps.
OVERRIDES = ["device=cpu", "max_duration=1000000ba", "eval_interval=null", "eval_first=false", "save_interval=auto"]
_BATCHES_PER_MINUTE = 1200  # that are written for the peer; more than one core trains on
_PATIENCE = 300.0  # seconds to wait for a trainer's first step after a launch or a kill


class Step(NamedTuple):
    """A line of a trainer's step log. The times are by `time.time`."""

    pid: int
    number: int
    began: float
    ended: float


class Job:
    """A trainer with all that restarts it, in a process group of its own and pinned to one core."""

    def __init__(self, name: str, command: Sequence[str], core: int, folder: Path) -> None:
        self.name = name
        self.log = folder / f"{name}.log"
        self.step_log = folder / f"{name}.steps"
        self.step_log.touch()
        self.killed_pids: list[int] = []
        self.kill_times: list[float] = []
        self.launched = time.time()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                ["taskset", "--cpu-list", str(core), *command],
                stdout=log,
                stderr=log,
                cwd=ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)},
                start_new_session=True,
            )

    def steps(self) -> list[Step]:
        complete_lines = self.step_log.read_text().split("\n")[:-1]
        return [Step(*json.loads(line)) for line in complete_lines]

    def wait_until_training(self) -> None:
        """Wait until a rank that has not been killed has finished a step."""
        deadline = time.monotonic() + _PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            steps = self.steps()
            if steps and steps[-1].pid not in self.killed_pids:
                return
            time.sleep(1)
        raise SystemExit(f"{self.name} does not train:\n{self.log.read_text()[-3000:]}")

    def kill_rank(self) -> None:
        pid = self.steps()[-1].pid
        self.killed_pids.append(pid)
        self.kill_times.append(time.time())
        os.kill(pid, signal.SIGKILL)

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


def kill_schedule(seconds: float, num_kills: int, seed: int) -> list[float]:
    """A random moment in each of `num_kills` equal parts of the run, so that a short run has the stated mean.

    Each keeps a tenth of its part clear on either side, in which the trainers start.
    """
    rng = random.Random(seed)
    return [(index + rng.uniform(0.1, 0.9)) * seconds / num_kills for index in range(num_kills)]


def summarize(steps: Sequence[Step], launched: float, kill_times: Sequence[float], ended: float) -> dict[str, Any]:
    """A trainer's figures. A step is kept unless a later process went back to before it."""
    steps = [step for step in steps if step.ended <= ended]
    kept: list[Step] = []
    for step in steps:
        while kept and kept[-1].number >= step.number:
            kept.pop()
        kept.append(step)
    recoveries = [min(step.ended for step in steps if step.began > kill) - kill for kill in kill_times]
    durations = [step.ended - step.began for step in kept]
    total_seconds = ended - launched
    return {
        "goodput": sum(durations) / total_seconds,
        # Here, steps that a save or another process has slowed count only with the time of a usual one.
        "goodput_at_median_step_time": len(kept) * statistics.median(durations) / total_seconds,
        "recovery_seconds": max(recoveries),
        "each_recovery_seconds": recoveries,
        "first_step_seconds": steps[0].ended - launched,
        "steps_kept": len(kept),
        "steps_repeated": len(steps) - len(kept),
    }


def _write_peer_inputs(folder: Path, minutes: float) -> None:
    """Prepare the recipe's data, and write its config and its batches, in our order, for the peer."""
    import numpy as np

    from dalsegno.config.load import load_config
    from dalsegno.training.setup import build_setup

    setup = build_setup(load_config(RECIPE, [*OVERRIDES, "save_folder=null"]))
    setup.data.restore(None, [])
    num_batches = round(minutes * _BATCHES_PER_MINUTE)
    batches = [setup.data.train.batch_at(step)["input_ids"].numpy().astype(np.int32) for step in range(num_batches)]
    setup.data.train.close()
    np.save(folder / "batches.npy", np.stack(batches))
    (folder / "config.json").write_text(setup.config.model_dump_json())


def _commands(folder: Path, num_kills: int, seconds_between_kills: float) -> dict[str, list[str]]:
    step_log = {"target": "benchmarks.workers.step_log:StepLog", "args": {"path": str(folder / "dalsegno.steps")}}
    ours = [sys.executable, "-m", "dalsegno", "train", RECIPE, *OVERRIDES, f"save_folder={folder / 'dalsegno'}"]
    ours += [f"callbacks.custom.steps={json.dumps(step_log)}", "--nproc", "1", "--max-restarts", str(num_kills)]
    # One rank needs no `composer` launcher, which would import torch once more at each restart.
    peer = [sys.executable, "-m", "benchmarks.workers.train_autoresume", str(folder), str(seconds_between_kills)]
    restart_loop = f"for launch in $(seq 0 {num_kills}); do {shlex.join(peer)}; done"
    return {"dalsegno": ours, "composer": ["sh", "-c", restart_loop]}


def _run_under_kills(jobs: Sequence[Job], schedule: Sequence[float], seconds: float) -> float:
    """Kill a rank of each job at the same moments, and return the time of the end.

    A kill, and the end, wait until both jobs are training.
    """
    started = min(job.launched for job in jobs)

    def wait_until(moment: float) -> None:
        time.sleep(max(started + moment - time.time(), 0))
        for job in jobs:
            job.wait_until_training()

    for moment in schedule:
        wait_until(moment)
        for job in jobs:
            job.kill_rank()
        log_progress(f"Killed a rank of each after {time.time() - started:.0f} s")
    wait_until(seconds)
    return time.time()


def _save_figures(run_folder: Path) -> dict[str, float]:
    """The last save cost and interval that the run measured, and the size of a checkpoint."""
    records = [json.loads(line) for line in (run_folder / "metrics.jsonl").read_text().split("\n")[:-1]]
    measured = [record for record in records if "checkpoint/cost" in record]
    if not measured:
        raise SystemExit("The run was too short to measure a save. Raise --minutes.")
    manifest = json.loads(next(run_folder.glob("checkpoints/*/manifest.*.json")).read_text())
    return {
        "save_cost_seconds": measured[-1]["checkpoint/cost"],
        "save_interval_seconds": measured[-1]["checkpoint/interval"],
        "checkpoint_gb": sum(file["bytes"] for file in manifest["files"].values()) / 1e9,
    }


def measure(folder: Path, minutes: float, minutes_between_kills: float, seed: int) -> dict[str, Any]:
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) < 2:
        raise SystemExit("This benchmark needs two cores, one for each trainer.")
    seconds = minutes * 60
    num_kills = max(round(minutes / minutes_between_kills), 1)
    log_progress("Preparing the data")
    _write_peer_inputs(folder, minutes)

    with contextlib.ExitStack() as stack:
        commands = _commands(folder, num_kills, seconds / num_kills)
        jobs = [
            stack.enter_context(contextlib.closing(Job(name, command, core, folder)))
            for (name, command), core in zip(commands.items(), cores, strict=False)
        ]
        ended = _run_under_kills(jobs, kill_schedule(seconds, num_kills, seed), seconds)
    ours, composer = (summarize(job.steps(), job.launched, job.kill_times, ended) for job in jobs)

    saves = _save_figures(folder / "dalsegno")
    costs = MeasuredCosts(saves["save_cost_seconds"], saves["checkpoint_gb"], ours["first_step_seconds"])
    return {
        **ours,
        **saves,
        "kills": num_kills,
        "seconds": ended - jobs[0].launched,
        "composer": composer,
        "goodput_vs_composer": ours["goodput"] / composer["goodput"],
        "recovery_vs_composer": ours["recovery_seconds"] / composer["recovery_seconds"],
        "calculated_7b": calculate_7b(costs),
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--minutes", type=float, default=15, help="how long both trainers run")
    parser.add_argument("--minutes-between-kills", type=float, default=5, help="on average")
    parser.add_argument("--seed", type=int, default=0, help="for the moments of the kills")
    parser.add_argument("--keep", type=Path, help="a new folder in which to keep the runs and their logs")
    arguments = parser.parse_args()
    if not (arguments.minutes > 0 and arguments.minutes_between_kills > 0):
        parser.error("--minutes and --minutes-between-kills must be more than 0.")
    if arguments.keep and arguments.keep.exists():
        parser.error(f"--keep: {arguments.keep} exists already.")

    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.keep or Path(temporary)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        result = measure(folder, arguments.minutes, arguments.minutes_between_kills, arguments.seed)
    show(result, arguments.json)


if __name__ == "__main__":
    main()
