"""Hit a 2-rank job that saves to S3 with signals and faults at random moments, and check that nothing is lost."""

import collections
import contextlib
import json
import os
import random
import signal
import string
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from benchmarks import audit
from benchmarks.chaos_faults import FAULTS, Fault
from benchmarks.chaos_job import DECAY_STEPS, FORKS, PRELOADED, SAVE_INTERVAL, Job, is_file_of, require
from benchmarks.common import argument_parser, log_progress
from benchmarks.gate import Gate
from benchmarks.servers import s3_server
from dalsegno.commands.printing import show
from llm.config.data import PrepareConfig
from llm.data.prepare.job import Part, PrepareJob
from llm.data.prepare.pipeline import prepare
from llm.errors import EXIT_STOPPED

T = TypeVar("T")

_PHASES = ("step", "save", "upload", "evaluation")


class Hit(NamedTuple):
    """One interruption: a fault, and then a signal during a phase of the job, unless the fault has ended it."""

    fault: type[Fault]
    signal: signal.Signals | None
    phase: str | None

    def __str__(self) -> str:
        ending = f", {self.signal.name} in {self.phase}" if self.signal else ""
        return f"fault {self.fault.name}{ending}"


class HitResult(NamedTuple):
    """What a hit did, and where the job went on."""

    hit: Hit
    last_step: int  # that the job had finished
    resumed_step: int


def _plan_hits(num_hits: int, rng: random.Random) -> list[Hit]:
    """Return hits in which all faults and phases occur about equally often, in random combinations."""

    def shuffled_cycle(choices: Sequence[T]) -> list[T]:
        repeated = [choices[index % len(choices)] for index in range(num_hits)]
        return rng.sample(repeated, num_hits)

    hits = []
    for fault, phase in zip(shuffled_cycle(FAULTS), shuffled_cycle(_PHASES), strict=True):
        if fault.signals:
            hits.append(Hit(fault, rng.choice(fault.signals), phase))
        else:
            hits.append(Hit(fault, None, None))
    return hits


def _interrupt(job: Job, signal_number: signal.Signals, phase: str, rng: random.Random) -> None:
    launch = job.current
    job.freeze_in(phase, rng)
    launch.send_signal(signal_number)
    launch.send_signal(signal.SIGCONT)
    if signal_number == signal.SIGTERM:
        launch.require_exit(EXIT_STOPPED)
    else:
        launch.require(launch.exit_codes() == {-signal.SIGKILL}, "a rank ended before it was killed")


def _apply_hit(job: Job, hit: Hit, next_launch_options: dict[str, Any], rng: random.Random) -> HitResult:
    """Hit the running job, launch it again, and check that it resumes from the newest intact checkpoint."""
    fault = hit.fault(job, rng)
    job.wait_for_steps(rng.randrange(SAVE_INTERVAL))
    fault.while_training()
    if hit.signal and hit.phase:
        _interrupt(job, hit.signal, hit.phase, rng)
    last_step = job.current.last_step.value
    if hit.signal == signal.SIGTERM:
        saved_step = job.newest_checkpoint(on_disk_too=fault.blocks_uploads).step
        job.current.require(saved_step == last_step, f"step {last_step} was finished and not saved")

    fault.after_exit()
    expected_step = job.newest_checkpoint(on_disk_too=True).step
    job.current = job.launch(**next_launch_options)
    fault.while_starting()
    resumed_step = _wait_for_resume(job)
    # It may be a later one, if the last request of a killed job was still on its way to the store.
    job.current.require(resumed_step >= expected_step, f"the newest intact checkpoint was {expected_step}")
    fault.after_resume()
    return HitResult(hit, last_step, resumed_step)


def _wait_for_resume(job: Job) -> int:
    """Wait until the launch has taken a step, and return the step from which it resumed."""
    job.current.wait_for(lambda: job.current.first_step.value, "a step")
    return job.current.first_step.value - 1


def _run_hits(job: Job, hits: list[Hit], rng: random.Random) -> list[HitResult]:
    launch_options = [hit.fault.launch_options for hit in hits] + [{}]
    job.current = job.launch(**launch_options[0])
    _wait_for_resume(job)
    results = []
    for number, hit in enumerate(hits, start=1):
        started = time.monotonic()
        result = _apply_hit(job, hit, launch_options[number], rng)
        results.append(result)
        log_progress(
            f"{number}: {hit} after step {result.last_step}; resumed at {result.resumed_step} "
            f"({time.monotonic() - started:.1f} s)"
        )
    return results


def _finish(job: Job) -> int:
    """Give the run an end, far enough ahead for the learning rate's decay, and train to it. Returns the last step."""
    job.current.send_signal(signal.SIGTERM)
    job.current.require_exit(EXIT_STOPPED)
    steps = job.current.last_step.value + DECAY_STEPS + SAVE_INTERVAL
    job.launch(f"max_duration={steps}ba").require_exit(0)
    return steps


def _logged_losses(job: Job) -> list[tuple[int, float, float | None]]:
    """Return the step, training loss and validation loss of each line of metrics.jsonl."""
    lines = job.read(["metrics.jsonl"])["metrics.jsonl"].splitlines()
    records = [json.loads(line) for line in lines]
    return [(record["step"], record["loss/train/total"], record.get("loss/eval")) for record in records]


def _require_same_result(job: Job, unbroken: Job, steps: int) -> None:
    expected_tensors = audit.tensors(unbroken.newest_uploaded_files())
    require(audit.identical(expected_tensors, audit.tensors(job.newest_uploaded_files())), "the final state differs")
    expected_losses = _logged_losses(unbroken)
    require(_logged_losses(job) == expected_losses and len(expected_losses) == steps, "metrics.jsonl differs")

    keys = job.stored_keys("checkpoints/")
    kept = audit.intact(job.read(keys))
    leftovers = [key for key in keys if not any(is_file_of(key, checkpoint) for checkpoint in kept)]
    require(len(kept) <= 3 and not leftovers, f"too much is left in checkpoints/: {kept}, and {leftovers}")


def _summarize(results: list[HitResult]) -> dict[str, Any]:
    """Count the hits of each kind, and the steps that had to be repeated after them."""
    counts: collections.Counter[str] = collections.Counter()
    repeated_steps: collections.Counter[str] = collections.Counter()
    for hit, last_step, resumed_step in results:
        label = hit.fault.name
        counts[label] += 1
        if hit.signal and hit.phase:
            counts.update([hit.signal.name, hit.phase])
            label += f"_and_{hit.signal.name}"
        repeated_steps[label] += max(last_step - resumed_step, 0)
    return {
        "counts": dict(sorted(counts.items())),
        "steps_repeated": repeated_steps.total(),
        "steps_repeated_after": dict(sorted(repeated_steps.items())),
    }


def _prepare_data(folder: Path, rng: random.Random) -> None:
    """Write a data set of made-up words. It is small, so that the run passes over it many times."""
    words = ["".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 8))) for _ in range(200)]
    documents = [" ".join(rng.choices(words, k=rng.randint(5, 40))) for _ in range(200)]
    corpus = folder / "corpus.jsonl"
    corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents))
    out = str(folder / "data")
    config = PrepareConfig(tokenizer="bytes", val_fraction=0.1, shard_size=10_000)
    prepare(PrepareJob([str(corpus)], 32, config, [], Part(1, 1), out=out), out)


def chaos(hits: int, seed: int, gpu: bool) -> dict[str, Any]:
    """Train once through this many hits, and once undisturbed. It exits with a message if the two runs differ."""
    rng = random.Random(seed)
    planned_hits = _plan_hits(hits, rng)
    with tempfile.TemporaryDirectory() as folder, s3_server() as port, contextlib.closing(Gate(port)) as gate:
        _prepare_data(Path(folder), rng)
        with contextlib.closing(Job(Path(folder), "chaos", gate, gpu)) as job:
            results = _run_hits(job, planned_hits, rng)
            steps = _finish(job)
        log_progress(f"Training {steps} steps undisturbed")
        with contextlib.closing(Job(Path(folder), "unbroken", gate, gpu)) as unbroken:
            unbroken.launch(f"max_duration={steps}ba", "save_interval=null", paced=False).require_exit(0, timeout=None)
        _require_same_result(job, unbroken, steps)
    return {"hits": hits, "steps": steps, "bitwise_equal": True, **_summarize(results)}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--hits", type=int, default=200, help=f"{len(FAULTS)} or more include every fault")
    parser.add_argument("--seed", type=int, default=0, help="decides the kind and moment of each hit")
    parser.add_argument("--gpu", action="store_true", help="train on up to two GPUs")
    arguments = parser.parse_args()
    # The fork server inherits these. Asking CUDA itself whether there is a GPU would lock the forked ranks out of it.
    os.environ.update(OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    FORKS.set_forkserver_preload([*PRELOADED, "tests.frozen"])  # which spares each launch the slow parts of start-up
    show(chaos(arguments.hits, arguments.seed, arguments.gpu), arguments.json)


if __name__ == "__main__":
    main()
