"""The shuffle of order version 2, which finds the sequence at any index without building the whole order."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from llm.data.stream.permutation import hash_integers, permute, shuffled_range
from llm.data.stream.ranges import LazyRanges, Span, TokenRanges
from llm.seeds import derive_seed

_CHUNK_SIZE = 1024  # how many indices are permuted in one call to numpy


class Shuffle(Protocol):
    """Some of a source's tokens, cut into sequences and put into an order."""

    num_sequences: int

    def node_at(self, index: int) -> int:
        """The canonical node of the sequence at `index` in the order."""

    def spans_at(self, index: int) -> list[Span]:
        """The addresses of that sequence's tokens."""

    def unread(self, num_read: int) -> list[LazyRanges]:
        """The tokens that remain after the first `num_read` sequences, in groups that are to be read in turn."""


class BlockShuffle:
    """Cuts `tokens` into sequences of `length`, and shuffles them in blocks, so that few shards are in use at a time.

    The sequences are divided among the canonical nodes, each of which gets a run of consecutive ones. The order takes
    one sequence from each node in turn. A node works through its run in blocks, and each block is permuted. If the
    tokens do not fill the last sequence, that short one comes at the very end.
    """

    def __init__(self, tokens: LazyRanges, length: int, num_nodes: int, block_size: int, seed: int) -> None:
        self.tokens = tokens
        self.length = length
        self.block_size = block_size
        self.seed = seed
        self.num_sequences = -(-tokens.num_tokens // length)
        self._num_full = tokens.num_tokens // length
        self._num_nodes = max(min(num_nodes, self._num_full), 1)

        base_size, num_larger = divmod(self._num_full, self._num_nodes)
        self._node_sizes = base_size + (np.arange(self._num_nodes) < num_larger)
        # Which node gets which run is shuffled too, or a small data set would have the same order in every pass.
        nodes_by_run = shuffled_range(self._num_nodes, derive_seed(seed, "runs"))
        run_sizes = self._node_sizes[nodes_by_run]
        self._node_starts = np.empty_like(run_sizes)
        self._node_starts[nodes_by_run] = np.cumsum(run_sizes) - run_sizes
        self._chunks: dict[int, list[int]] = {}

    def node_at(self, index: int) -> int:
        return index % self._num_nodes

    def spans_at(self, index: int) -> list[Span]:
        sequence = index
        if index < self._num_full:
            chunk_index, index_in_chunk = divmod(index, _CHUNK_SIZE)
            sequence = self._chunk(chunk_index)[index_in_chunk]
        return self.tokens.ranges.spans(sequence * self.length, (sequence + 1) * self.length)

    def _chunk(self, chunk_index: int) -> list[int]:
        """The numbers of the sequences at a stretch of indices. The latest stretch is cached."""
        chunk = self._chunks.get(chunk_index)
        if chunk is None:
            indices = np.arange(chunk_index * _CHUNK_SIZE, min((chunk_index + 1) * _CHUNK_SIZE, self._num_full))
            index_in_node, node = np.divmod(indices, self._num_nodes)
            block, index_in_block = np.divmod(index_in_node, self.block_size)
            block_start = block * self.block_size
            block_size = np.minimum(self.block_size, self._node_sizes[node] - block_start)
            permuted = permute(index_in_block, block_size, self._block_keys(node, block))
            chunk = (self._node_starts[node] + block_start + permuted).tolist()
            self._chunks = {chunk_index: chunk}
        return chunk

    def _block_keys(self, node: np.ndarray, block: np.ndarray) -> np.ndarray:
        return hash_integers(block * self._num_nodes + node, self.seed)

    def unread(self, num_read: int) -> list[LazyRanges]:
        """First the blocks that have not been opened, whose text runs on, and then what is left of the open ones."""
        if num_read == 0:
            return [self.tokens]
        if num_read == self.num_sequences:
            return []
        ranges = self.tokens.ranges
        nodes = np.arange(self._num_nodes)
        num_read_in_node = num_read // self._num_nodes + (nodes < num_read % self._num_nodes)
        block, num_read_in_block = np.divmod(num_read_in_node, self.block_size)
        # A node that stands between two blocks has an open block of size 0.
        open_start = self._node_starts + block * self.block_size
        node_end = self._node_starts + self._node_sizes
        open_end = np.minimum(open_start + self.block_size * (num_read_in_block > 0), node_end)

        open_blocks = []
        for node, key in enumerate(self._block_keys(nodes, block).tolist()):
            block_ranges = ranges.take([open_start[node] * self.length], [open_end[node] * self.length])
            open_blocks.append(_OpenBlock(block_ranges, self.length, int(num_read_in_block[node]), key))
        unopened = ranges.take(open_end * self.length, node_end * self.length)
        short_sequence = ranges.take([self._num_full * self.length], [ranges.num_tokens])
        if unopened.num_tokens == 0:
            return [_leftovers(open_blocks, short_sequence)]
        unopened = TokenRanges.concatenate([unopened, short_sequence])
        return [LazyRanges.of(unopened), _leftovers(open_blocks, TokenRanges([], []))]


class _OpenBlock(NamedTuple):
    """A block of which the first `num_read` sequences, in shuffled order, have been read."""

    ranges: TokenRanges
    length: int
    num_read: int
    key: int

    def unread(self) -> TokenRanges:
        """The other sequences, in stored order, so that neighbours of which neither was read are joined again."""
        size = self.ranges.num_tokens // self.length
        sequences = np.sort(permute(np.arange(self.num_read, size), size, self.key))
        return self.ranges.take(sequences * self.length, (sequences + 1) * self.length)


def _leftovers(blocks: Sequence[_OpenBlock], ending: TokenRanges) -> LazyRanges:
    num_tokens = sum(block.ranges.num_tokens - block.num_read * block.length for block in blocks) + ending.num_tokens
    return LazyRanges(num_tokens, lambda: TokenRanges.concatenate([*(block.unread() for block in blocks), ending]))
