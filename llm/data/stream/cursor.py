"""`Cursor`: how far one source has been read, and which of its sequences come next.

A pass reads each of the source's tokens once. It starts as one shuffle of them all. When the sequence length changes
or the source grows, the tokens that the pass has not read yet are cut and shuffled anew.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from llm.config.data import DataConfig
from llm.data.stream.ranges import LazyRanges, Span, TokenRanges
from llm.data.stream.shuffle import BlockShuffle, Shuffle
from llm.data.stream.version_1 import Version1Shuffle
from llm.seeds import derive_seed


@dataclass(frozen=True, eq=False)
class Passes:
    """The shuffle of each whole pass over a source, while its shards and the sequence length stay the same."""

    shard_rows: np.ndarray
    row_length: int
    length: int  # the number of addresses that one sequence takes
    config: DataConfig
    seed: int
    version: int
    withheld: Mapping[int, TokenRanges]  # by pass: tokens that a rollback has ruled out
    _cache: dict[int, Shuffle] = field(default_factory=dict, init=False)

    @functools.cached_property
    def num_tokens(self) -> int:
        """The number of addresses, with the ends of short rows."""
        return int(self.shard_rows.sum()) * self.row_length

    @property
    def num_sequences(self) -> int:
        """In a pass from which nothing is withheld."""
        return -(-self.num_tokens // self.length)

    def whole_pass(self, pass_index: int) -> Shuffle:
        """The adjacent passes stay cached, for batches that straddle two."""
        if pass_index not in self._cache:
            for cached_pass in list(self._cache):
                if abs(cached_pass - pass_index) > 1:
                    del self._cache[cached_pass]
            self._cache[pass_index] = self._shuffle_pass(pass_index)
        return self._cache[pass_index]

    def _shuffle_pass(self, pass_index: int) -> Shuffle:
        seed = derive_seed(self.seed, "pass", pass_index)
        tokens = LazyRanges(self.num_tokens, lambda: self.mixed(self.shards_from(0), seed))
        if self.version == 1 and self.config.shuffle:
            shard_sizes = self.shard_rows * (self.row_length // self.length)
            return Version1Shuffle(shard_sizes, self.length, self.config, self.seed, pass_index, tokens.build)
        return self.shuffle(self.without_withheld(tokens, pass_index), seed)

    def shards_from(self, first_shard: int) -> TokenRanges:
        """A range for each shard, from this one on."""
        sizes = self.shard_rows * self.row_length
        starts = np.cumsum(sizes) - sizes
        return TokenRanges(starts[first_shard:], sizes[first_shard:])

    def mixed(self, shards: TokenRanges, seed: int) -> TokenRanges:
        return shards.shuffled(derive_seed(seed, "shards")) if self.config.shuffle else shards

    def without_withheld(self, tokens: LazyRanges, pass_index: int) -> LazyRanges:
        if pass_index not in self.withheld:
            return tokens
        return LazyRanges.of(tokens.ranges.without(self.withheld[pass_index]))

    def shuffle(self, tokens: LazyRanges, seed: int) -> Shuffle:
        if not self.config.shuffle:
            return BlockShuffle(tokens, self.length, num_nodes=1, block_size=1, seed=seed)
        # A block of joined rows has fewer sequences, so that it takes no more shards than one of single rows.
        block_size = max(self.config.shuffle_block_size * min(self.row_length, self.length) // self.length, 1)
        return BlockShuffle(tokens, self.length, self.config.num_canonical_nodes, block_size, seed)


class Location(NamedTuple):
    """Where a source's draw falls: in which pass, and at which index of the first of that pass's remaining shuffles."""

    pass_index: int
    shuffles: tuple[Shuffle, ...]
    index_in_shuffle: int

    @property
    def canonical_node(self) -> int:
        return self.shuffles[0].node_at(self.index_in_shuffle)

    @property
    def spans(self) -> list[Span]:
        """The addresses of the sequence's tokens."""
        return self.shuffles[0].spans_at(self.index_in_shuffle)


@dataclass(frozen=True)
class Cursor:
    """A place in a source. It never changes; moving on gives a new one."""

    passes: Passes
    pass_index: int
    shuffles: tuple[Shuffle, ...]  # what is left of this pass, in the order in which it is read
    num_read: int  # sequences of the first shuffle

    @classmethod
    def at_start(cls, passes: Passes) -> "Cursor":
        return cls(passes, pass_index=0, shuffles=(passes.whole_pass(0),), num_read=0)

    def locate(self, draw_index: int) -> Location:
        """Find the sequence that comes after `draw_index` others, counted from this cursor."""
        pass_index = self.pass_index
        shuffles = self.shuffles
        index = self.num_read + draw_index
        while not shuffles or index >= shuffles[0].num_sequences:
            if shuffles:
                index -= shuffles[0].num_sequences
                shuffles = shuffles[1:]
                continue
            pass_index += 1
            if pass_index > max(self.passes.withheld, default=-1):  # from here on, all passes are equally long
                num_whole_passes, index = divmod(index, self.passes.num_sequences)
                pass_index += num_whole_passes
            shuffles = (self.passes.whole_pass(pass_index),)
        return Location(pass_index, shuffles, index)

    def after(self, num_draws: int) -> "Cursor":
        """Move on by one or more sequences. A pass is not left before a draw needs the next, so it can still grow."""
        last = self.locate(num_draws - 1)
        return Cursor(self.passes, last.pass_index, last.shuffles, num_read=last.index_in_shuffle + 1)

    def reshuffled(self, passes: Passes, seed: int) -> "Cursor":
        """Go on with another length, more shards or more withheld tokens."""
        groups = []
        for number, shuffle in enumerate(self.shuffles):
            groups += shuffle.unread(self.num_read if number == 0 else 0)

        new_shards = passes.shards_from(len(self.passes.shard_rows))
        if new_shards.num_tokens:
            # In the first pass, new shards are mixed into the unread ones. In a later pass they come before all else.
            if self.pass_index == 0 and groups:
                new_shards = TokenRanges.concatenate([groups.pop(0).ranges, new_shards])
            groups.insert(0, LazyRanges.of(passes.mixed(new_shards, seed)))

        shuffles = []
        for number, group in enumerate(groups):
            tokens = passes.without_withheld(group, self.pass_index)
            if tokens.num_tokens:
                shuffles.append(passes.shuffle(tokens, derive_seed(seed, number)))
        return Cursor(passes, self.pass_index, tuple(shuffles), num_read=0)
