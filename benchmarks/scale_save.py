"""What a save and a resume cost at step 1,000,000, against step 1,000. `benchmarks.scale` calls it.

Both runs are in local folders, and log made-up lines of a real run's size. The long run also keeps 100 checkpoints with
the files of 512 ranks. The tensors are only 1 MB, so that they hide no other cost.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from callbacks.metrics_file import MetricsFile
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import CheckpointId, Manifest
from llm.checkpoint.metric_history import MetricHistory
from llm.checkpoint.metric_log import MetricLog
from llm.checkpoint.reader import Checkpoint
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.saver import Saver
from llm.parallel.ranks import Ranks

_SAVE_INTERVAL = 1000
_METRICS_PER_STEP = 14  # which makes a line of about 500 bytes
_KEPT_CHECKPOINTS = 100
_RANKS = 512


class _Run:
    """The parts of a training job that save it, without a model."""

    def __init__(self, location: Path) -> None:
        self.folder = RunFolder(str(location), Ranks(), store_timeout=0)
        self.folder.read()
        self.folder.claim()
        self.step = 0
        self.log = MetricLog(self.folder, MetricHistory(), is_branch=False)
        MetricsFile(self.log, self.step).start()
        self.history = CheckpointHistory(self.folder, Retention(last=-1), [], after_commit=self.log.archive)
        self.saver = Saver(self.folder, self.history)
        self.tensors = {"model/weight": torch.randn(2**18)}
        rng = random.Random(0)
        records = [{f"metric/{index}": rng.random() for index in range(_METRICS_PER_STEP)} for _ in range(1000)]
        self._line_ends = [json.dumps(record).encode()[1:] + b"\n" for record in records]

    def log_steps(self, count: int) -> None:
        for step in range(self.step + 1, self.step + count + 1):
            self.log.append(b'{"step": %d, ' % step + self._line_ends[step % len(self._line_ends)])
        self.step += count

    def add_kept_checkpoint(self) -> None:
        """Make up a checkpoint of many ranks at the current step. Its files are empty."""
        checkpoint_id = CheckpointId(self.folder.attempt, self.step)
        self.folder.disk.local_path(checkpoint_id.folder).mkdir(parents=True)
        for rank in range(_RANKS):
            for kind in ("model", "optimizer"):
                self.folder.disk.local_path(checkpoint_id.key(f"{kind}-{rank:05}-000.safetensors")).touch()
        self.history.commit(Manifest(self.folder.run_id, self.folder.attempt, self.step, {}))

    def timed_save(self) -> dict[str, float]:
        """Save the current step, and wait until it is committed and its metrics are archived."""
        manifest = Manifest(self.folder.run_id, self.folder.attempt, self.step, {})
        archived_before = self._archived_bytes()
        started = time.perf_counter()
        cpu_started = time.process_time()
        read_metrics = self.log.snapshot()
        self.saver.save(self.tensors, lambda: read_metrics().checkpoint_files(), manifest)
        self.saver.wait()
        result = {"seconds": time.perf_counter() - started, "cpu_seconds": time.process_time() - cpu_started}
        saved_bytes = sum(entry.size for entry in self.folder.store.list(manifest.id.folder).values())
        return result | {"bytes": saved_bytes + self._archived_bytes() - archived_before}

    def timed_resume(self) -> float:
        """The seconds it takes to reset metrics.jsonl to the newest checkpoint."""
        started = time.perf_counter()
        checkpoint = Checkpoint(self.folder.store, CheckpointId(self.folder.attempt, self.step))
        log = MetricLog(self.folder, MetricHistory.from_checkpoint(checkpoint), is_branch=False)
        log.open()
        log.close()
        return time.perf_counter() - started

    def _archived_bytes(self) -> int:
        return sum(entry.size for entry in self.folder.store.list("metrics").values())


def measure_saves(long_steps: int = 1_000_000, rounds: int = 15) -> dict[str, Any]:
    """The medians of saves at step 1,000 and from `long_steps` on, taken in turn, and the ratio of their times."""
    saves: dict[str, list[dict[str, float]]] = {"early": [], "late": []}
    with tempfile.TemporaryDirectory() as folder:
        long_run = _Run(Path(folder, "long"))
        for _ in range(_KEPT_CHECKPOINTS):
            long_run.log_steps((long_steps - _SAVE_INTERVAL) // _KEPT_CHECKPOINTS)
            long_run.add_kept_checkpoint()
        for number in range(rounds):
            new_run = _Run(Path(folder, f"new-{number}"))
            for run in (new_run, long_run):
                run.saver.reserve(run.tensors)
                run.saver.wait()
                run.log_steps(_SAVE_INTERVAL)
            saves["early"].append(new_run.timed_save())
            saves["late"].append(long_run.timed_save())
        resume_seconds = {"early": new_run.timed_resume(), "late": long_run.timed_resume()}

    result: dict[str, Any] = {}
    for moment, step in {"early": _SAVE_INTERVAL, "late": long_steps}.items():
        medians = {key: statistics.median(save[key] for save in saves[moment]) for key in saves[moment][0]}
        result[moment] = {"step": step, **medians, "metrics_resume_seconds": resume_seconds[moment]}
    result["ratio"] = result["late"]["seconds"] / result["early"]["seconds"]
    result["cpu_ratio"] = result["late"]["cpu_seconds"] / result["early"]["cpu_seconds"]
    return result
