"""Log the training speed, the peak memory and the number of tokens seen."""

import functools
import resource
import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from composer import Callback, Logger, State

from llm.schedule import Schedule
from llm.training.step import StepStatus


class ThroughputMonitor(Callback):
    """Logs tokens a second, MFU and peak memory. It runs after `StepTimer`, which times the step.

    Validation and saving are not part of that time. `peak_flops` is that of all ranks together, if it is known.
    """

    state_key = "Throughput"

    def __init__(
        self,
        status: StepStatus,
        schedule: Schedule,
        flops_per_token: Callable[[int], int],
        peak_flops: float | None,
        epochs_at: Callable[[int], float],
        device: torch.device,
    ) -> None:
        self.status = status
        self.schedule = schedule
        self.flops_per_token = functools.cache(flops_per_token)  # by sequence length
        self.peak_flops = peak_flops
        self.epochs_at = epochs_at  # by position in the data stream
        self.device = device
        self.tokens_seen: Counter[str] = Counter()  # by metric name: `tokens`, and one for each source

    def batch_end(self, state: State, logger: Logger) -> None:
        global_counts = state.batch["totals"]
        for name, count in global_counts.items():
            if name.startswith("tokens"):
                self.tokens_seen[name] += count

        tokens_per_sec = global_counts["tokens"] / self.status.seconds
        metrics = {"throughput/tokens_per_sec": tokens_per_sec}
        if self.peak_flops:
            stage = self.schedule.at(int(state.timestamp.batch) - 1)  # of the step that has just ended
            metrics["throughput/mfu"] = tokens_per_sec * self.flops_per_token(stage.seq_len) / self.peak_flops
        metrics |= self._memory_metrics()
        _, stream_position = state.batch["span"]
        metrics["epoch"] = self.epochs_at(stream_position)
        metrics |= self.tokens_seen
        logger.log_metrics(metrics)

    def _memory_metrics(self) -> dict[str, float]:
        if self.device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(self.device)
            peak_bytes = stats["allocated_bytes"]["all"]["peak"]
            alloc_retries = stats["num_alloc_retries"]
        else:
            bytes_per_unit = 1 if sys.platform == "darwin" else 1024
            peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
            alloc_retries = 0
        return {"memory/peak_gb": peak_bytes / 1e9, "memory/alloc_retries": alloc_retries}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.tokens_seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens_seen = Counter(state)
