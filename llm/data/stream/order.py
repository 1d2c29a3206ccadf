"""The order of the training data: which tokens stand at each position of a run's endless stream.

The plan (`plan.py`) gives a position's segment. `interleave_sources` says which of the segment's sources fills it, and
that source's `Cursor` says with which tokens. Nothing is replayed: a cursor crosses a whole segment in one move.

The order depends on the seed, the data and the plan, never on the number of ranks. A batch may straddle the end of a
pass, so no sequence is dropped or repeated to make the numbers fit. Stored runs resume in this order, so a change to it
needs a new `ORDER_VERSION`.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from llm.data.stream.cursor import Cursor, Location, Passes
from llm.data.stream.mixture import count_draws, interleave_sources
from llm.data.stream.plan import Segment, Skip, SourceShare, segment_index_at, segment_lengths
from llm.data.stream.planner import has_shards_of
from llm.data.stream.ranges import Span, TokenRanges
from llm.data.stream.source import Source
from llm.seeds import derive_seed


class Slot(NamedTuple):
    """One sequence of a batch."""

    position: int
    source_name: str
    location: Location


class Stream:
    """The sequences at the positions of these segments. It caches, so only one thread may use it at a time."""

    def __init__(self, segments: tuple[Segment, ...], sources: Mapping[str, Source], seed: int) -> None:
        self.segments = segments
        self.sources = sources
        self.seed = seed
        self._cursors: dict[str, Cursor] = {}  # by source, at the start of the segment that was last asked for
        self._segment_of_cursors = -1

    def segment_at(self, position: int) -> Segment:
        return self.segments[segment_index_at(self.segments, position)]

    def batch(self, start: int, end: int) -> list[Slot]:
        """Return the global batch that covers these positions, in the order in which it is divided among the ranks."""
        segment_index = segment_index_at(self.segments, start)
        segment = self.segments[segment_index]
        if segment_index != self._segment_of_cursors:
            self._cursors = {}
            self._segment_of_cursors = segment_index
        slots = []
        draws = interleave_sources(segment.shares, start - segment.position, end - start)
        for position, draw in enumerate(draws, start):
            name = segment.sources[draw.source_index].name
            if name not in self._cursors:
                self._cursors[name] = self._cursor_at(segment_index, name)
            slots.append(Slot(position, name, self._cursors[name].locate(draw.draw_index)))
        # Grouped by canonical node, a machine's sequences come from the same few shards step after step.
        return sorted(slots, key=lambda slot: slot.location.canonical_node)

    def window_fraction(self, start: int) -> float:
        """With `random_window`, all the sequences of the batch at `start` share one offset. This picks it."""
        return (derive_seed(self.seed, "window", start) % 2**53) / 2**53  # 2**53 is a float's precision

    def _cursor_at(self, segment_index: int, name: str) -> Cursor:
        """Return a source's cursor at the start of a segment that reads it.

        Earlier segments that drew nothing from the source play no part, so until its first draw it may change freely.
        """
        segment = self.segments[segment_index]
        cursor = None
        withheld: list[Skip] = []  # since the source's last draw
        for earlier, length in segment_lengths(self.segments, segment.position):
            withheld += earlier.withheld
            num_draws = draws_by_source(earlier, length).get(name, 0)
            if num_draws:
                cursor = self._enter_segment(cursor, earlier, name, withheld).after(num_draws)
                withheld = []
        return self._enter_segment(cursor, segment, name, [*withheld, *segment.withheld])

    def _enter_segment(self, cursor: Cursor | None, segment: Segment, name: str, skips: Sequence[Skip]) -> Cursor:
        """Adapt a source's cursor to a segment. If nothing changes for this source, its order goes on as it is."""
        source = self.sources[name]
        shard_rows = source.split.shard_rows[: _share_of(segment, name).num_shards]
        length = source.addresses_per_sequence(segment.seq_len)
        newly_withheld = [tokens for skip in skips for tokens in self._ruled_out(skip, name)]
        is_unchanged = cursor and cursor.passes.length == length and len(cursor.passes.shard_rows) == len(shard_rows)
        if cursor and is_unchanged and not newly_withheld:
            return cursor

        withheld = dict(cursor.passes.withheld) if cursor else {}
        for pass_index, tokens in newly_withheld:
            withheld[pass_index] = TokenRanges.concatenate([withheld.get(pass_index, TokenRanges([], [])), tokens])
        seed = derive_seed(self.seed, "order", name)
        passes = Passes(shard_rows, source.row_length, length, source.config, seed, segment.order_version, withheld)
        if cursor is None:
            return Cursor.at_start(passes)
        return cursor.reshuffled(passes, derive_seed(seed, "reshuffle", segment.position))

    def _ruled_out(self, skip: Skip, name: str) -> Iterator[tuple[int, TokenRanges]]:
        """Yield a source's tokens that stood at a skip's positions, with the pass that they belonged to."""
        stream = Stream(skip.segments, self.sources, self.seed)
        spans_by_pass: dict[int, list[Span]] = collections.defaultdict(list)
        for index, (segment, length) in enumerate(segment_lengths(skip.segments, skip.end)):
            first_draw = draws_by_source(segment, min(max(skip.start - segment.position, 0), length)).get(name, 0)
            draw_indices = range(first_draw, draws_by_source(segment, length).get(name, 0))
            # A source that has been replaced since no longer holds those tokens.
            if not draw_indices or not has_shards_of(self.sources, _share_of(segment, name)):
                continue
            cursor = stream._cursor_at(index, name)
            for draw_index in draw_indices:
                location = cursor.locate(draw_index)
                spans_by_pass[location.pass_index] += location.spans
        for pass_index, spans in spans_by_pass.items():
            yield pass_index, TokenRanges.of_spans(spans)


def draws_by_source(segment: Segment, num_positions: int) -> dict[str, int]:
    """How many of a segment's first positions each of its sources fills."""
    counts = count_draws(segment.shares, num_positions)
    return {source.name: count for source, count in zip(segment.sources, counts, strict=True)}


def _share_of(segment: Segment, name: str) -> SourceShare:
    return next(source for source in segment.sources if source.name == name)
