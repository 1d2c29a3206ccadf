"""Collectives on small Python values. They travel over gloo, so they never wait for a GPU."""

import datetime
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from llm.errors import RunError, from_os_error

T = TypeVar("T")
# The watchdog ends a stuck job, and can say where it is stuck; a collective's own time-out cannot.
NO_TIMEOUT = datetime.timedelta(days=7)
_MAX_NAMED_RANKS = 8


class Ranks:
    """Host-side collectives among all ranks of the job. They also work without torch.distributed, as a job of one.

    Each instance has its own process group, and each thread that talks to other ranks needs its own instance.
    """

    def __init__(self) -> None:
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", 0))
        self._group: Any = None
        if self.world_size > 1:
            self._group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def gather_to_rank_zero(self, value: T) -> list[T]:
        """Every rank's value on rank 0, and an empty list elsewhere."""
        if self.rank != 0:
            dist.gather_object(value, None, dst=0, group=self._group)
            return []
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.gather_object(value, values, dst=0, group=self._group)
        return values

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sum each value over all ranks, in float64."""
        tensor = torch.tensor(values, dtype=torch.float64)
        if self.world_size > 1:
            dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def on_every_rank(self, work: Callable[[], T]) -> list[T]:
        """Call `work` on every rank and gather the results. If it fails on any, all raise the same error."""
        result: Any
        try:
            result = work()
        except RunError as error:
            result = error
        except OSError as error:
            result = from_os_error(error)
        results = self.all_gather(result)
        for outcome in results:
            if isinstance(outcome, RunError):
                raise outcome
        return results

    def on_rank_zero(self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0, and give every rank its result or its error."""
        results: list[Any] = self.on_every_rank(work if self.rank == 0 else lambda: None)
        return results[0]


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    """Some ranks with their hosts, for a message: `rank 1 (node-a) and rank 9 (node-b)`. `hosts` is by rank."""
    names = [f"rank {rank} ({hosts[rank]})" for rank in ranks[:_MAX_NAMED_RANKS]]
    if len(ranks) > _MAX_NAMED_RANKS:
        names.append(f"{len(ranks) - _MAX_NAMED_RANKS} more")
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"
