"""This rank's batches, for training and for validation."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from llm.config.data import DataConfig
from llm.data.order import SourceOrder, mixture
from llm.data.rows import EMPTY, Collator, Rows
from llm.errors import UserError
from llm.seeds import derive_seed

Batch = dict[str, Any]


@dataclass(frozen=True)
class Feed:
    """What the loaders of one rank have in common."""

    config: DataConfig
    collate: Collator
    prepare: Callable[[Batch], Batch]  # the objective's
    global_rows: int
    rank: int  # among the ranks that see different rows
    ranks: int
    device: torch.device

    def own(self, items: Sequence[Any]) -> Sequence[Any]:
        rows = self.global_rows // self.ranks
        return items[self.rank * rows : (self.rank + 1) * rows]

    def finish(self, batch: Batch) -> Batch:
        batch = self.prepare(batch)
        if self.device.type != "cuda":
            return batch
        with torch.cuda.device(self.device):  # a new thread would otherwise open a context on the first GPU
            return {key: v.pin_memory() if isinstance(v, torch.Tensor) else v for key, v in batch.items()}

    def ahead(self, make: Callable[[int], Batch], starts: Iterable[int]) -> Iterator[tuple[int, Batch]]:
        """Batches made in advance by threads, which a signal to the process group cannot kill as it does workers."""
        if not self.config.num_workers:
            yield from ((start, make(start)) for start in starts)
            return
        pool = ThreadPoolExecutor(self.config.num_workers, "loader")
        waiting: collections.deque[tuple[int, Future[Batch]]] = collections.deque()
        starts = iter(starts)
        try:
            while True:
                more = itertools.islice(starts, self.config.prefetch - len(waiting))
                waiting.extend((start, pool.submit(make, start)) for start in more)
                if not waiting:
                    return
                start, future = waiting.popleft()
                yield start, future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


class TrainLoader:
    """One iteration is one epoch: as many rows as all sources hold together."""

    def __init__(self, sources: dict[str, Rows], feed: Feed, seed: int) -> None:
        self.sources, self.feed, self.seed = sources, feed, seed
        self.epoch_rows = sum(rows.count for rows in sources.values())
        if self.epoch_rows < feed.global_rows:
            raise UserError(
                f"The training data has {self.epoch_rows:,} rows, too few for one batch of {feed.global_rows:,}. "
                "Add data, or lower global_train_batch_size or max_seq_len."
            )
        # Weights are shares of real tokens, so a source with short rows is drawn from more often.
        settings = feed.config.named_sources
        weights = [(settings[n].weight or rows.tokens) * rows.count / rows.tokens for n, rows in sources.items()]
        self.shares = [weight / sum(weights) for weight in weights]
        self._orders = [
            SourceOrder(rows.shard_sizes, feed.config, derive_seed(seed, "order", name))
            for name, rows in sources.items()
        ]
        self.position = 0  # the place in the stream after the last batch handed out
        self.skips: list[tuple[int, int]] = []  # stretches of places that a roll-back has ruled out
        self._batches: Iterator[tuple[int, Batch]] | None = None

    @property
    def tokens_per_row(self) -> float:
        return sum(s * rows.tokens / rows.count for s, rows in zip(self.shares, self.sources.values(), strict=True))

    @property
    def epoch(self) -> int:
        return self.position // self.epoch_rows

    def seek(self, position: int, skips: list[tuple[int, int]]) -> None:
        self.close()
        self.position, self.skips = position, sorted(skips)

    def close(self) -> None:
        self._batches = None

    def __iter__(self) -> Iterator[Batch]:
        if self._batches is None:
            self._batches = self.feed.ahead(self.batch_at, self._starts(self.position))
        epoch = self.epoch
        while self.epoch == epoch:
            start, batch = next(self._batches)
            self.position = start + self.feed.global_rows
            yield batch

    def _starts(self, start: int) -> Iterator[int]:
        while True:
            for first, end in self.skips:
                if first <= start < end:
                    start = end
            yield start
            start += self.feed.global_rows

    def batch_at(self, start: int) -> Batch:
        """This rank's share of the global batch that starts at a place."""
        draws = mixture(self.shares, start, self.feed.global_rows)
        picks = [(*self._orders[s].row(draw), s, place) for place, (s, draw) in enumerate(draws, start)]
        # Grouped by run, a node's rows come from the same few shards step after step.
        picks = list(self.feed.own(sorted(picks, key=lambda pick: pick[1])))
        sources, shift = list(self.sources.values()), derive_seed(self.seed, "window", start) % 2**53 / 2**53
        rows = [sources[source].get(row, shift) for row, _, source, _ in picks]
        batch = self.feed.collate(rows, [p[3] for p in picks], [sources[p[2]].split.store.url for p in picks])
        for index, name in enumerate(self.sources):
            lengths = zip(batch["lengths"].tolist(), picks, strict=True)
            batch["counts"][f"tokens/{name}"] = sum(length for length, pick in lengths if pick[2] == index)
        return self.feed.finish(batch | {"span": (start, start + self.feed.global_rows)})


class ValidationLoader:
    """Each row exactly once, in stored order; the last batch is filled up with empty rows."""

    def __init__(self, rows: Rows, feed: Feed, batches: int = -1) -> None:
        self.rows, self.feed = rows, feed
        self._starts = range(0, rows.count, feed.global_rows)[: None if batches == -1 else batches]

    def __len__(self) -> int:
        return len(self._starts)

    def __iter__(self) -> Iterator[Batch]:
        return (batch for _, batch in self.feed.ahead(self._batch_at, self._starts))

    def _batch_at(self, start: int) -> Batch:
        numbers = self.feed.own(range(start, start + self.feed.global_rows))
        rows = [self.rows.get(number) if number < self.rows.count else EMPTY for number in numbers]
        batch = self.feed.collate(rows, numbers, [self.rows.split.store.url] * len(rows))
        batch = self.feed.finish(batch | {"validation": True})
        return batch | {"totals": batch["counts"]}
