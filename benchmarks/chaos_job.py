"""The training job of the chaos benchmark: how to launch it, watch it from outside, and damage its checkpoints."""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import audit
from benchmarks.servers import BUCKET, Gate, s3_client
from dalsegno.planning.gpu_count import visible_gpus

SAVE_INTERVAL = 4
EVAL_INTERVAL = 6
_PROGRESS_LINE = re.compile(r"^step (\d+)/", re.MULTILINE)


def require(condition: object, failure: str) -> None:
    """End the benchmark with the message `failure` unless `condition` is true."""
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


class Job:
    """One `dalsegno train` command that saves to S3 through `gate`, and can be launched again and again.

    It trains on the data set `data` in `folder`, and keeps its log and its local disk (`DALSEGNO_CACHE`) there.
    """

    def __init__(self, folder: Path, name: str, steps: int, gate: Gate, gpu: bool) -> None:
        self.name = name
        self.gate = gate
        self.s3 = s3_client(gate.target)  # past the gate, so that it works while the job's store is down
        self.cache = folder / name
        self.log = folder / f"{name}.log"
        overrides = [
            f"data={{path: {folder / 'data'}}}",
            f"save_folder=s3://{BUCKET}/{name}",
            f"max_duration={steps}ba",
            "max_seq_len=64",
            "global_train_batch_size=8",
            "model.n_layers=2",
            "model.dropout=0.1",
            f"save_interval={SAVE_INTERVAL}ba",
            f"eval_interval={EVAL_INTERVAL}ba",
            "eval_subset_num_batches=4",
            "eval_first=false",
            "parallelism.strategy=fsdp",
            "deterministic=true",
            "device=gpu" if gpu else "device=cpu",
        ]
        nproc = min(visible_gpus(), 2) if gpu else 2
        self.command = [
            sys.executable,
            "-m",
            "dalsegno",
            "train",
            "tiny",
            "-n",
            str(nproc),
            "--grace",
            "20",
            *overrides,
        ]

    def launch(self) -> None:
        environment = os.environ | self.gate.environment | {"DALSEGNO_CACHE": str(self.cache)}
        with self.log.open("w") as log:
            self.process = subprocess.Popen(self.command, stdout=log, stderr=log, env=environment, process_group=0)

    def send_signal(self, signal_number: int) -> None:
        """Signal the launcher and all its ranks."""
        os.killpg(self.process.pid, signal_number)

    def require(self, condition: object, failure: str) -> None:
        """Like the function `require`, with the job's log in the message."""
        if not condition:
            require(False, f"{failure}:\n{self.log.read_text()}")

    def wait_for(self, condition: Callable[[], object], description: str) -> None:
        """Poll `condition`. It is a failure if the job exits, or five minutes pass, before it is true."""
        deadline = time.monotonic() + 300
        while not condition():
            may_still_happen = self.process.poll() is None and time.monotonic() < deadline
            self.require(may_still_happen or condition(), f"the job never reached {description}")
            time.sleep(0.001)

    def wait_until_finished(self) -> None:
        self.require(self.process.wait() == 0, "the job failed")

    def wait_for_first_step(self) -> int:
        """Wait until this launch has taken a step, and return the step from which it resumed."""
        self.wait_for(lambda: _PROGRESS_LINE.search(self.log.read_text()), "a step")
        first_step = int(_PROGRESS_LINE.findall(self.log.read_text())[0])
        return first_step - 1

    def last_step(self) -> int:
        """Return the last step that the job has finished."""
        return self._last_metrics()["step"]

    def _last_metrics(self) -> dict[str, Any]:
        try:
            return self._read_last_metrics()
        except json.JSONDecodeError:  # the job was rewriting that line while it was read
            return self._read_last_metrics()

    def _read_last_metrics(self) -> dict[str, Any]:
        lines = []
        for path in self.cache.glob("runs/*/*/metrics.jsonl"):
            lines += path.read_text().split("\n")[:-1]
        return json.loads(lines[-1]) if lines else {"step": 0}

    def current_phases(self) -> set[str]:
        """Return what the job is doing. Saves and uploads go on in the background of a step or an evaluation."""
        metrics = self._last_metrics()
        is_evaluating = metrics["step"] % EVAL_INTERVAL == 0 and "loss/eval" not in metrics
        phases = {"evaluation" if is_evaluating else "step"}

        filenames = []
        with contextlib.suppress(FileNotFoundError):  # a folder was deleted while it was listed
            filenames = [path.name for path in self.cache.glob("runs/*/*/checkpoints/*/*")]
        for filename in filenames:
            if filename.endswith(".partial"):
                phases.add("save")
            elif filename.startswith("manifest") and filename.endswith(".json"):
                phases.add("upload")
        return phases

    def freeze_in(self, phase: str, rng: random.Random) -> None:
        """Suspend the job at a random moment of a phase, so that the phase is certain when the next signal lands."""
        while True:
            self.wait_for(lambda: phase in self.current_phases(), phase)
            time.sleep(rng.expovariate(200 if phase == "save" else 20))
            self.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if phase in self.current_phases():
                return
            self.send_signal(signal.SIGCONT)

    def stored_files(self, prefix: str = "checkpoints/") -> dict[str, bytes]:
        """Return the contents of the run's files in S3, by their keys within the run folder."""
        listing = self.s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{self.name}/{prefix}")
        files = {}
        for entry in listing.get("Contents", ()):
            key = entry["Key"].removeprefix(f"{self.name}/")
            files[key] = self.s3.get_object(Bucket=BUCKET, Key=entry["Key"])["Body"].read()
        return files

    def uploaded_checkpoints(self) -> list[audit.CheckpointId]:
        """Return the intact checkpoints in S3."""
        return audit.intact(self.stored_files())

    def staged_checkpoints(self) -> list[audit.CheckpointId]:
        """Return the intact checkpoints on the local disk, which wait for their upload."""
        checkpoints = []
        for staging_folder in self.cache.glob("runs/*/*"):
            checkpoints += audit.intact(audit.local_files(staging_folder))
        return checkpoints

    def corrupt_newest_checkpoint(self, rng: random.Random) -> bool:
        """Damage one tensor file of the newest checkpoint, in S3 and on disk, and return True.

        With no older checkpoint, do nothing and return False: with none intact, the job rightly refuses to start.
        """
        files = self.stored_files()
        checkpoints = sorted({*audit.intact(files), *self.staged_checkpoints()})
        if len(checkpoints) < 2:
            return False
        newest = checkpoints[-1]
        pattern = f"checkpoints/step-{newest.step}/*.a{newest.attempt}.safetensors"
        keys = [key for key in files if Path(key).match(pattern)]
        local_paths = list(self.cache.glob(f"runs/*/*/{pattern}"))

        filenames = {Path(key).name for key in keys} | {path.name for path in local_paths}
        filename = rng.choice(sorted(filenames))
        corrupt = rng.choice([_truncate, _overwrite_end])
        for key in keys:
            if key.endswith(filename):
                self.s3.put_object(Bucket=BUCKET, Key=f"{self.name}/{key}", Body=corrupt(files[key]))
        for path in local_paths:
            if path.name == filename:
                path.write_bytes(corrupt(path.read_bytes()))
        return True


def _truncate(data: bytes) -> bytes:
    return data[: len(data) // 2]


def _overwrite_end(data: bytes) -> bytes:
    return data[:-64] + b"\1" * 64
