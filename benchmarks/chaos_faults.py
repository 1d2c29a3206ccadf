"""The faults that the chaos benchmark adds to its kills. Each ends the benchmark unless it sees that it has struck."""

import random
import resource
import shutil
import signal
import time
from typing import Any, ClassVar

from benchmarks.chaos_job import SAVE_INTERVAL, Job, Launch
from benchmarks.servers import BUCKET
from llm.errors import EXIT_FAILED, EXIT_REFUSED, EXIT_UNAVAILABLE

_LOAD_WAS_OUTRUN = "deletes its checkpoints before they can be read"


class Fault:
    """No fault besides the signal. A subclass overrides the methods for the moments at which it acts."""

    name = "none"
    signals: tuple[signal.Signals, ...] = (signal.SIGKILL, signal.SIGTERM)  # none, if the fault itself ends the job
    launch_options: ClassVar[dict[str, Any]] = {}  # for the launch that it will strike
    blocks_uploads = False

    def __init__(self, job: Job, rng: random.Random) -> None:
        self.job = job
        self.gate = job.gate
        self.rng = rng

    def while_training(self) -> None:
        """Called before the signal."""

    def after_exit(self) -> None:
        """Called between the job's end and the relaunch."""

    def while_starting(self) -> None:
        """Called when the relaunch has begun."""

    def after_resume(self) -> None:
        """Called when the relaunch has taken a step."""


class WipedDisk(Fault):
    """The node is replaced. A job that stops in order leaves no upload waiting, so this one is always killed."""

    name = "wiped_disk"
    signals = (signal.SIGKILL,)

    def after_exit(self) -> None:
        self.job.current.require(list(self.job.cache.glob("runs/*/*/*")), "there was nothing on the disk to wipe")
        shutil.rmtree(self.job.cache)


class CorruptCheckpoint(Fault):
    """One tensor file of the newest checkpoint is truncated or overwritten, in the store and on disk."""

    name = "corrupt_checkpoint"

    def while_training(self) -> None:
        self.job.wait_for_commits(2)  # with no older checkpoint, the job would rightly refuse to start

    def after_exit(self) -> None:
        job = self.job
        self.checkpoint = job.newest_checkpoint(on_disk_too=True)
        kind = self.rng.choice(["model", "optimizer"])
        name = f"{kind}-{self.rng.randrange(job.num_ranks):05}-000.a{self.checkpoint.attempt}.safetensors"
        key = f"checkpoints/step-{self.checkpoint.step}/{name}"
        corrupt = self.rng.choice([_truncate, _overwrite_end])
        for data in job.read([key]).values():
            job.s3.put_object(Bucket=BUCKET, Key=f"{job.name}/{key}", Body=corrupt(data))
        local_copy = f"runs/*/uploaded/step-{self.checkpoint.step}.a{self.checkpoint.attempt}/{name}"
        for path in [*job.cache.glob(f"runs/*/*/{key}"), *job.cache.glob(local_copy)]:
            path.write_bytes(corrupt(path.read_bytes()))

    def after_resume(self) -> None:
        warning = f"Skipping the checkpoint of step {self.checkpoint.step} (attempt {self.checkpoint.attempt})"
        self.job.current.require(warning in self.job.current.output, "the damage was not reported")


def _truncate(data: bytes) -> bytes:
    return data[: len(data) // 2]


def _overwrite_end(data: bytes) -> bytes:
    return data[:-64] + b"\1" * 64


class Outage(Fault):
    """The store drops every connection, from before a save until the relaunch waits for it."""

    name = "outage"
    launch_options: ClassVar[dict[str, Any]] = {"grace": 11}  # which leaves a stop a second to try its upload
    blocks_uploads = True

    def while_training(self) -> None:
        self.gate.fault = "down"
        num_requests = len(self.gate.requests)
        self.job.wait_for_steps(SAVE_INTERVAL)
        self.job.current.wait_for(lambda: len(self.gate.requests) > num_requests, "the store that is down")

    def while_starting(self) -> None:
        self.job.current.wait_for(lambda: "Waiting up to" in self.job.current.output, "the wait for the store")
        self.gate.fault = None


class SlowLink(Fault):
    """A checkpoint takes longer to upload than the steps until the next one. The link stays slow for the stop."""

    name = "slow_link"
    _BANDWIDTH = 600e3  # bytes a second

    def while_training(self) -> None:
        self.gate.bandwidth = self._BANDWIDTH
        started = time.monotonic()
        sent_before = self.job.checkpoint_bytes_sent
        self.job.current.wait_for(lambda: self.job.checkpoint_bytes_sent > sent_before + 100e3, "an upload")
        sent = self.job.checkpoint_bytes_sent - sent_before
        self.job.wait_for_commits(1)
        self.job.current.require(time.monotonic() - started > sent / self._BANDWIDTH, "the link was not slow")

    def after_exit(self) -> None:
        self.gate.bandwidth = None


class Throttling(Fault):
    """The store answers SlowDown to a third of the requests: twice in training, and twice more after the signal."""

    name = "throttling"

    def while_training(self) -> None:
        self.gate.fault_share = 1 / 3
        self.gate.faults_left = 2
        self.gate.fault = "SlowDown"
        self.job.current.wait_for(lambda: self.gate.faults_left == 0, "two throttled requests")
        self.gate.faults_left = 2

    def after_resume(self) -> None:
        self.gate.fault = None
        self.gate.fault_share = 1.0
        self.gate.faults_left = None


class ExpiredCredentials(Fault):
    """The job's credentials expire before their stated time. It must get new ones, and go on committing."""

    name = "expired_credentials"
    launch_options: ClassVar[dict[str, Any]] = {"expiring_credentials": True}

    def while_training(self) -> None:
        num_refused = self.gate.expired_requests
        self.gate.expire_credentials()
        self.job.current.wait_for(lambda: self.gate.expired_requests > num_refused, "an expired token")
        self.job.wait_for_commits(2)  # the first may be the request that was refused


class FullDisk(Fault):
    """One rank can no longer write a file as large as its weights. The job must end by itself, and say why."""

    name = "full_disk"
    signals = ()

    def while_training(self) -> None:
        launch = self.job.current
        limit = self.rng.randrange(8_000, 16_000)  # bytes; the rank's log stays below this
        pid = self.rng.choice(launch.processes).pid
        assert pid is not None
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (limit, limit))
        # If it is metrics.jsonl that fails, rank 0 ends alone, and the other rank reports a lost peer.
        codes = launch.exit_codes()
        launch.require(codes - {EXIT_UNAVAILABLE} == {EXIT_FAILED}, f"a full disk gave exit codes {codes}")
        launch.require("The disk is full" in launch.output, "the full disk was not named")
        launch.require("Traceback" not in launch.output, "a full disk gave a traceback")


class MistypedRelaunch(Fault):
    """A second launch with a mistake, while the job runs. It must claim nothing, and the job must go on."""

    name = "mistyped_relaunch"
    _MISTAKES = (
        (["eval_tasks.quiz.path=no-such-task.jsonl"], EXIT_REFUSED, "no-such-task.jsonl"),
        (["seed=18"], EXIT_REFUSED, "seed: 17 -> 18"),
        (["callbacks.sampling={interval: 9ba, max_new_tokens: 99}"], EXIT_REFUSED, "more than max_seq_len"),
        (["max_duration=3ba", "scheduler={name: constant, t_warmup: 1ba}"], 0, "already finished"),
    )

    def while_training(self) -> None:
        job = self.job
        job.wait_for_commits(2)  # without a checkpoint, some of the mistakes would start a valid new run
        overrides, exit_code, message = self.rng.choice(self._MISTAKES)
        attempts = job.stored_keys("attempts/")
        mistyped = job.launch(*overrides)
        while mistyped.exit_codes() == {EXIT_UNAVAILABLE} and _LOAD_WAS_OUTRUN in mistyped.output:
            mistyped = job.launch(*overrides)
        mistyped.require_exit(exit_code)
        mistyped.require(message in mistyped.output, "the mistake was not named")
        mistyped.require(job.stored_keys("attempts/") == attempts, "a mistyped launch claimed the folder")
        job.wait_for_commits(1)


class SecondLaunch(Fault):
    """The same command is launched while the job still runs. The older job must stop; the signal hits the newer."""

    name = "second_launch"

    def while_training(self) -> None:
        job = self.job
        older = job.current
        stored_step = job.newest_checkpoint(on_disk_too=False).step
        newer = job.launch()
        while not _takes_a_step(newer):
            newer.require(_LOAD_WAS_OUTRUN in newer.output, "the second launch failed")
            newer = job.launch()
        job.current = newer
        older.require_exit(EXIT_FAILED)
        older.require("has taken over" in older.output, "the older job did not say why it stopped")
        newer.require(newer.first_step.value > stored_step, f"step {stored_step} was stored before the second launch")


def _takes_a_step(launch: Launch) -> bool:
    launch.wait_for(lambda: launch.first_step.value or not launch.is_running, "a step")
    return launch.first_step.value > 0


FAULTS = (
    Fault,
    WipedDisk,
    CorruptCheckpoint,
    Outage,
    SlowLink,
    Throttling,
    ExpiredCredentials,
    FullDisk,
    MistypedRelaunch,
    SecondLaunch,
)
