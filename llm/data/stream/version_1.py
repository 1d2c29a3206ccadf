"""Order version 1, which the runs of release 1 keep. It builds each pass's whole order, at about 10 bytes a sequence.

It is Streaming's `py1e` shuffle, computed here because importing Streaming imports torch. It draws from numpy's
generator in the same order as Streaming does, and a test holds the two equal. Nothing here may ever change.
"""

import functools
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
        return py1e_permutation(self.shard_sizes, self._num_nodes, self.seed, self.pass_index, self.block_size)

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


def py1e_permutation(
    shard_sizes: np.ndarray, num_nodes: int, seed: int, pass_index: int, block_size: int
) -> np.ndarray:
    """Return the numbers of all sequences in shuffled order, one canonical node after another."""
    ends = np.cumsum(shard_sizes)
    shards = list(zip((ends - shard_sizes).tolist(), ends.tolist(), strict=True))
    np.random.default_rng(seed).shuffle(shards)
    nodes = _deal_shards(shards, num_nodes)

    generator = np.random.default_rng(seed + pass_index)
    for node_shards in nodes:
        generator.shuffle(node_shards)
    permutation = np.empty(int(ends[-1]), np.int64)
    offset = 0
    for node_shards in nodes:
        sequences = _shuffle_node(node_shards, block_size, generator)
        permutation[offset : offset + len(sequences)] = sequences
        offset += len(sequences)
    return permutation


def _deal_shards(shards: list[tuple[int, int]], num_nodes: int) -> list[list[tuple[int, int]]]:
    """Divide ranges of sequences evenly among the nodes, cutting a range where a node is full."""
    total = sum(end - start for start, end in shards)
    nodes: list[list[tuple[int, int]]] = [[] for _ in range(num_nodes)]
    node = 0
    num_dealt = 0
    for start, end in shards:
        while (room := total * (node + 1) // num_nodes - num_dealt) < end - start:
            if room:
                nodes[node].append((start, start + room))
            start += room
            num_dealt += room
            node += 1
        nodes[node].append((start, end))
        num_dealt += end - start
    return nodes


def _shuffle_node(shards: list[tuple[int, int]], block_size: int, generator: np.random.Generator) -> np.ndarray:
    """Shuffle each shard, then move each sequence by a random distance, so that a shard spreads over about a block."""
    sequences = np.concatenate([start + generator.permutation(end - start) for start, end in shards])
    sort_keys = np.arange(len(sequences), dtype=np.float64)
    offset = 0
    for start, end in shards:
        size = end - start
        spread = generator.integers(int(0.75 * block_size), int(1.25 * block_size))
        reach = max((spread - size) / 2, 0)
        num_after = len(sequences) - offset - size
        sort_keys[offset : offset + size] += generator.uniform(-min(reach, offset), min(reach, num_after), size)
        offset += size
    return sequences[np.argsort(sort_keys)]
