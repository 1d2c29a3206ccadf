"""Kill a 2-rank job that saves to S3 at seeded random moments, relaunch it, and check that nothing is lost."""

import collections
import contextlib
import json
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks import audit
from benchmarks.chaos_job import SAVE_INTERVAL, Job, require
from benchmarks.common import argument_parser, log_progress
from benchmarks.servers import Gate, s3_server
from dalsegno.commands.printing import show
from llm.errors import EXIT_STOPPED

T = TypeVar("T")

_PHASES = ("step", "save", "upload", "evaluation")
_SIGNALS = (signal.SIGKILL, signal.SIGTERM)
_DAMAGES = ("wipe_disk", "corrupt_newest", "stop_store", None, None)
_STEPS_PER_HIT = 24


class Hit(NamedTuple):
    """One interruption: a signal during a phase of the job, and perhaps some damage besides."""

    phase: str
    signal: signal.Signals
    damage: str | None


class HitResult(NamedTuple):
    """What a hit did, and where the job went on."""

    hit: Hit  # without its damage, if that was not possible
    last_step: int  # that the job had finished
    resumed_step: int


def _plan_hits(num_hits: int, rng: random.Random) -> list[Hit]:
    """Return hits in which all phases, signals and damages occur about equally often, in random combinations."""

    def shuffled_cycle(choices: Sequence[T]) -> list[T]:
        repeated = [choices[index % len(choices)] for index in range(num_hits)]
        return rng.sample(repeated, num_hits)

    phases = shuffled_cycle(_PHASES)
    signals = shuffled_cycle(_SIGNALS)
    damages = shuffled_cycle(_DAMAGES)
    return [Hit(*fields) for fields in zip(phases, signals, damages, strict=True)]


def _interrupt(job: Job, hit: Hit, rng: random.Random) -> int:
    """Let the job run on for a few steps, signal it, and return the last step that it finished."""
    target_step = job.last_step() + rng.randrange(2 * SAVE_INTERVAL)
    if hit.damage == "stop_store":
        job.gate.fault = "down"
        target_step += SAVE_INTERVAL  # so that a save finds the store down
    job.wait_for(lambda: job.last_step() >= target_step, f"step {target_step}")

    job.freeze_in(hit.phase, rng)
    job.send_signal(hit.signal)
    with contextlib.suppress(ProcessLookupError):
        job.send_signal(signal.SIGCONT)
    exit_code = job.process.wait()
    time.sleep(1)  # for the server to finish with requests that were under way
    last_step = job.last_step()

    if hit.signal == signal.SIGTERM:
        job.require(exit_code == EXIT_STOPPED, f"SIGTERM gave exit code {exit_code}")
        checkpoints = job.uploaded_checkpoints()
        if hit.damage == "stop_store":
            checkpoints += job.staged_checkpoints()
        job.require(max(checkpoints).step == last_step, f"step {last_step} was finished and not saved")
    return last_step


def _relaunch(job: Job) -> int:
    """Launch the job again, check that it resumes from the newest intact checkpoint, and return that step."""
    checkpoints = [*job.uploaded_checkpoints(), *job.staged_checkpoints()]
    expected_step = max(checkpoints).step if checkpoints else 0
    job.launch()
    if job.gate.fault:
        job.wait_for(lambda: "Waiting up to" in job.log.read_text(), "the wait for the store")
        job.gate.fault = None
    resumed_step = job.wait_for_first_step()
    job.require(resumed_step == expected_step, f"the newest intact checkpoint was {expected_step}")
    return resumed_step


def _apply_hit(job: Job, hit: Hit, rng: random.Random) -> HitResult:
    last_step = _interrupt(job, hit, rng)
    if hit.damage == "wipe_disk":
        shutil.rmtree(job.cache)
    elif hit.damage == "corrupt_newest":
        was_possible = job.corrupt_newest_checkpoint(rng)
        if not was_possible:
            hit = hit._replace(damage=None)
    return HitResult(hit, last_step, _relaunch(job))


def _run_with_hits(job: Job, hits: list[Hit], rng: random.Random) -> list[HitResult]:
    """Run the job to its end, through all the hits."""
    results = []
    job.launch()
    try:
        job.wait_for_first_step()
        for number, planned_hit in enumerate(hits, start=1):
            result = _apply_hit(job, planned_hit, rng)
            results.append(result)
            log_progress(
                f"{number}: {result.hit.signal.name} in {result.hit.phase} after step {result.last_step}, "
                f"damage {result.hit.damage}; resumed at {result.resumed_step}"
            )
        job.wait_until_finished()
    finally:
        if job.process.poll() is None:
            job.send_signal(signal.SIGKILL)
    return results


def _logged_losses(job: Job) -> list[tuple[int, float, float | None]]:
    """Return the step, training loss and validation loss of each line of metrics.jsonl."""
    lines = job.stored_files("metrics")["metrics.jsonl"].splitlines()
    records = [json.loads(line) for line in lines]
    return [(record["step"], record["loss/train/total"], record.get("loss/eval")) for record in records]


def _require_same_result(job: Job, unbroken: Job, steps: int) -> None:
    expected_tensors = audit.tensors(unbroken.stored_files())
    require(audit.identical(expected_tensors, audit.tensors(job.stored_files())), "the final state differs")
    expected_losses = _logged_losses(unbroken)
    require(_logged_losses(job) == expected_losses and len(expected_losses) == steps, "metrics.jsonl differs")


def _summarize(results: list[HitResult]) -> dict[str, Any]:
    """Count the hits of each kind, and the steps that had to be repeated after them."""
    counts: collections.Counter[str] = collections.Counter()
    repeated_steps: collections.Counter[str] = collections.Counter()
    for hit, last_step, resumed_step in results:
        counts.update([hit.phase, hit.signal.name, hit.damage or "no_damage"])
        label = hit.signal.name
        if hit.damage:
            label += f"_and_{hit.damage}"
        repeated_steps[label] += last_step - resumed_step
    require(all(counts[phase] for phase in _PHASES), "a phase was never hit")
    return {
        "counts": dict(sorted(counts.items())),
        "steps_repeated": repeated_steps.total(),
        "steps_repeated_after": dict(sorted(repeated_steps.items())),
    }


def chaos(hits: int, seed: int, gpu: bool) -> dict[str, Any]:
    """Train once undisturbed and once through this many hits. It exits with a message if the two runs differ."""
    rng = random.Random(seed)
    planned_hits = _plan_hits(hits, rng)
    steps = _STEPS_PER_HIT * (hits + 1)

    with tempfile.TemporaryDirectory() as folder, s3_server() as port, contextlib.closing(Gate(port)) as gate:
        prepare = ["prepare", "python-stdlib", "--out", f"{folder}/data", "--tokenizer", "bytes", "--seq-len", "64"]
        subprocess.run([sys.executable, "-m", "dalsegno", *prepare], check=True, stdout=subprocess.DEVNULL)

        unbroken = Job(Path(folder), "unbroken", steps, gate, gpu)
        unbroken.launch()
        unbroken.wait_until_finished()

        job = Job(Path(folder), "chaos", steps, gate, gpu)
        results = _run_with_hits(job, planned_hits, rng)
        _require_same_result(job, unbroken, steps)
    return {"hits": hits, "steps": steps, "bitwise_equal": True, **_summarize(results)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--hits", type=int, default=30, help="how often to interrupt the job; 4 or more")
    parser.add_argument("--seed", type=int, default=0, help="decides the kind and moment of each hit")
    parser.add_argument("--gpu", action="store_true", help="train on up to two GPUs")
    arguments = parser.parse_args()
    show(chaos(arguments.hits, arguments.seed, arguments.gpu), arguments.json)


if __name__ == "__main__":
    main()
