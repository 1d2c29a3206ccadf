"""Open a run's data, and build its training and validation loaders."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm.config.data import DataConfig
from llm.config.model import ModelConfig
from llm.data.prepare.sources import Sources, find_sources
from llm.data.stream.collator import Collator
from llm.data.stream.loader import BatchPipeline, TrainLoader, ValidationLoader
from llm.data.stream.sequences import SequenceDataset
from llm.data.stream.shards import ShardReader
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.objectives.base import Objective
from llm.parallel.mesh import ParallelDims
from llm.parallel.ranks import Ranks
from llm.schedule import Schedule
from llm.stores import retry


class Datasets(NamedTuple):
    """The sequences of each training source and of each validation set, by name."""

    train: dict[str, SequenceDataset]
    validation: dict[str, SequenceDataset]


@dataclass(frozen=True)
class Data:
    """A run's tokenizer, and this rank's data loaders."""

    tokenizer: Tokenizer
    train: TrainLoader
    validation: dict[str, ValidationLoader]

    def identity(self) -> dict[str, Any]:
        """Each source's fingerprint and weight. A resumed run needs the same, or it would see other batches."""
        weights = self.train.schedule.at(0).weights
        return {name: [source.split.fingerprint, weights[name]] for name, source in self.train.sources.items()}


def open_sources(
    config: DataConfig,
    seq_len: int,
    model_tokenizer: Callable[[], Tokenizer] | None,
    store_timeout: float,
    ranks: Ranks,
) -> Sources:
    """Find the data on every rank, preparing raw files if need be, and check that all ranks find the same.

    `model_tokenizer` loads the tokenizer of the model that the run starts from, if there is one.
    """
    sources: Sources | None = None

    def find_on_this_rank() -> list[str]:
        nonlocal sources  # not returned, because results are sent to every rank
        sources = retry(lambda: find_sources(config, seq_len, model_tokenizer), store_timeout)
        return [split.fingerprint for split in (*sources.train.values(), *sources.validation.values())]

    fingerprints_by_rank = ranks.on_every_rank(find_on_this_rank)
    for rank, fingerprints in enumerate(fingerprints_by_rank):
        if fingerprints != fingerprints_by_rank[0]:
            raise UserError(f"Ranks 0 and {rank} find different data at the same paths. Give every node the same copy.")
    assert sources is not None
    return sources


def with_vocab_size(config: ModelConfig, tokenizer: Tokenizer) -> ModelConfig:
    """The model's config with its vocabulary size set: by default, to the tokenizer's."""
    vocab_size = config.vocab_size or tokenizer.vocab_size
    if vocab_size < tokenizer.vocab_size:
        raise UserError(
            f"model.vocab_size is {vocab_size:,}, too small for the data's tokenizer, {tokenizer}. "
            "Raise it, or set it to null to follow the data."
        )
    return config.model_copy(update={"vocab_size": vocab_size})


def open_datasets(config: DataConfig, sources: Sources, seq_len: int, store_timeout: float, ranks: Ranks) -> Datasets:
    """All of them share one shard reader, and so one `cache_limit`."""
    splits = [*sources.train.values(), *sources.validation.values()]
    reader = ShardReader(splits, config.cache_limit, store_timeout)
    datasets = Datasets(train={}, validation={})
    for name, split in sources.train.items():
        datasets.train[name] = SequenceDataset(split, reader, seq_len, config.random_window)
    for name, split in sources.validation.items():
        datasets.validation[name] = SequenceDataset(split, reader, seq_len, config.random_window)
    return datasets


def build_loaders(
    config: DataConfig,
    sources: Sources,
    datasets: Datasets,
    schedule: Schedule,
    objective: Objective,
    parallel_dims: ParallelDims,
    *,
    vocab_size: int,
    seed: int,
    max_validation_batches: int,
) -> Data:
    """Validation batches have the shape of the first training batch."""
    stage = schedule.at(0)
    collate = Collator(config, stage.seq_len, vocab_size, *sources.document_delimiters())
    pipeline = BatchPipeline(
        config, collate, objective.prepare, parallel_dims.dp_rank, parallel_dims.dp_size, parallel_dims.device
    )
    validation = {
        name: ValidationLoader(dataset, pipeline, stage.global_batch_size, max_validation_batches)
        for name, dataset in datasets.validation.items()
    }
    return Data(sources.tokenizer, TrainLoader(datasets.train, pipeline, schedule, seed), validation)
