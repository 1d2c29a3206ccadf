"""The order of the training data: which sequence stands at each position of a run's endless stream.

A source is one data set of the mixture. `interleave_sources` says which source fills a position, and that source's
`SourceOrder` says with which of its sequences. `TrainLoader` in loader.py calls the two for each batch.

The order depends on the seed and the data, never on the number of ranks. Each source is shuffled anew for each pass
over it. A batch may straddle the end of a pass, so no sequence is dropped or repeated to make the numbers fit. Stored
runs resume in this order, so it must never change.
"""

import threading
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from streaming.base.shuffle import get_shuffle

from llm.config.data import DataConfig


class Draw(NamedTuple):
    """One position of the stream: the source that fills it, and how many positions that source has filled before."""

    source_index: int
    draw_index: int


class ShuffledSequence(NamedTuple):
    """A sequence of one source, and the canonical node that the shuffle gave it to."""

    sequence_index: int
    canonical_node: int


class SourceOrder:
    """The shuffled order of one source.

    Streaming's `py1e` shuffle deals the shards out to a fixed number of "canonical nodes", and shuffles within each.
    These are groups of shards, whose number does not depend on the machines. We take one sequence from each in turn.
    """

    def __init__(self, shard_sizes: np.ndarray, config: DataConfig, seed: int) -> None:
        self.shard_sizes = shard_sizes  # in sequences
        self.config = config
        self.seed = seed
        self.num_sequences = int(shard_sizes.sum())
        self.num_nodes = min(config.num_canonical_nodes, self.num_sequences)
        # A pass's permutation lists the nodes one after another. Their sizes differ by one at most.
        self._node_offsets = np.arange(self.num_nodes + 1) * self.num_sequences // self.num_nodes
        self._min_node_size = self.num_sequences // self.num_nodes
        self._larger_nodes = np.flatnonzero(np.diff(self._node_offsets) > self._min_node_size)
        self._permutations: dict[int, np.ndarray] = {}  # by pass
        self._lock = threading.Lock()

    def sequence_at(self, draw_index: int) -> ShuffledSequence:
        """Return the sequence that this source gives at its n-th draw, counted over all passes."""
        pass_index, index_in_pass = divmod(draw_index, self.num_sequences)
        if not self.config.shuffle:
            return ShuffledSequence(index_in_pass, canonical_node=0)
        index_in_node, node = divmod(index_in_pass, self.num_nodes)
        if index_in_node == self._min_node_size:  # in the last round, only the larger nodes have a sequence left
            node = int(self._larger_nodes[node])
        permutation = self._permutation(pass_index)
        return ShuffledSequence(int(permutation[self._node_offsets[node] + index_in_node]), node)

    def _permutation(self, pass_index: int) -> np.ndarray:
        """Return one pass's shuffle. Those of the adjacent passes stay cached, for batches that straddle two."""
        with self._lock:
            if pass_index not in self._permutations:
                for cached_pass in list(self._permutations):
                    if abs(cached_pass - pass_index) > 1:
                        del self._permutations[cached_pass]
                # Streaming warns that small blocks shuffle less well, but the block size is the user's choice.
                with warnings.catch_warnings(action="ignore"):
                    self._permutations[pass_index] = get_shuffle(
                        "py1e", self.shard_sizes, self.num_nodes, self.seed, pass_index, self.config.shuffle_block_size
                    )
            return self._permutations[pass_index]


def interleave_sources(shares: Sequence[float], start: int, count: int) -> list[Draw]:
    """Return the draws at `count` positions from `start`. `shares`, the sources' fractions of all draws, sum to 1.

    A source's n-th draw is due at time (n + 1/2) / share, and draws are taken as they come due. So every stretch of
    the stream holds each source's share to within a sequence or two, and a position is found without replaying the
    stream up to it.
    """
    # A draw's position is near its due time but not equal to it, so a margin is scheduled on both sides.
    margin = 2 * len(shares)
    window_start = max(start - margin, 0)
    window_length = count + 2 * margin

    num_draws_before_window = 0
    schedule = []
    for source_index, share in enumerate(shares):
        first_draw = int(window_start * share + 0.5)
        num_draws = int(window_length * share) + 2
        num_draws_before_window += first_draw
        for draw_index in range(first_draw, first_draw + num_draws):
            due_time = (draw_index + 0.5) / share
            schedule.append((due_time, Draw(source_index, draw_index)))
    schedule.sort()

    offset = start - num_draws_before_window
    return [draw for _, draw in schedule[offset : offset + count]]
