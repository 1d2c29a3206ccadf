"""The training job of the chaos benchmark: how to launch it, and how to watch it from outside.

Each rank is forked from a server that has imported torch and Composer already, which makes a launch take a second.
"""

import contextlib
import json
import multiprocessing
import os
import random
import re
import signal
import time
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from benchmarks import audit
from benchmarks.gate import Gate, Request
from benchmarks.servers import BUCKET, s3_client
from dalsegno.launch.launcher import LaunchConfig
from dalsegno.planning.gpu_count import visible_gpus
from dalsegno.training.signals import GRACE_VARIABLE

FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["dalsegno.config.load", "dalsegno.training.loop", "benchmarks.chaos_rank", "torch._dynamo", "boto3"]
SAVE_INTERVAL = 4
DECAY_STEPS = 8
_TIMEOUT = 300  # seconds for anything that the benchmark waits for
_MANIFEST_KEY = re.compile(r"checkpoints/step-(?P<step>\d+)/manifest\.a(?P<attempt>\d+)\.json")
_CONFIG = {
    "max_seq_len": 32,
    "max_duration": "1000000ba",  # until the hits are over
    "global_train_batch_size": 8,
    "deterministic": True,
    "model": {"d_model": 32, "n_layers": 1, "n_heads": 2, "dropout": 0.1},
    "optimizer": {"name": "adamw", "lr": 0.001},
    "scheduler": {"name": "wsd", "t_warmup": "4ba", "t_decay": f"{DECAY_STEPS}ba"},
    "parallelism": {"strategy": "fsdp"},
    "eval_interval": "6ba",
    "eval_subset_num_batches": 2,
    "save_interval": f"{SAVE_INTERVAL}ba",
    "console_log_interval": "1000ba",
}


def require(condition: object, failure: str) -> None:
    """End the benchmark with the message `failure` unless `condition` is true."""
    if not condition:
        raise SystemExit(f"FAILED: {failure}")


def is_file_of(key: str, checkpoint: audit.CheckpointId) -> bool:
    return f"/step-{checkpoint.step}/" in key and f".a{checkpoint.attempt}." in key


def _run_rank(*arguments: Any) -> None:
    from benchmarks import chaos_rank  # only the ranks need torch

    chaos_rank.main(*arguments)


class Launch:
    """The ranks of one launch. They report their progress in shared memory."""

    def __init__(
        self, arguments: Sequence[str], num_ranks: int, environment: dict[str, str], log_prefix: Path, paced: bool
    ) -> None:
        self.first_step = FORKS.RawValue("q", 0)  # the first step that this launch finished, or 0
        self.last_step = FORKS.RawValue("q", 0)
        self.is_evaluating = FORKS.RawValue("b", False)
        self.processes: list[BaseProcess] = []
        self._logs: list[Path] = []
        for variables in LaunchConfig(num_ranks).environments():
            log = Path(f"{log_prefix}-{variables['RANK']}.log")
            progress = (self.first_step, self.last_step, self.is_evaluating)
            rank_arguments = (list(arguments), os.environ | environment | variables, log, progress, paced)
            process = FORKS.Process(target=_run_rank, args=rank_arguments)
            process.start()
            self.processes.append(process)
            self._logs.append(log)

    @property
    def output(self) -> str:
        return "".join(log.read_text() for log in self._logs if log.exists())

    @property
    def is_running(self) -> bool:
        return all(process.is_alive() for process in self.processes)

    def send_signal(self, signal_number: int) -> None:
        for process in self.processes:
            if process.is_alive() and process.pid is not None:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process.pid, signal_number)

    def require(self, condition: object, failure: str) -> None:
        """Like the function `require`, with the ranks' output in the message."""
        if not condition:
            require(False, f"{failure}:\n{self.output}")

    def wait_for(self, condition: Callable[[], object], description: str) -> None:
        """Poll `condition`. It is a failure if a rank exits, or the time is up, before it is true."""
        deadline = time.monotonic() + _TIMEOUT
        while not condition():
            may_still_happen = self.is_running and time.monotonic() < deadline
            self.require(may_still_happen or condition(), f"the job never reached {description}")
            time.sleep(0.005)

    def exit_codes(self, timeout: float | None = _TIMEOUT) -> set[int | None]:
        """Wait for the ranks. One that is still running after `timeout` seconds gives None."""
        for process in self.processes:
            process.join(timeout)
        return {process.exitcode for process in self.processes}

    def require_exit(self, code: int, timeout: float | None = _TIMEOUT) -> None:
        codes = self.exit_codes(timeout)
        self.require(codes == {code}, f"the ranks exited with {codes}, and not with {code}")
        self.require("Traceback" not in self.output, "a rank printed a traceback")


class Job:
    """One training command that saves to S3 through `gate`, and can be launched again and again.

    It trains on the data set `data` in `folder`, and keeps its logs and its local disk (`DALSEGNO_CACHE`) there.
    """

    current: Launch  # the launch that is training

    def __init__(self, folder: Path, name: str, gate: Gate, gpu: bool) -> None:
        self.folder = folder
        self.name = name
        self.gate = gate
        self.s3 = s3_client(gate.target)  # past the gate, so that it works while the job's store is down
        self.cache = folder / name
        self.num_ranks = min(visible_gpus(), 2) if gpu else 2
        self.attempt = 0  # that of the current launch, as of the last `freeze_in`
        self.num_commits = 0  # how many manifests have been sent to the store
        self.checkpoint_bytes_sent = 0
        self._launches: list[Launch] = []
        self._config_path = folder / f"{name}.yaml"
        locations = {"data": {"path": str(folder / "data")}, "save_folder": f"s3://{BUCKET}/{name}"}
        self._config_path.write_text(json.dumps(_CONFIG | locations | {"device": "gpu" if gpu else "cpu"}))
        gate.on_request = self._watch_request

    def _watch_request(self, request: Request) -> None:
        if request.method == "PUT" and "/checkpoints/" in request.path:
            self.checkpoint_bytes_sent += int(request.headers.get("Content-Length", 0))
            if "/manifest." in request.path:
                self.num_commits += 1
        elif request.method == "PUT" and request.path.endswith("/metrics.jsonl"):
            self.gate.bandwidth = None  # the job's checkpoints are stored, so a slow link would only cost time

    def launch(
        self, *overrides: str, grace: float = _TIMEOUT, expiring_credentials: bool = False, paced: bool = True
    ) -> Launch:
        """Start the ranks. `paced` slows steps and disk writes down, so that a hit can be aimed at them."""
        store_variables = self.gate.environment
        if expiring_credentials:
            store_variables = self.gate.expiring_environment(self.folder, lifetime=3600)
        environment = store_variables | {"DALSEGNO_CACHE": str(self.cache), GRACE_VARIABLE: str(grace)}
        log_prefix = self.folder / f"{self.name}-{time.monotonic_ns()}"
        launch = Launch([str(self._config_path), *overrides], self.num_ranks, environment, log_prefix, paced)
        self._launches = [earlier for earlier in self._launches if None in earlier.exit_codes(0)] + [launch]
        return launch

    def close(self) -> None:
        for launch in self._launches:
            launch.send_signal(signal.SIGKILL)
            launch.exit_codes()

    def wait_for_steps(self, count: int) -> None:
        target = self.current.last_step.value + count
        self.current.wait_for(lambda: self.current.last_step.value >= target, f"step {target}")

    def wait_for_commits(self, count: int) -> None:
        target = self.num_commits + count
        self.current.wait_for(lambda: self.num_commits >= target, "its next commit")

    def current_phases(self) -> set[str]:
        """Return what the job is doing. Saves and uploads go on in the background of a step or an evaluation."""
        phases = {"evaluation" if self.current.is_evaluating.value else "step"}
        for _, _, filenames in os.walk(self.cache):
            for filename in filenames:
                if filename.endswith(".partial") and f".a{self.attempt}." in filename:
                    phases.add("save")
                elif filename == f"manifest.a{self.attempt}.json":
                    phases.add("upload")
        return phases

    def freeze_in(self, phase: str, rng: random.Random) -> None:
        """Suspend the job at a random moment of a phase, so that the phase is certain when the next signal lands."""
        self.attempt = max(int(Path(key).stem) for key in self.stored_keys("attempts/0"))
        while True:
            self.current.wait_for(lambda: phase in self.current_phases(), phase)
            time.sleep(rng.expovariate(20 if phase in ("step", "upload") else 100))
            self.current.send_signal(signal.SIGSTOP)
            time.sleep(0.02)
            if phase in self.current_phases():
                return
            self.current.send_signal(signal.SIGCONT)

    def stored_keys(self, prefix: str) -> list[str]:
        """Return the keys of the run's files in S3, within the run folder."""
        pages = self.s3.get_paginator("list_objects_v2").paginate(Bucket=BUCKET, Prefix=f"{self.name}/{prefix}")
        return [entry["Key"].removeprefix(f"{self.name}/") for page in pages for entry in page.get("Contents", ())]

    def read(self, keys: Sequence[str]) -> dict[str, bytes]:
        files = {}
        for key in keys:
            with contextlib.suppress(self.s3.exceptions.NoSuchKey):  # a killed job's last deletion may land late
                files[key] = self.s3.get_object(Bucket=BUCKET, Key=f"{self.name}/{key}")["Body"].read()
        return files

    def newest_uploaded_files(self) -> dict[str, bytes]:
        """Return the files of the newest intact checkpoint in S3."""
        keys = self.stored_keys("checkpoints/")
        manifests = filter(None, map(_MANIFEST_KEY.fullmatch, keys))
        checkpoints = [audit.CheckpointId(int(match["attempt"]), int(match["step"])) for match in manifests]
        for checkpoint in sorted(checkpoints, reverse=True):
            files = self.read([key for key in keys if is_file_of(key, checkpoint)])
            if audit.intact(files):
                return files
        return {}

    def staged_checkpoints(self) -> list[audit.CheckpointId]:
        """Return the intact checkpoints on the local disk, which wait for their upload."""
        checkpoints = []
        for staging_folder in self.cache.glob("runs/*/*"):
            checkpoints += audit.intact(audit.local_files(staging_folder))
        return checkpoints

    def newest_checkpoint(self, on_disk_too: bool) -> audit.CheckpointId:
        """Return the newest intact checkpoint, or step 0."""
        checkpoints = audit.intact(self.newest_uploaded_files())
        if on_disk_too:
            checkpoints += self.staged_checkpoints()
        return max(checkpoints, default=audit.CheckpointId(0, 0))
