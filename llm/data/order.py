"""Which row stands at each place of a run's endless stream. It depends on the seed and the data, never on the ranks.

Each source passes over its rows again and again, in a new order each time. A batch may straddle the end of a
pass, so no row is dropped or repeated to make the numbers fit.
"""

import threading
import warnings
from collections.abc import Sequence

import numpy as np
from streaming.base.shuffle import get_shuffle

from llm.config.data import DataConfig


class SourceOrder:
    """Streaming's shuffle deals the shards into a fixed number of runs. We take from each run in turn."""

    def __init__(self, shard_sizes: np.ndarray, config: DataConfig, seed: int) -> None:
        self.shard_sizes, self.config, self.seed = shard_sizes, config, seed
        self.count = int(shard_sizes.sum())
        self.runs = min(config.num_canonical_nodes, self.count)
        self._starts = np.arange(self.runs + 1) * self.count // self.runs
        self._longer = np.flatnonzero(np.diff(self._starts) > self.count // self.runs)
        self._passes: dict[int, np.ndarray] = {}
        self._lock = threading.Lock()

    def row(self, draw: int) -> tuple[int, int]:
        """The row of the source's n-th draw, and the run it comes from."""
        number, at = divmod(draw, self.count)
        if not self.config.shuffle:
            return at, 0
        depth, run = divmod(at, self.runs)
        if depth == self.count // self.runs:
            run = int(self._longer[run])
        return int(self._shuffled(number)[self._starts[run] + depth]), run

    def _shuffled(self, number: int) -> np.ndarray:
        with self._lock:
            if number not in self._passes:
                self._passes = {n: rows for n, rows in self._passes.items() if abs(n - number) == 1}
                block = self.config.shuffle_block_size
                with warnings.catch_warnings(action="ignore"):  # that small blocks shuffle less, as was asked
                    self._passes[number] = get_shuffle("py1e", self.shard_sizes, self.runs, self.seed, number, block)
            return self._passes[number]


def mixture(shares: Sequence[float], start: int, count: int) -> list[tuple[int, int]]:
    """(source, its n-th draw) at `count` places from `start`, for sources with these shares of the rows.

    A source's n-th draw falls due at time (n + 1/2) / share, and draws are taken as they fall due. So every
    stretch of the stream holds each source's share to within a row or two, and any place is found directly.
    """
    margin = 2 * len(shares)
    taken = [int(max(start - margin, 0) * share + 0.5) for share in shares]
    due = sorted(
        ((draw + 0.5) / share, source, draw)
        for source, (share, first) in enumerate(zip(shares, taken, strict=True))
        for draw in range(first, first + int((count + 2 * margin) * share) + 2)
    )
    return [(source, draw) for _, source, draw in due[start - sum(taken) :][:count]]
