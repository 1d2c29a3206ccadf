"""The data loaders, which give one rank its share of each training or validation batch."""

import collections
import functools
import itertools
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch

from llm.batch import Batch, add_empty_sequences
from llm.config.data import DataConfig
from llm.data.dataset import Split
from llm.data.stream.collator import Collator
from llm.data.stream.order import Stream
from llm.data.stream.plan import StreamPlan
from llm.data.stream.planner import EMPTY_PLAN, plan_stream
from llm.data.stream.ranges import Span
from llm.data.stream.sample import Sample
from llm.data.stream.shards import ShardReader
from llm.data.stream.source import Source
from llm.schedule import Schedule, Stage
from llm.shares import BatchShares

T = TypeVar("T")

LOOK_AHEAD_STEPS = 64  # shards are fetched this many steps before their batch is made, itself `data.prefetch` ahead
_STEPS_BETWEEN_FETCHES = 8
_EMPTY_SAMPLE = Sample(token_ids=np.empty(0, np.int64), labels=None)


@dataclass(frozen=True)
class BatchPipeline:
    """The steps that one rank's loaders share: take the rank's share, collate, prepare, pin, and prefetch."""

    config: DataConfig
    collators: Mapping[int, Collator]  # by sequence length
    reader: ShardReader
    prepare_batch: Callable[[Batch], Batch]  # the objective's, which adds the targets
    data_parallel_rank: int
    data_parallel_size: int
    device: torch.device

    def local_share(self, global_batch: Sequence[T]) -> Sequence[T]:
        """Return this rank's slice of a list with one item for each sequence of the global batch."""
        shares = BatchShares(len(global_batch), self.data_parallel_size)
        return global_batch[shares.of_rank(self.data_parallel_rank)]

    def prepare_and_pin(self, batch: Batch, global_batch_size: int, microbatch_size: int = 1) -> Batch:
        """Let the objective prepare a collated batch, and for a GPU move its tensors to pinned memory.

        If the ranks' shares are unequal, it is filled up to whole microbatches, as many as on every other rank.
        """
        batch = self.prepare_batch(batch)
        shares = BatchShares(global_batch_size, self.data_parallel_size)
        if not shares.are_equal:
            batch = add_empty_sequences(batch, shares.padded_size(microbatch_size), self.data_parallel_size)
        if self.device.type != "cuda":
            return batch
        pinned_batch = dict(batch)
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on the first GPU
            for key, value in batch.items():
                if isinstance(value, torch.Tensor):
                    pinned_batch[key] = value.pin_memory()
        return cast(Batch, pinned_batch)

    def prefetch(self, batch_at: Callable[[T], Batch], starts: Iterable[T]) -> Iterator[Batch]:
        """Yield `batch_at(start)` for each start, in order, making the next batches in the background.

        The workers are threads, because a signal to the process group would kill worker processes.
        """
        if self.config.num_workers == 0:
            for start in starts:
                yield batch_at(start)
            return

        pool = ThreadPoolExecutor(self.config.num_workers, thread_name_prefix="loader")
        pending: collections.deque[Future[Batch]] = collections.deque()
        remaining_starts = iter(starts)
        try:
            while True:
                num_free_slots = self.config.prefetch - len(pending)
                for start in itertools.islice(remaining_starts, num_free_slots):
                    pending.append(pool.submit(batch_at, start))
                if not pending:
                    return
                yield pending.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class _LocalSequence(NamedTuple):
    """A sequence of this rank's share of a batch."""

    position: int
    source_name: str
    spans: list[Span]


class _LookAhead:
    """Works out this rank's sequences well before they are read, and has their shards fetched. It is thread-safe."""

    def __init__(self, plan: StreamPlan, stream: Stream, pipeline: BatchPipeline, total_steps: int) -> None:
        self.plan = plan
        self.stream = stream
        self.pipeline = pipeline
        self.total_steps = total_steps
        self._lock = threading.Lock()
        self._sequences: dict[int, list[_LocalSequence]] = {}  # by step
        self._rows: dict[int, dict[str, list[int]]] = {}  # by step, then by source
        self._next_fetch = 0  # the step at which the window moves on

    def sequences_at(self, step: int) -> list[_LocalSequence]:
        with self._lock:
            if step >= self._next_fetch or step not in self._sequences:
                self._fetch_from(step)
            return self._sequences[step]

    def _fetch_from(self, step: int) -> None:
        first_step = max(step - self.pipeline.config.num_workers + 1, 0)  # other threads may be at earlier steps
        self._next_fetch = step + _STEPS_BETWEEN_FETCHES
        window = range(first_step, max(min(self._next_fetch + LOOK_AHEAD_STEPS, self.total_steps), step + 1))
        self._sequences = {each: sequences for each, sequences in self._sequences.items() if each in window}
        self._rows = {each: rows for each, rows in self._rows.items() if each in window}
        for each in range(step, window.stop):
            if each not in self._sequences:
                self._add(each)

        # Two sources may be the same split, and a call replaces the one before it for that split.
        sources = self.stream.sources
        rows_by_split: dict[Split, list[int]] = {source.split: [] for source in sources.values()}
        for each in sorted(self._rows):
            for name, rows in self._rows[each].items():
                rows_by_split[sources[name].split] += rows
        for split, rows in rows_by_split.items():
            self.pipeline.reader.fetch_ahead(split, rows)

    def _add(self, step: int) -> None:
        slots = self.pipeline.local_share(self.stream.batch(*self.plan.span_at(step)))
        self._sequences[step] = [_LocalSequence(slot.position, slot.source_name, slot.location.spans) for slot in slots]
        self._rows[step] = collections.defaultdict(list)
        for _, name, spans in self._sequences[step]:
            self._rows[step][name] += [piece.row for piece in self.stream.sources[name].pieces(spans)]


class TrainLoader:
    """Training batches, taken from one endless stream that mixes the sources (see `order.py`).

    Its whole state is a step and the plan of that stream. One iteration is one epoch.
    """

    def __init__(self, sources: dict[str, Source], pipeline: BatchPipeline, schedule: Schedule, seed: int) -> None:
        self.sources = sources
        self.pipeline = pipeline
        self.schedule = schedule
        self.seed = seed
        self.microbatch_sizes = (1,) * len(schedule.stages)  # for each stage; the trainer sets them before it starts
        self._batches: Iterator[Batch] | None = None
        self.seek(plan_stream(EMPTY_PLAN, 0, 0, schedule.stages, sources), step=0, position=0)

    @property
    def epoch(self) -> int:
        return int(self.plan.epochs_at(self.position))

    @property
    def sequences_in_epoch(self) -> int:
        """How far into the current epoch the position is."""
        sequences_per_epoch = self._look_ahead.stream.segment_at(self.position).sequences_per_epoch
        return round(self.plan.epochs_at(self.position) % 1 * sequences_per_epoch)

    def seek(self, plan: StreamPlan, step: int, position: int) -> None:
        """Continue with this plan after `step` steps, the last of which ended at `position`."""
        self.close()
        self.plan = plan
        self.step = step  # the batches yielded so far, in the whole run
        self.position = position  # just after the last batch that was yielded, however many are prefetched
        stream = Stream(plan.segments, self.sources, self.seed)
        self._look_ahead = _LookAhead(plan, stream, self.pipeline, self.schedule.total_steps)

    def close(self) -> None:
        """Drop the prefetched batches, which also stops their threads, and fetch no more shards for them."""
        if self._batches is not None:
            self._batches = None
            for source in self.sources.values():
                self.pipeline.reader.fetch_ahead(source.split, [])

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            make_batch = functools.partial(self._make_batch, self._look_ahead)
            self._batches = self.pipeline.prefetch(make_batch, itertools.count(self.step))
        epoch = self.epoch
        while self.epoch == epoch:
            batch = next(self._batches)
            _, self.position = batch["span"]
            self.step += 1
            yield batch

    def batch_at(self, step: int) -> Batch:
        """Make this rank's share of the batch that is trained on once `step` steps are done."""
        return self._make_batch(self._look_ahead, step)

    def _make_batch(self, look_ahead: _LookAhead, step: int) -> Batch:
        """`look_ahead` is passed in, so that a thread which outlives a `seek` does not disturb the new one."""
        start, end = look_ahead.plan.span_at(step)
        seq_len = look_ahead.stream.segment_at(start).seq_len
        window_fraction = look_ahead.stream.window_fraction(start)
        sequences = look_ahead.sequences_at(step)
        samples = [self.sources[name].read(spans, seq_len, window_fraction) for _, name, spans in sequences]
        positions = [sequence.position for sequence in sequences]
        urls = [self.sources[sequence.source_name].split.store.url for sequence in sequences]
        batch = self.pipeline.collators[seq_len](samples, positions, urls)

        for name in self.sources:
            batch["counts"][f"tokens/{name}"] = 0
        for sequence, length in zip(sequences, batch["lengths"].tolist(), strict=True):
            batch["counts"][f"tokens/{sequence.source_name}"] += length
        if len(self.sources) > 1:
            source_indices = {name: index for index, name in enumerate(self.sources)}
            batch["sources"] = torch.tensor([source_indices[sequence.source_name] for sequence in sequences])
        batch["span"] = (start, end)
        microbatch_size = self.microbatch_sizes[self.schedule.index_at(step)]
        return self.pipeline.prepare_and_pin(batch, end - start, microbatch_size)


class ValidationLoader:
    """Validation batches: each token once, in stored order. The last batch is filled up with empty sequences."""

    def __init__(
        self,
        source: Source,
        pipeline: BatchPipeline,
        stage: Stage,
        max_batches: int = -1,
        max_sequences: int | None = None,
    ) -> None:
        self.source = source
        self.pipeline = pipeline
        self._max_addresses = None
        if max_batches != -1:  # Composer's way to say "all"
            # Every stage is validated on the tokens of this one's batches, so that their losses can be compared.
            self._max_addresses = max_batches * stage.global_batch_size * source.addresses_per_sequence(stage.seq_len)
        self.max_sequences = max_sequences
        self.set_stage(stage)

    def set_stage(self, stage: Stage) -> None:
        """From now on, make batches of this stage's size and sequence length."""
        self.seq_len = stage.seq_len
        self.global_batch_size = stage.global_batch_size
        self.num_sequences = self.source.num_sequences(stage.seq_len)
        if self.max_sequences is not None:
            self.num_sequences = min(self.num_sequences, self.max_sequences)
        if self._max_addresses is not None:
            subset_size = math.ceil(self._max_addresses / self.source.addresses_per_sequence(stage.seq_len))
            self.num_sequences = min(self.num_sequences, subset_size)
        self._batch_starts = range(0, self.num_sequences, stage.global_batch_size)

    def __len__(self) -> int:
        return len(self._batch_starts)

    def __iter__(self) -> Iterator[Batch]:
        return self.pipeline.prefetch(self._batch_at, range(len(self)))

    def _local_spans(self, batch_index: int) -> dict[int, list[Span]]:
        """The addresses of this rank's sequences, by their index. Those beyond the data's end have none."""
        start = self._batch_starts[batch_index]
        length = self.source.addresses_per_sequence(self.seq_len)
        num_addresses = self.source.split.rows * self.source.row_length
        spans: dict[int, list[Span]] = {}
        for index in self.pipeline.local_share(range(start, start + self.global_batch_size)):
            is_beyond_end = index >= self.num_sequences
            spans[index] = [] if is_beyond_end else [(index * length, min((index + 1) * length, num_addresses))]
        return spans

    def _fetch_from(self, batch_index: int) -> None:
        rows = []
        for each in range(batch_index, min(batch_index + _STEPS_BETWEEN_FETCHES + LOOK_AHEAD_STEPS, len(self))):
            # A rank's share is consecutive rows, so its first and its last one nearly always name all its shards.
            spans = [span for spans in self._local_spans(each).values() for span in spans]
            if spans:
                rows += [spans[0][0] // self.source.row_length, (spans[-1][1] - 1) // self.source.row_length]
        self.pipeline.reader.fetch_ahead(self.source.split, rows)

    def _batch_at(self, batch_index: int) -> Batch:
        if batch_index % _STEPS_BETWEEN_FETCHES == 0:
            self._fetch_from(batch_index)
        spans_by_index = self._local_spans(batch_index)
        samples = [
            self.source.read(spans, self.seq_len) if spans else _EMPTY_SAMPLE for spans in spans_by_index.values()
        ]
        if batch_index == len(self) - 1:
            self.pipeline.reader.fetch_ahead(self.source.split, [])  # so that its shards may be evicted
        urls = [self.source.split.store.url] * len(samples)
        batch = self.pipeline.collators[self.seq_len](samples, list(spans_by_index), urls)
        batch["validation"] = True
        batch = self.pipeline.prepare_and_pin(batch, self.global_batch_size)
        # An objective divides its loss by `totals`, which in training are the counts summed over all ranks.
        batch["totals"] = batch["counts"]
        return batch
