"""The run's loaders."""

from dataclasses import dataclass
from typing import Any

from dalsegno.config.run import RunConfig
from llm.config.base import seconds
from llm.data.prepare.sources import Sources, find_sources
from llm.data.stream.collator import Collator
from llm.data.stream.loader import BatchPipeline, TrainLoader, ValidationLoader
from llm.data.stream.sequences import SequenceDataset
from llm.data.stream.shards import ShardReader
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.locate import read_starting_model
from llm.objectives.base import Objective
from llm.parallel.mesh import ParallelDims
from llm.parallel.ranks import Ranks
from llm.stores import retry


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    train: TrainLoader
    validation: dict[str, ValidationLoader]

    def identity(self) -> dict[str, Any]:
        """What a resumed run must share with its checkpoint for the stream of rows to go on unchanged."""
        settings = self.train.pipeline.config.named_sources
        return {name: [rows.split.fingerprint, settings[name].weight] for name, rows in self.train.sources.items()}


def open_sources(config: RunConfig, ranks: Ranks) -> tuple[RunConfig, Sources]:
    """The sources, and the config with the vocabulary size that they imply."""
    found: list[Sources] = []
    patience = seconds(config.store_timeout)

    def of_model() -> Tokenizer:
        return read_starting_model(config.save_folder, config.load_path or "", lambda stored: stored.tokenizer())

    def find() -> list[str]:
        own = of_model if config.load_path else None
        found.append(retry(lambda: find_sources(config.data, config.max_seq_len, own), patience))
        return [split.fingerprint for split in (*found[0].train.values(), *found[0].validation.values())]

    fingerprints = ranks.on_every_rank(find)
    if odd := [rank for rank, own in enumerate(fingerprints) if own != fingerprints[0]]:
        raise UserError(f"Ranks 0 and {odd[0]} find different data at the same paths. Give every node the same copy.")
    tokenizer = found[0].tokenizer
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        cure = "Raise it, or set it to null to follow the data."
        raise UserError(f"model.vocab_size is {size:,}, too small for the data's tokenizer, {tokenizer}. {cure}")
    return config.model_copy(update={"model": config.model.model_copy(update={"vocab_size": size})}), found[0]


def build_data(config: RunConfig, sources: Sources, objective: Objective, parallel_dims: ParallelDims) -> Data:
    data, length, tokenizer = config.data, config.max_seq_len, sources.tokenizer
    splits = [*sources.train.values(), *sources.validation.values()]
    reader = ShardReader(splits, data.cache_limit, seconds(config.store_timeout), parallel_dims.ranks)
    collate = Collator(data, length, config.model.vocab_size or 0, *sources.document_delimiters())
    rows = config.global_train_batch_size
    pipeline = BatchPipeline(
        data, collate, objective.prepare, rows, parallel_dims.dp_rank, parallel_dims.dp_size, parallel_dims.device
    )
    train = {name: SequenceDataset(split, reader, length, data.random_window) for name, split in sources.train.items()}
    validation = {
        name: ValidationLoader(
            SequenceDataset(split, reader, length, data.random_window), pipeline, config.eval_subset_num_batches
        )
        for name, split in sources.validation.items()
    }
    return Data(tokenizer, TrainLoader(train, pipeline, config.seed), validation)
