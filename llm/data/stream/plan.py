"""`StreamPlan`: the stored record from which the sequences of any step are computed.

A run's sequences form one endless stream, and a position is an index into it. Segments say what stands at each
position, and strides say which positions each step takes. The record grows with the stages, the rollbacks and the times
that a source grew, never with the steps. Its field names are part of the stored format.
"""

import bisect
import math
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter, ValidationError

from llm.errors import Corrupt, UserError, check_version

PLAN_VERSION = 1
ORDER_VERSION = 2


@dataclass(frozen=True)
class SourceShare:
    """A source's part in a segment, and the shards that the source had at the time."""

    name: str
    share: float  # of the segment's sequences
    num_shards: int
    fingerprint: str  # of those shards


@dataclass(frozen=True)
class Segment:
    """A stretch of the stream with one sequence length and one mixture. It lasts until the next segment begins."""

    position: int
    seq_len: int
    sources: tuple[SourceShare, ...]  # those that are read
    sequences_per_epoch: int
    order_version: int = ORDER_VERSION
    withheld: tuple["Skip", ...] = ()  # skips that the stream no longer leads to; from here on it avoids their tokens

    @property
    def shares(self) -> list[float]:
        return [source.share for source in self.sources]

    def has_data_of(self, other: "Segment") -> bool:
        """Whether the two have the same length, shards and mixture. Version 1 rounded its shares in another way."""
        others = {source.name: source for source in other.sources}
        if self.seq_len != other.seq_len or {source.name for source in self.sources} != set(others):
            return False
        return all(
            source.fingerprint == others[source.name].fingerprint
            and math.isclose(source.share, others[source.name].share, rel_tol=1e-12)
            for source in self.sources
        )


@dataclass(frozen=True)
class Skip:
    """The positions [start, end) that a rollback ruled out, and the segments that gave them their meaning then."""

    start: int
    end: int
    segments: tuple[Segment, ...]


@dataclass(frozen=True)
class Stride:
    """From `step` on, each step takes the next `batch_size` positions. It lasts until the next stride begins."""

    step: int  # the number of steps before it
    position: int
    batch_size: int

    def position_at(self, step: int) -> int:
        return self.position + (step - self.step) * self.batch_size


@dataclass(frozen=True)
class StreamPlan:
    """The stream as it has been trained on so far, and as it will go on unless the config or the data changes."""

    segments: tuple[Segment, ...]
    strides: tuple[Stride, ...]
    skips: tuple[Skip, ...]  # those that lay ahead when the plan was made

    def span_at(self, step: int) -> tuple[int, int]:
        """The positions [start, end) of the batch that is trained on once `step` steps are done."""
        index = bisect.bisect_right(self.strides, step, key=lambda stride: stride.step) - 1
        if index < 0:
            raise UserError(
                f"This run was branched by release 1, and does not record the batches up to step "
                f"{self.strides[0].step}. Ask the run that it was branched from."
            )
        stride = self.strides[index]
        return stride.position_at(step), stride.position_at(step + 1)

    def step_at(self, position: int) -> int:
        """The number of steps before the one that takes `position`, or that is the first after it if it is skipped."""
        index = max(bisect.bisect_right(self.strides, position, key=lambda stride: stride.position) - 1, 0)
        stride = self.strides[index]
        step = stride.step + max(position - stride.position, 0) // stride.batch_size
        return min([step, *(later.step for later in self.strides[index + 1 :])])

    def epochs_at(self, position: int) -> float:
        """The epochs before `position`. Each segment counts by its own data, so sources that lie ahead play no part."""
        epochs = 0.0
        for segment, length in segment_lengths(self.segments, position):
            epochs += length / segment.sequences_per_epoch
        return epochs

    def skip(self, start: int, end: int) -> Skip:
        """The skip that rules out what stands at these positions now."""
        return Skip(start, end, tuple(segment for segment in self.segments if segment.position < end))

    def to_json(self) -> dict[str, Any]:
        return {"version": PLAN_VERSION, **_ADAPTER.dump_python(self, mode="json")}

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> "StreamPlan":
        check_version("The record of the data's order", record.get("version"), PLAN_VERSION)
        try:
            plan = _ADAPTER.validate_python(record)
        except ValidationError:
            raise Corrupt("the record of the data's order is damaged") from None
        for segment in plan.segments:
            check_version("The data's order", segment.order_version, ORDER_VERSION)
        return plan


_ADAPTER = TypeAdapter(StreamPlan)


def segment_index_at(segments: tuple[Segment, ...], position: int) -> int:
    return bisect.bisect_right(segments, position, key=lambda segment: segment.position) - 1


def segment_lengths(segments: tuple[Segment, ...], end: int) -> list[tuple[Segment, int]]:
    """Each segment that begins before the position `end`, with its number of positions before `end`."""
    begun = [segment for segment in segments if segment.position < end]
    ends = [*(segment.position for segment in begun[1:]), end]
    return [(segment, segment_end - segment.position) for segment, segment_end in zip(begun, ends, strict=False)]
