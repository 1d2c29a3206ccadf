"""One rank of a large job, for `benchmarks.scale`. It draws batches as training does, but has no model."""

import resource
import time
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import psutil
import torch

import llm.stores.remote  # noqa: F401 (it is imported on first use otherwise, and imports are not measured)
from benchmarks.scale_store import ROW_LENGTH
from dalsegno.training.loaders import build_loaders, open_datasets, open_sources
from llm.batch import Batch
from llm.config.data import DataConfig
from llm.data.prepare.sources import Sources
from llm.data.stream.shards import ShardReader
from llm.data.stream.source import measure_steps
from llm.objectives.next_token import NextToken
from llm.parallel.ranks import Ranks
from llm.schedule import Stage, build_schedule

GLOBAL_BATCH_SIZE = 1024
NUM_RANKS = 64
_STORE_TIMEOUT = 60.0
_STAGE = Stage(GLOBAL_BATCH_SIZE, ROW_LENGTH, weights={"main": None})


class _Meter:
    """Measures wall time, CPU time of all threads, and memory beyond what the process had when this was made."""

    def __init__(self) -> None:
        self._base_bytes = psutil.Process().memory_info().rss
        self._wall = time.perf_counter()
        self._cpu = time.process_time()

    def lap(self) -> dict[str, float]:
        """Return the times since the last lap, and the peak memory so far."""
        wall = time.perf_counter()
        cpu = time.process_time()
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        result = {
            "seconds": wall - self._wall,
            "cpu_seconds": cpu - self._cpu,
            "peak_gb": (peak_bytes - self._base_bytes) / 1e9,
        }
        self._wall = wall
        self._cpu = cpu
        return result


class _Batches(NamedTuple):
    """A rank's training batches, and the number of steps before the first of them."""

    iterator: Iterator[Batch]
    first_step: int


def measure_start(url: str, steps_before_end: int | None) -> dict[str, Any]:
    """Measure the way to the first batch: of a new run, or after a resume that many steps before the epoch's end."""
    meter = _Meter()
    config = DataConfig(path=url)
    sources = open_sources(config, [_STAGE], None, _STORE_TIMEOUT, Ranks())
    index = meter.lap()
    batches = _open_batches(config, sources, 0 if steps_before_end is None else -steps_before_end)
    start, _ = next(batches.iterator)["span"]
    first_batch = meter.lap()
    assert start == batches.first_step * GLOBAL_BATCH_SIZE
    return {"step": batches.first_step, "index": index, "first_batch": first_batch}


def measure_waiting(url: str, num_steps: int, step_seconds: float, fetch_ahead: bool) -> dict[str, float]:
    """Measure how long steps wait for their batches. A step is a sleep, as the host's wait for its GPU is.

    Two thirds of the way in, the shuffle moves on to its next blocks, so that all the shards in use change at once.
    """
    if not fetch_ahead:
        mock.patch.object(ShardReader, "fetch_ahead").start()
    config = DataConfig(path=url)
    sources = open_sources(config, [_STAGE], None, _STORE_TIMEOUT, Ranks())
    steps_per_block = config.shuffle_block_size * config.num_canonical_nodes // GLOBAL_BATCH_SIZE
    batches = _open_batches(config, sources, max(steps_per_block - 2 * num_steps // 3, 0)).iterator
    next(batches)  # `measure_start` covers the first one

    meter = _Meter()
    waits = []
    for _ in range(num_steps):
        time.sleep(step_seconds)
        started = time.perf_counter()
        next(batches)
        waits.append(time.perf_counter() - started)
    total = meter.lap()
    return {"waiting_share": sum(waits) / total["seconds"], "longest_wait_seconds": max(waits), **total}


def _open_batches(config: DataConfig, sources: Sources, step: int) -> _Batches:
    """Build the loader of a one-epoch run, and resume it after `step` steps. A negative step counts from the end."""
    datasets = open_datasets(config, sources, [_STAGE], _STORE_TIMEOUT)
    schedule = build_schedule([_STAGE], [measure_steps(datasets.train, _STAGE)], "1ep")
    place_in_job: Any = SimpleNamespace(dp_rank=NUM_RANKS // 2, dp_size=NUM_RANKS, device=torch.device("cpu"))
    data = build_loaders(
        config,
        sources,
        datasets,
        schedule,
        NextToken(),
        place_in_job,
        vocab_size=sources.tokenizer.vocab_size,
        seed=0,
        max_validation_batches=-1,
    )
    step %= schedule.total_steps
    state = None
    if step > 0:
        state = {"step": step, "position": step * GLOBAL_BATCH_SIZE, "stream": data.train.plan.to_json()}
        assert not data.refusals(state)
    data.restore(state, recorded=[])
    return _Batches(iter(data.train), step)
