"""Hit a 2-rank job that saves to S3 at seeded random moments, relaunch it each time, and check that nothing is lost."""

import collections
import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import audit
from benchmarks.common import note, parser
from benchmarks.servers import BUCKET, Gate, client, s3_server
from dalsegno.commands.printing import show
from dalsegno.planning.gpu_count import visible_gpus
from llm.errors import EXIT_STOPPED

PHASES = ("step", "save", "upload", "evaluation")
DAMAGE = ("wipe_disk", "corrupt_newest", "stop_store", None, None)
SAVE_EVERY, EVAL_EVERY, STEPS_A_HIT = 4, 6, 24


def require(holds: object, failure: str) -> None:
    if not holds:
        raise SystemExit(f"FAILED: {failure}")


class Job:
    """One command, launched again and again, and what can be seen of it from outside."""

    def __init__(self, folder: Path, name: str, steps: int, gate: Gate, gpu: bool) -> None:
        self.name, self.gate, self.s3 = name, gate, client(gate.target)
        self.cache, self.log = folder / name, folder / f"{name}.log"
        settings = [f"data={{path: {folder / 'data'}}}", f"save_folder=s3://{BUCKET}/{name}", f"max_duration={steps}ba"]
        settings += ["max_seq_len=64", "global_train_batch_size=8", "model.n_layers=2", "model.dropout=0.1"]
        settings += [f"save_interval={SAVE_EVERY}ba", f"eval_interval={EVAL_EVERY}ba", "eval_subset_num_batches=4"]
        settings += [
            "eval_first=false",
            "parallelism.strategy=fsdp",
            "deterministic=true",
            f"device={'gpu' if gpu else 'cpu'}",
        ]
        ranks = min(visible_gpus(), 2) if gpu else 2
        self.command = [sys.executable, "-m", "dalsegno", "train", "tiny", "-n", str(ranks), "--grace", "20", *settings]

    def launch(self) -> None:
        environment = os.environ | self.gate.environment | {"DALSEGNO_CACHE": str(self.cache)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment, process_group=0)

    def send(self, number: int) -> None:
        os.killpg(self.process.pid, number)

    def wait_for(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + 300
        while not condition():
            alive = self.process.poll() is None and time.monotonic() < deadline
            require(alive or condition(), f"the job never reached {what}:\n{self.log.read_text()}")
            time.sleep(0.001)

    def started_at(self) -> int:
        self.wait_for(lambda: re.search(r"^step \d+/", self.log.read_text(), re.MULTILINE), "a step")
        return int(re.findall(r"^step (\d+)/", self.log.read_text(), re.MULTILINE)[0]) - 1

    def last_row(self, again: bool = True) -> dict[str, Any]:
        lines = [
            line for path in self.cache.glob("runs/*/*/metrics.jsonl") for line in path.read_text().split("\n")[:-1]
        ]
        try:
            return json.loads(lines[-1]) if lines else {"step": 0}
        except json.JSONDecodeError:
            if not again:
                raise
            return self.last_row(again=False)  # the job was adding to that line while it was read

    def phases(self) -> set[str]:
        """Saves and uploads go on beside steps and evaluation."""
        names, row = [], self.last_row()
        with contextlib.suppress(FileNotFoundError):  # a folder went while we looked
            names = [path.name for path in self.cache.glob("runs/*/*/checkpoints/*/*")]
        seen = {"evaluation" if row["step"] % EVAL_EVERY == 0 and "loss/eval" not in row else "step"}
        seen |= {"save" for name in names if name.endswith(".partial")}
        return seen | {"upload" for name in names if name.startswith("manifest") and name.endswith(".json")}

    def freeze_in(self, phase: str, rng: random.Random) -> None:
        """Stop the job at a random moment of a phase, so that the phase is known for sure when the signal lands."""
        while True:
            self.wait_for(lambda: phase in self.phases(), phase)
            time.sleep(rng.expovariate(200 if phase == "save" else 20))
            self.send(signal.SIGSTOP)
            time.sleep(0.05)
            if phase in self.phases():
                return
            self.send(signal.SIGCONT)

    def stored(self, folder: str = "checkpoints/") -> dict[str, bytes]:
        keys = [
            o["Key"] for o in self.s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.name}/{folder}").get("Contents", ())
        ]
        return {key.partition("/")[2]: self.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read() for key in keys}

    def staged(self) -> list[tuple[int, int]]:
        return [id for attempt in self.cache.glob("runs/*/*") for id in audit.intact(audit.local_files(attempt))]

    def corrupt_newest(self, rng: random.Random) -> bool:
        """Only where an older one is left: with none intact, the job rightly refuses to start."""
        files = self.stored()
        ids = sorted({*audit.intact(files), *self.staged()})
        if len(ids) < 2:
            return False
        pattern = f"checkpoints/step-{ids[-1][1]}/*.a{ids[-1][0]}.safetensors"
        keys, paths = [key for key in files if Path(key).match(pattern)], list(self.cache.glob(f"runs/*/*/{pattern}"))
        name = rng.choice(sorted({path.name for path in (*map(Path, keys), *paths)}))
        damage = rng.choice([lambda data: data[: len(data) // 2], lambda data: data[:-64] + b"\1" * 64])
        for key in (key for key in keys if key.endswith(name)):
            self.s3.put_object(Bucket=BUCKET, Key=f"{self.name}/{key}", Body=damage(files[key]))
        for path in (path for path in paths if path.name == name):
            path.write_bytes(damage(path.read_bytes()))
        return True

    def finish(self) -> None:
        require(self.process.wait() == 0, f"the job failed:\n{self.log.read_text()}")


def strike(
    job: Job, phase: str, number: signal.Signals, damage: str | None, rng: random.Random
) -> tuple[int, str | None]:
    """Hit the running job and do the damage. Returns the last step it finished, and the damage that was possible."""
    target = job.last_row()["step"] + rng.randrange(2 * SAVE_EVERY)
    if damage == "stop_store":
        job.gate.fault, target = "down", target + SAVE_EVERY
    job.wait_for(lambda: job.last_row()["step"] >= target, f"step {target}")
    job.freeze_in(phase, rng)
    job.send(number)
    with contextlib.suppress(ProcessLookupError):
        job.send(signal.SIGCONT)
    code = job.process.wait()
    time.sleep(1)  # for the server to finish with requests that were under way
    finished = job.last_row()["step"]
    if number == signal.SIGTERM:
        require(code == EXIT_STOPPED, f"SIGTERM gave exit code {code}:\n{job.log.read_text()}")
        kept = audit.intact(job.stored()) + (job.staged() if damage == "stop_store" else [])
        require(max(kept)[1] == finished, f"step {finished} was finished and not saved:\n{job.log.read_text()}")
    if damage == "wipe_disk":
        shutil.rmtree(job.cache)
    return finished, None if damage == "corrupt_newest" and not job.corrupt_newest(rng) else damage


def chaos(hits: int, seed: int, gpu: bool) -> dict[str, Any]:
    rng, steps = random.Random(seed), STEPS_A_HIT * (hits + 1)
    plan = [
        rng.sample([kinds[index % len(kinds)] for index in range(hits)], hits)
        for kinds in (PHASES, (signal.SIGKILL, signal.SIGTERM), DAMAGE)
    ]
    counts: collections.Counter[str] = collections.Counter()
    repeated: collections.Counter[str] = collections.Counter()
    with tempfile.TemporaryDirectory() as name, s3_server() as port, contextlib.closing(Gate(port)) as gate:
        prepare = ["prepare", "python-stdlib", "--out", f"{name}/data", "--tokenizer", "bytes", "--seq-len", "64"]
        subprocess.run([sys.executable, "-m", "dalsegno", *prepare], check=True, stdout=subprocess.DEVNULL)
        unbroken, job = (Job(Path(name), run, steps, gate, gpu) for run in ("unbroken", "chaos"))
        unbroken.launch()
        unbroken.finish()
        job.launch()
        try:
            job.started_at()
            for hit, (phase, number, wanted) in enumerate(zip(*plan, strict=True), 1):
                finished, damage = strike(job, phase, number, wanted, rng)
                expected = max([(0, 0), *audit.intact(job.stored()), *job.staged()])[1]
                job.launch()
                if gate.fault:
                    job.wait_for(lambda: "Waiting up to" in job.log.read_text(), "the wait for the store")
                    gate.fault = None
                resumed = job.started_at()
                note(f"{hit}: {number.name} in {phase} after step {finished}, damage {damage}; resumed at {resumed}")
                require(resumed == expected, f"the newest intact checkpoint was {expected}:\n{job.log.read_text()}")
                counts.update([phase, number.name, damage or "no_damage"])
                repeated[number.name + ("" if damage is None else f"_and_{damage}")] += finished - resumed
            job.finish()
        finally:
            if job.process.poll() is None:
                job.send(signal.SIGKILL)
        require(
            audit.identical(audit.tensors(unbroken.stored()), audit.tensors(job.stored())), "the final state differs"
        )
        logs = [
            [json.loads(line) for line in j.stored("metrics")["metrics.jsonl"].splitlines()] for j in (unbroken, job)
        ]
    curves = [[(row["step"], row["loss/train/total"], row.get("loss/eval")) for row in log] for log in logs]
    require(curves[0] == curves[1] and len(curves[0]) == steps, "metrics.jsonl differs")
    require(all(counts[phase] for phase in PHASES), "a phase was never hit")
    result = {"hits": hits, "steps": steps, "bitwise_equal": True, "counts": dict(sorted(counts.items()))}
    return result | {"steps_repeated": repeated.total(), "steps_repeated_after": dict(sorted(repeated.items()))}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--hits", type=int, default=30, help="4 or more, to reach every phase")
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--gpu", action="store_true", help="train on up to two GPUs")
    arguments = options.parse_args()
    show(chaos(arguments.hits, arguments.seed, arguments.gpu), arguments.json)


if __name__ == "__main__":
    main()
