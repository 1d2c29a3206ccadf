"""Sources that exist only as numbers, for tests of the order. Each token's id is its address."""

import itertools
from types import SimpleNamespace

import numpy as np

from llm.config.data import DataConfig
from llm.data.stream.order import Stream
from llm.data.stream.planner import EMPTY_PLAN, plan_stream
from llm.data.stream.sample import Sample
from llm.data.stream.source import Source
from llm.schedule import Stage


class MadeUpSplit:
    def __init__(self, shard_rows, row_length, kind, content):
        self.shard_rows = np.array(shard_rows, np.int64)
        self.rows = int(self.shard_rows.sum())
        self.num_shards = len(shard_rows)
        self.description = {"seq_len": row_length, "kind": kind, "version": 2}
        self.store = SimpleNamespace(url="made-up")
        self.content = content
        self.fingerprint = f"{content}-{self.num_shards}"

    def fingerprint_of_first(self, num_shards):
        return f"{self.content}-{num_shards}"

    def has_fingerprint(self, fingerprint, num_shards=None):
        num_shards = self.num_shards if num_shards is None else num_shards
        return num_shards <= self.num_shards and fingerprint == self.fingerprint_of_first(num_shards)


class AddressReader:
    def row(self, split, index):
        assert 0 <= index < split.rows
        row_length = split.description["seq_len"]
        return Sample(np.arange(index * row_length, (index + 1) * row_length), None)


def made_up_source(shard_rows, row_length=4, kind="packed", content="x", **settings):
    return Source(MadeUpSplit(shard_rows, row_length, kind, content), AddressReader(), DataConfig(path="-", **settings))


def stages_of(*rows):
    """Make stages from (steps, batch size, sequence length, weights). The last one has no end."""
    starts = itertools.accumulate([0] + [row[0] for row in rows])
    return [Stage(*row[1:], start_step=start) for row, start in zip(rows, starts, strict=False)]


def new_plan(stages, sources):
    return plan_stream(EMPTY_PLAN, 0, 0, stages, sources)


def resumed_plan(plan, step, stages, sources, skips=()):
    position = plan.span_at(step - 1)[1] if step else 0
    return plan_stream(plan, step, position, stages, sources, skips)


def sequences_at(stream, start, end):
    """Return (source, pass, addresses) for each position, in the order of the stream."""
    sequences = []
    for slot in sorted(stream.batch(start, end), key=lambda slot: slot.position):
        addresses = tuple(address for span in slot.location.spans for address in range(*span))
        sequences.append((slot.source_name, slot.location.pass_index, addresses))
    return sequences


def batches(plan, sources, steps, seed=1):
    stream = Stream(plan.segments, sources, seed)
    return [sequences_at(stream, *plan.span_at(step)) for step in steps]


def flat(batches):
    return [sequence for batch in batches for sequence in batch]
