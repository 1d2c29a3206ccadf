"""`TokenRanges`: a selection of a source's tokens, in an order, held as ranges of addresses.

A token's address is `row * row_length + offset in the row`. The end of a short row has addresses that hold no token.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from llm.data.stream.permutation import shuffled_range

Span = tuple[int, int]  # the addresses [start, end)


class TokenRanges:
    """Ranges of addresses laid end to end. An "offset" counts tokens from the start of the first range."""

    def __init__(self, starts: ArrayLike, lengths: ArrayLike) -> None:
        lengths = np.asarray(lengths, np.int64)
        is_used = lengths > 0
        self._starts = np.asarray(starts, np.int64)[is_used]
        self._offsets = np.concatenate([[0], np.cumsum(lengths[is_used])])  # of each range, and of the end
        self.num_tokens = int(self._offsets[-1])

    @classmethod
    def of_spans(cls, spans: Sequence[Span]) -> "TokenRanges":
        return cls([start for start, _ in spans], [end - start for start, end in spans])

    @classmethod
    def concatenate(cls, parts: Sequence["TokenRanges"]) -> "TokenRanges":
        starts = np.concatenate([part._starts for part in parts])
        return cls(starts, np.concatenate([part._lengths for part in parts]))

    @property
    def _lengths(self) -> np.ndarray:
        return np.diff(self._offsets)

    def shuffled(self, seed: int) -> "TokenRanges":
        """Return the same ranges in a random order."""
        order = shuffled_range(len(self._starts), seed)
        return TokenRanges(self._starts[order], self._lengths[order])

    def spans(self, start: int, end: int) -> list[Span]:
        """Return the addresses of the tokens between two offsets. Neighbours in storage share one span."""
        spans: list[Span] = []
        end = min(end, self.num_tokens)
        index = int(self._offsets.searchsorted(start, "right")) - 1
        while start < end:
            address = int(self._starts[index]) + start - int(self._offsets[index])
            length = min(end, int(self._offsets[index + 1])) - start
            if spans and spans[-1][1] == address:
                spans[-1] = (spans[-1][0], address + length)
            else:
                spans.append((address, address + length))
            start += length
            index += 1
        return spans

    def take(self, starts: ArrayLike, ends: ArrayLike) -> "TokenRanges":
        """Return the tokens between each pair of offsets, one stretch after another."""
        is_used = np.less(starts, ends)
        starts = np.asarray(starts, np.int64)[is_used]
        ends = np.asarray(ends, np.int64)[is_used]
        # A stretch gives one piece for each of our ranges that it overlaps.
        first_range = self._offsets.searchsorted(starts, "right") - 1
        num_pieces = self._offsets.searchsorted(ends, "left") - first_range
        stretch = np.repeat(np.arange(len(starts)), num_pieces)
        index_in_stretch = np.arange(len(stretch)) - (np.cumsum(num_pieces) - num_pieces)[stretch]
        range_index = first_range[stretch] + index_in_stretch

        piece_starts = np.maximum(starts[stretch], self._offsets[range_index])
        piece_ends = np.minimum(ends[stretch], self._offsets[range_index + 1])
        addresses = self._starts[range_index] + piece_starts - self._offsets[range_index]
        return TokenRanges(addresses, piece_ends - piece_starts)

    def without(self, other: "TokenRanges") -> "TokenRanges":
        """Return our tokens that are not in `other`, in our order."""
        order = np.argsort(other._starts)
        gap_starts = np.concatenate([[0], np.maximum.accumulate((other._starts + other._lengths)[order])])
        gap_ends = np.concatenate([other._starts[order], [2**62]])
        gaps = TokenRanges(gap_starts, gap_ends - gap_starts)
        return gaps.take(gaps._num_tokens_below(self._starts), gaps._num_tokens_below(self._starts + self._lengths))

    def _num_tokens_below(self, addresses: np.ndarray) -> np.ndarray:
        """For ranges in ascending order: how many of their tokens have a lower address than each of these."""
        index = np.maximum(self._starts.searchsorted(addresses, "right") - 1, 0)
        return self._offsets[index] + np.clip(addresses - self._starts[index], 0, self._lengths[index])


@dataclass(frozen=True)
class LazyRanges:
    """`TokenRanges` that are built only if they are read. Moving a cursor past them needs just their size."""

    num_tokens: int
    build: Callable[[], TokenRanges]

    @classmethod
    def of(cls, ranges: TokenRanges) -> "LazyRanges":
        return cls(ranges.num_tokens, lambda: ranges)

    @functools.cached_property
    def ranges(self) -> TokenRanges:
        return self.build()
