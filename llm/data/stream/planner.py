"""Plans the stream's future from the stages, the sources as they are now, and the rollbacks. The past is kept.

A rollback rules out a range of positions. While the stream is the same up to that range, it jumps over it, even if the
range lay partly in another stage. If the stream changes before it gets there, those positions would mean other rows.
Then the tokens that stood at them are withheld from their sources instead.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from llm.data.stream.plan import Segment, Skip, SourceShare, StreamPlan, Stride
from llm.data.stream.source import Source, sequence_shares, sequences_per_epoch
from llm.schedule import Stage

EMPTY_PLAN = StreamPlan(segments=(), strides=(), skips=())


def plan_stream(
    past: StreamPlan,
    step: int,
    position: int,
    stages: Sequence[Stage],
    sources: Mapping[str, Source],
    skips: Sequence[Skip] = (),
) -> StreamPlan:
    """Keep `past` up to `step`, whose last batch ended at `position`, and plan all that follows."""
    planner = _Planner(past, step, position, sources, skips)
    skips_ahead = tuple(planner.skips)
    for stage, next_stage in zip(stages, [*stages[1:], None], strict=True):
        planner.plan_stage(stage, end_step=None if next_stage is None else next_stage.start_step)
    return StreamPlan(tuple(planner.segments), tuple(planner.strides), skips_ahead)


def has_shards_of(sources: Mapping[str, Source], share: SourceShare) -> bool:
    """Whether a source still starts with the shards that it had in a segment."""
    return share.name in sources and sources[share.name].split.has_fingerprint(share.fingerprint, share.num_shards)


class _Planner:
    """Walks through the run from one step at which something changes to the next."""

    def __init__(
        self, past: StreamPlan, step: int, position: int, sources: Mapping[str, Source], skips: Sequence[Skip]
    ) -> None:
        self.step = step
        self.position = position
        self.sources = sources
        # A run of release 1 keeps its order even if it is back at step 0.
        self.segments = [each for each in past.segments if each.position < position or each.order_version == 1]
        self.strides = [stride for stride in past.strides if stride.step < step]
        self.skips = list(dict.fromkeys([*past.skips, *skips]))  # those that are yet to be dealt with
        self._drop_finished_skips()

    def plan_stage(self, stage: Stage, end_step: int | None) -> None:
        batch_size = stage.global_batch_size
        while end_step is None or self.step < end_step:
            self._jump_over_skips()
            self._begin_segment_if_needed(stage)
            self._begin_stride_if_needed(batch_size)

            steps_to_changes = [(self._next_change(skip) - self.position) // batch_size for skip in self.skips]
            if end_step is not None:
                steps_to_changes.append(end_step - self.step)
            if not steps_to_changes:
                return
            self.step += min(steps_to_changes)
            self.position += min(steps_to_changes) * batch_size

    def _drop_finished_skips(self) -> None:
        withheld = [skip for segment in self.segments for skip in segment.withheld]
        self.skips = [skip for skip in self.skips if skip.end > self.position and skip not in withheld]

    def _jump_over_skips(self) -> None:
        """The skipped positions keep the segments that they had, so that the cursors pass exactly the same tokens."""
        while skip := next(filter(self._can_jump, self.skips), None):
            self.segments = list(skip.segments)
            self.position = skip.end
            self._drop_finished_skips()

    def _can_jump(self, skip: Skip) -> bool:
        if skip.start > self.position:
            return False
        before = [segment for segment in skip.segments if segment.position < self.position]
        if before != [segment for segment in self.segments if segment.position < self.position]:
            return False
        within = skip.segments[max(len(before) - 1, 0) :]
        return all(has_shards_of(self.sources, share) for segment in within for share in segment.sources)

    def _begin_segment_if_needed(self, stage: Stage) -> None:
        segment = self._segment_for(stage)
        if not self.segments or not self.segments[-1].has_data_of(segment):
            self._begin_segment(segment)
        # Withholding changes the stream, after which it may no longer lead to the other skips either.
        while missed := [skip for skip in self.skips if not self._leads_to(skip, stage.global_batch_size)]:
            segment = dataclasses.replace(segment, withheld=(*segment.withheld, missed[0]))
            self._begin_segment(segment)
            self._drop_finished_skips()

    def _segment_for(self, stage: Stage) -> Segment:
        shares = []
        for name, share in sequence_shares(self.sources, stage).items():
            source = self.sources[name]
            shares.append(SourceShare(name, float(share), source.num_shards, source.fingerprint))
        return Segment(self.position, stage.seq_len, tuple(shares), sequences_per_epoch(self.sources, stage))

    def _begin_segment(self, segment: Segment) -> None:
        self.segments = [*(earlier for earlier in self.segments if earlier.position < segment.position), segment]

    def _leads_to(self, skip: Skip, batch_size: int) -> bool:
        """Whether the stream, to the end of the next batch, is the one in which the skip was recorded."""
        segments_so_far = [segment for segment in skip.segments if segment.position <= self.position]
        return segments_so_far == self.segments and self._next_change(skip) >= self.position + batch_size

    def _next_change(self, skip: Skip) -> int:
        """The position at which the skip begins or, if that is sooner, its stream's next segment."""
        return min([skip.start, *(segment.position for segment in skip.segments if segment.position > self.position)])

    def _begin_stride_if_needed(self, batch_size: int) -> None:
        if self.strides:
            last = self.strides[-1]
            if last.batch_size == batch_size and last.position_at(self.step) == self.position:
                return
        self.strides.append(Stride(self.step, self.position, batch_size))
