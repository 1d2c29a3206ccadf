"""The schedule's conversions, and a loader that takes each step's batch size from it."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from dalsegno.training.loaders import build_loaders, open_datasets
from llm.config.data import DataConfig
from llm.data.prepare.sources import find_sources
from llm.parallel.ranks import Ranks
from llm.schedule import EvalSchedule, Period, Schedule, Stage, StepSize, build_schedule

STAGE = Stage(global_batch_size=2, seq_len=16, weights={"main": None})


@pytest.mark.parametrize(
    ("time", "steps"), [("7ba", 7), ("490tok", 10), ("491tok", 11), ("2ep", 5), ("0.25dur", 25), ("0ba", 0)]
)
def test_times_are_rounded_up_to_steps(time, steps):
    assert build_schedule([STAGE], [StepSize(49, 2.5)], "40ep").to_steps(time) == steps


@pytest.mark.parametrize(("first", "interval", "steps"), [(False, Period.of_steps(3), [3, 6, 7]), (True, None, [0])])
def test_the_steps_that_are_evaluated(first, interval, steps):
    assert list(filter(EvalSchedule(first, interval, total_steps=7).is_due, range(8))) == steps


class GrowingBatch(Schedule):
    def at(self, step):
        return Stage(2 + step, STAGE.seq_len, STAGE.weights)


def test_the_loader_asks_the_schedule_for_each_step_also_after_a_seek(dataset):
    config = DataConfig(path=str(dataset))
    ranks = Ranks()
    sources = find_sources(config, STAGE.seq_len, None)
    loader = build_loaders(
        config,
        sources,
        open_datasets(config, sources, STAGE.seq_len, 10.0, ranks),
        GrowingBatch((STAGE,), (StepSize(1, 1),), "9ba", 9),
        SimpleNamespace(prepare=lambda batch: batch),
        SimpleNamespace(dp_rank=0, dp_size=1, device=torch.device("cpu")),
        vocab_size=sources.tokenizer.vocab_size,
        seed=0,
        max_validation_batches=-1,
    ).train

    def next_batches(count):
        return [(batch["span"], len(batch["input_ids"])) for batch in itertools.islice(loader, count)]

    assert next_batches(3) == [((0, 2), 2), ((2, 5), 3), ((5, 9), 4)]
    loader.seek(step=1, position=2, skipped_ranges=[(5, 9)])
    assert next_batches(2) == [((2, 5), 3), ((9, 13), 4)]
    loader.close()
