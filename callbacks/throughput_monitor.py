"""Speed, memory and tokens seen. Only training is timed: validation and saving happen outside the clock."""

import resource
import sys
from collections import Counter
from typing import Any

import torch
from composer import Callback, Logger, State

from llm.training.step import StepStatus


class ThroughputMonitor(Callback):
    """Logs tokens a second, MFU and peak memory. It runs after `StepTimer`, which times the step."""

    state_key = "Throughput"

    def __init__(
        self, status: StepStatus, flops_per_token: int, peak_flops: float | None, epoch_rows: int, device: torch.device
    ) -> None:
        """`peak_flops` is that of all ranks together, if known."""
        self.status = status
        self.flops_per_token = flops_per_token
        self.peak_flops = peak_flops
        self.epoch_rows = epoch_rows
        self.device = device
        self.seen: Counter[str] = Counter()

    def batch_end(self, state: State, logger: Logger) -> None:
        totals = state.batch["totals"]
        self.seen.update({name: count for name, count in totals.items() if name.startswith("tokens")})
        rate = totals["tokens"] / self.status.seconds
        metrics = {"throughput/tokens_per_sec": rate}
        if self.peak_flops:
            metrics["throughput/mfu"] = rate * self.flops_per_token / self.peak_flops
        epoch = {"epoch": state.batch["span"][1] / self.epoch_rows}
        logger.log_metrics(metrics | self._memory() | epoch | dict(self.seen))

    def _memory(self) -> dict[str, float]:
        if self.device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(self.device)
            peak, retries = stats["allocated_bytes"]["all"]["peak"], stats["num_alloc_retries"]
        else:
            peak, retries = (
                resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024),
                0,
            )
        return {"memory/peak_gb": peak / 1e9, "memory/alloc_retries": retries}

    def state_dict(self) -> dict[str, Any]:
        return dict(self.seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.seen = Counter(state)
