"""The data loaders, which give one rank its share of each training or validation batch."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

import numpy as np
import torch

from llm.batch import Batch
from llm.config.data import DataConfig
from llm.data.stream.collator import Collator
from llm.data.stream.order import SourceOrder, interleave_sources
from llm.data.stream.sample import Sample
from llm.data.stream.sequences import SequenceDataset
from llm.errors import UserError
from llm.schedule import Schedule, Stage, StepSize
from llm.seeds import derive_seed

T = TypeVar("T")

_EMPTY_SAMPLE = Sample(token_ids=np.empty(0, np.int64), labels=None)


@dataclass(frozen=True)
class BatchPipeline:
    """The steps that one rank's loaders share: take the rank's share, collate, prepare, pin, and prefetch."""

    config: DataConfig
    collate: Collator
    prepare_batch: Callable[[Batch], Batch]  # the objective's, which adds the targets
    data_parallel_rank: int
    data_parallel_size: int
    device: torch.device

    def local_share(self, global_batch: Sequence[T]) -> Sequence[T]:
        """Return this rank's slice of a list with one item for each sequence of the global batch."""
        local_batch_size = len(global_batch) // self.data_parallel_size
        start = self.data_parallel_rank * local_batch_size
        return global_batch[start : start + local_batch_size]

    def prepare_and_pin(self, batch: Batch) -> Batch:
        """Let the objective prepare a collated batch, and for a GPU move its tensors to pinned memory."""
        batch = self.prepare_batch(batch)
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


class _BatchStart(NamedTuple):
    """Where in the stream a training batch starts, and how many steps are done before it."""

    position: int
    step: int


class _BatchSlot(NamedTuple):
    """Which sequence fills one position of the stream."""

    position: int
    source_index: int
    sequence_index: int
    canonical_node: int


class TrainLoader:
    """Training batches, taken from one endless stream that mixes the sources (see `order.py`).

    Its whole state is a step and a position in that stream. The schedule gives each step's batch size and mixture.
    One iteration is one epoch: as many sequences as all the sources hold together.
    """

    def __init__(
        self, sources: dict[str, SequenceDataset], pipeline: BatchPipeline, schedule: Schedule, seed: int
    ) -> None:
        self.sources = sources
        self.pipeline = pipeline
        self.schedule = schedule
        self.seed = seed
        self.sequences_per_epoch = sum(source.num_sequences for source in sources.values())
        self._orders = [
            SourceOrder(source.shard_sizes, pipeline.config, derive_seed(seed, "order", name))
            for name, source in sources.items()
        ]
        self.step = 0  # the batches yielded so far, in the whole run
        self.position = 0  # just after the last batch that was yielded, however many are prefetched
        self._skipped_ranges: list[tuple[int, int]] = []
        self._batches: Iterator[Batch] | None = None

    @property
    def epoch(self) -> int:
        return self.position // self.sequences_per_epoch

    def seek(self, step: int, position: int, skipped_ranges: list[tuple[int, int]]) -> None:
        """Continue from `position`. No batch starts within a range [start, end) that a rollback has ruled out."""
        self.close()
        self.step = step
        self.position = position
        self._skipped_ranges = sorted(skipped_ranges)

    def close(self) -> None:
        """Drop the prefetched batches, which also stops their threads."""
        self._batches = None

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            starts = self._batch_starts(self.position, self.step)
            self._batches = self.pipeline.prefetch(lambda start: self.batch_at(start.position, start.step), starts)
        epoch = self.epoch
        while self.epoch == epoch:
            batch = next(self._batches)
            _, self.position = batch["span"]
            self.step += 1
            yield batch

    def _batch_starts(self, position: int, step: int) -> Iterator[_BatchStart]:
        while True:
            for skip_start, skip_end in self._skipped_ranges:
                if skip_start <= position < skip_end:
                    position = skip_end
            yield _BatchStart(position, step)
            position += self.schedule.at(step).global_batch_size
            step += 1

    def batch_at(self, start: int, step: int = 0) -> Batch:
        """Make this rank's share of a step's global batch, which starts at the position `start` of the stream."""
        stage = self.schedule.at(step)
        slots = self.pipeline.local_share(self._global_batch_slots(start, stage))
        sources = list(self.sources.values())
        # With `random_window`, all the sequences of a batch share one offset. 2**53 is a float's precision.
        window_fraction = (derive_seed(self.seed, "window", start) % 2**53) / 2**53
        samples = [sources[slot.source_index].get(slot.sequence_index, window_fraction) for slot in slots]
        positions = [slot.position for slot in slots]
        urls = [sources[slot.source_index].split.store.url for slot in slots]
        batch = self.pipeline.collate(samples, positions, urls)

        tokens_per_source = [0] * len(sources)
        for slot, length in zip(slots, batch["lengths"].tolist(), strict=True):
            tokens_per_source[slot.source_index] += length
        for name, num_tokens in zip(self.sources, tokens_per_source, strict=True):
            batch["counts"][f"tokens/{name}"] = num_tokens
        if len(sources) > 1:
            batch["sources"] = torch.tensor([slot.source_index for slot in slots])
        batch["span"] = (start, start + stage.global_batch_size)
        return self.pipeline.prepare_and_pin(batch)

    def _global_batch_slots(self, start: int, stage: Stage) -> list[_BatchSlot]:
        shares = sequence_shares(self.sources, stage.weights)
        draws = interleave_sources(list(shares.values()), start, stage.global_batch_size)
        slots = []
        for position, draw in enumerate(draws, start):
            sequence_index, canonical_node = self._orders[draw.source_index].sequence_at(draw.draw_index)
            slots.append(_BatchSlot(position, draw.source_index, sequence_index, canonical_node))
        # Grouped by canonical node, a machine's sequences come from the same few shards step after step.
        return sorted(slots, key=lambda slot: slot.canonical_node)


def sequence_shares(sources: Mapping[str, SequenceDataset], weights: Mapping[str, float | None]) -> dict[str, float]:
    """Convert the sources' weights to shares of the sequences.

    Weights are shares of the tokens without padding, so a source with short sequences is drawn from more often.
    """
    sequence_weights = {}
    for name, source in sources.items():
        token_weight = weights[name] or source.num_tokens
        sequence_weights[name] = token_weight * source.num_sequences / source.num_tokens
    total_weight = sum(sequence_weights.values())
    return {name: weight / total_weight for name, weight in sequence_weights.items()}


def mean_sequence_length(sources: Mapping[str, SequenceDataset], shares: Mapping[str, float]) -> float:
    """The mean number of tokens in a sequence of the mixture, without padding."""
    return sum(shares[name] * source.num_tokens / source.num_sequences for name, source in sources.items())


def measure_steps(sources: Mapping[str, SequenceDataset], stage: Stage) -> StepSize:
    """The size of a stage's steps on this data. Data that does not fill one batch is refused."""
    batch_size = stage.global_batch_size
    num_sequences = sum(source.num_sequences for source in sources.values())
    if num_sequences < batch_size:
        raise UserError(
            f"The training data has {num_sequences:,} sequences, too few for one batch of "
            f"{batch_size:,}. Add data, or lower global_train_batch_size or max_seq_len."
        )
    mean_length = mean_sequence_length(sources, sequence_shares(sources, stage.weights))
    return StepSize(tokens_per_step=batch_size * mean_length, steps_per_epoch=num_sequences / batch_size)


class ValidationLoader:
    """Validation batches: each sequence once, in stored order. The last batch is filled up with empty sequences."""

    def __init__(
        self, sequences: SequenceDataset, pipeline: BatchPipeline, global_batch_size: int, max_batches: int = -1
    ) -> None:
        self.sequences = sequences
        self.pipeline = pipeline
        self.global_batch_size = global_batch_size
        self._batch_starts = range(0, sequences.num_sequences, global_batch_size)
        if max_batches != -1:  # Composer's way to say "all"
            self._batch_starts = self._batch_starts[:max_batches]

    def __len__(self) -> int:
        return len(self._batch_starts)

    def __iter__(self) -> Iterator[Batch]:
        return self.pipeline.prefetch(self._batch_at, self._batch_starts)

    def _batch_at(self, start: int) -> Batch:
        indices = self.pipeline.local_share(range(start, start + self.global_batch_size))
        samples = []
        for index in indices:
            if index < self.sequences.num_sequences:
                samples.append(self.sequences.get(index))
            else:
                samples.append(_EMPTY_SAMPLE)
        urls = [self.sequences.split.store.url] * len(samples)
        batch = self.pipeline.collate(samples, indices, urls)
        batch["validation"] = True
        batch = self.pipeline.prepare_and_pin(batch)
        # An objective divides its loss by `totals`, which in training are the counts summed over all ranks.
        batch["totals"] = batch["counts"]
        return batch
