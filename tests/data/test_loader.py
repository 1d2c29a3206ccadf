"""The loaders on made-up sources: each rank's share, and the fetching of shards ahead of need."""

import itertools

import pytest
import torch

from llm.config.data import DataConfig
from llm.data.stream.collator import Collator
from llm.data.stream.loader import LOOK_AHEAD_STEPS, BatchPipeline, TrainLoader, ValidationLoader
from llm.schedule import Schedule, Stage
from tests.data.streams import AddressReader, made_up_source, resumed_plan, stages_of
from tests.data.test_stream import World


class RecordingReader(AddressReader):
    """Notes, for each row that is read, the step at which it was first asked for."""

    def __init__(self):
        self.step = 0
        self.window = []
        self.asked_at = {}
        self.leads = []

    def fetch_ahead(self, split, rows):
        self.window = rows
        self.asked_at = dict.fromkeys(rows, self.step) | self.asked_at

    def row(self, split, index):
        assert index in self.window
        self.leads.append((self.step, self.step - self.asked_at[index]))
        return super().row(split, index)


def pipeline_for(stages, reader, rank=0, size=1, num_workers=0):
    config = DataConfig(path="-", num_workers=num_workers)
    collators = {stage.seq_len: Collator(config, stage.seq_len, 10**6, None, None) for stage in stages}
    return BatchPipeline(config, collators, reader, lambda batch: batch, rank, size, torch.device("cpu"))


def train_loader(sources, stages, total_steps, reader=None, **options):
    pipeline = pipeline_for(stages, reader or RecordingReader(), **options)
    return TrainLoader(sources, pipeline, Schedule(tuple(stages), (), "", total_steps), seed=1)


def endless(loader):
    return itertools.chain.from_iterable(itertools.repeat(loader))


def sequences_of(batch):
    columns = [batch[key].tolist() for key in ("places", "sources", "input_ids", "lengths")]
    return [(place, source, token_ids[:length]) for place, source, token_ids, length in zip(*columns, strict=True)]


@pytest.mark.parametrize("seed", range(4))
def test_any_number_of_ranks_and_threads_resumes_with_the_batches_of_one(seed):
    world = World(seed)
    sources = world.sources()
    stages = [Stage(12, each.seq_len, each.weights, start_step=each.start_step) for each in world.stages()]
    whole = [sequences_of(batch) for batch in itertools.islice(endless(train_loader(sources, stages, 20)), 20)]
    for size in (2, 3):
        step = world.rng.randrange(15)
        by_rank = []
        for rank in range(size):
            loader = train_loader(sources, stages, 20, rank=rank, size=size, num_workers=rank)
            loader.seek(resumed_plan(loader.plan, step, stages, sources), step, 12 * step)
            by_rank.append([sequences_of(batch) for batch in itertools.islice(endless(loader), 20 - step)])
            loader.close()
        assert [list(itertools.chain(*shares)) for shares in zip(*by_rank, strict=True)] == whole[step:]


def test_each_row_is_asked_for_well_before_it_is_read_also_across_a_boundary():
    source = made_up_source([100] * 20, num_canonical_nodes=2, shuffle_block_size=50)
    reader = source.reader = RecordingReader()
    loader = train_loader({"a": source}, stages_of((90, 4, 4, {"a": 1}), (1, 4, 8, {"a": 1})), 120, reader, size=2)
    for _ in itertools.islice(loader, 120):
        reader.step += 1
    assert len(reader.leads) == len(reader.asked_at) == 90 * 2 + 30 * 4
    assert all(lead >= min(step, LOOK_AHEAD_STEPS) for step, lead in reader.leads)
    loader.close()
    assert reader.window == []


def test_validation_has_each_token_once_at_the_length_of_any_stage():
    source = made_up_source([7, 6])
    stages = [Stage(4, seq_len, {}) for seq_len in (4, 2, 6, 16)]
    loaders = [ValidationLoader(source, pipeline_for(stages, RecordingReader(), rank, 2), stages[0]) for rank in (0, 1)]
    for stage in stages:
        tokens = []
        for loader in loaders:
            loader.set_stage(stage)
            for batch in loader:
                assert batch["input_ids"].shape == (2, stage.seq_len)
                tokens += batch["labels"][batch["labels"] >= 0].tolist()
        assert sorted(tokens) == list(range(13 * 4))
