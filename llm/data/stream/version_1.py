"""Order version 1, which the runs of release 1 keep. It builds each pass's whole order, at about 10 bytes a sequence.

It is Streaming's `py1e` shuffle, which is why `pyproject.toml` pins Streaming. Nothing here may ever change.
"""

import functools
import warnings
from collections.abc import Callable

import numpy as np

from llm.config.data import DataConfig
from llm.data.stream.ranges import LazyRanges, Span, TokenRanges


class Version1Shuffle:
    """One pass over a source. Like `BlockShuffle`, it takes a sequence from each canonical node in turn."""

    def __init__(
        self,
        shard_sizes: np.ndarray,
        length: int,
        config: DataConfig,
        seed: int,
        pass_index: int,
        all_tokens: Callable[[], TokenRanges],
    ) -> None:
        self.shard_sizes = shard_sizes  # in sequences
        self.length = length
        self.block_size = config.shuffle_block_size
        self.seed = seed
        self.pass_index = pass_index
        self.all_tokens = all_tokens
        self.num_sequences = int(shard_sizes.sum())
        self._num_nodes = min(config.num_canonical_nodes, self.num_sequences)
        # The permutation lists the nodes one after another. Their sizes differ by one at most.
        self._node_offsets = np.arange(self._num_nodes + 1) * self.num_sequences // self._num_nodes
        self._min_node_size = self.num_sequences // self._num_nodes
        self._larger_nodes = np.flatnonzero(np.diff(self._node_offsets) > self._min_node_size)

    @functools.cached_property
    def _permutation(self) -> np.ndarray:
        from streaming.base.shuffle import get_shuffle  # it imports torch, for which newer runs need not wait

        # Streaming warns that small blocks shuffle less well, but the block size is the user's choice.
        with warnings.catch_warnings(action="ignore"):
            return get_shuffle("py1e", self.shard_sizes, self._num_nodes, self.seed, self.pass_index, self.block_size)

    def node_at(self, index: int) -> int:
        index_in_node, node = divmod(index, self._num_nodes)
        if index_in_node == self._min_node_size:  # in the last round, only the larger nodes have a sequence left
            return int(self._larger_nodes[node])
        return node

    def spans_at(self, index: int) -> list[Span]:
        sequence = int(self._permutation[self._node_offsets[self.node_at(index)] + index // self._num_nodes])
        return [(sequence * self.length, (sequence + 1) * self.length)]

    def unread(self, num_read: int) -> list[LazyRanges]:
        num_rounds, num_in_last_round = divmod(num_read, self._num_nodes)
        num_read_in_node = np.full(self._num_nodes, num_rounds)
        for index in range(num_read - num_in_last_round, num_read):
            num_read_in_node[self.node_at(index)] += 1

        is_read = np.zeros(self.num_sequences, np.int8)
        for offset, count in zip(self._node_offsets[:-1], num_read_in_node, strict=True):
            is_read[self._permutation[offset : offset + count]] = 1
        edges = np.flatnonzero(np.diff(is_read, prepend=np.int8(0), append=np.int8(0))) * self.length
        read = TokenRanges(edges[::2], edges[1::2] - edges[::2])
        return [LazyRanges.of(self.all_tokens().without(read))]
