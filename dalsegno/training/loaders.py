"""Open a run's data, and build its training and validation loaders."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm.checkpoint.streams import RecordedSkips, StreamRecord
from llm.config.data import DataConfig
from llm.config.model import ModelConfig
from llm.data.prepare.sources import Sources, find_sources
from llm.data.stream.collator import Collator
from llm.data.stream.loader import BatchPipeline, TrainLoader, ValidationLoader
from llm.data.stream.past import changed_sources, continue_plan, describe_rereads, trained_sources
from llm.data.stream.shards import ShardReader
from llm.data.stream.source import Source, first_seq_lens
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError
from llm.objectives.base import Objective
from llm.parallel.mesh import ParallelDims
from llm.parallel.ranks import Ranks
from llm.schedule import Schedule, Stage
from llm.stores import retry

log = logging.getLogger("dalsegno")


class Datasets(NamedTuple):
    """The training sources and the validation sets by name. They share one reader, and so one `cache_limit`."""

    train: dict[str, Source]
    validation: dict[str, Source]
    reader: ShardReader

    def joined_examples(self, stages: Sequence[Stage]) -> list[str]:
        """The names of those whose rows some stage joins with a boundary, across which no token may see."""
        joined = [name for stage in stages for name in stage.mixture if self.train[name].joins_examples(stage.seq_len)]
        for name, source in self.validation.items():
            if any(source.joins_examples(stage.seq_len) for stage in stages):
                joined.append(name)
        return list(dict.fromkeys(joined))


@dataclass(frozen=True)
class Data:
    """A run's tokenizer, and this rank's data loaders."""

    tokenizer: Tokenizer
    train: TrainLoader
    validation: dict[str, ValidationLoader]

    def refusals(self, state: dict[str, Any]) -> list[str]:
        """Say how the sources differ from those that a checkpoint was trained on. Growth is no difference."""
        return changed_sources(state, self.train.sources)

    def describe_rereads(self, state: dict[str, Any]) -> list[str]:
        """For a run at step 0: a sentence for each source with rows that this checkpoint was trained on already."""
        return describe_rereads(state, self.train.sources, self.train.plan, self.train.schedule.total_steps)

    def restore(self, state: dict[str, Any] | None, recorded: Sequence[RecordedSkips]) -> None:
        """Put the training loader where a checkpoint left it, or at step 0, and plan the stream from there on."""
        loader = self.train
        skips = [skip for each in recorded for skip in each.skips]
        release_1_ranges = [positions for each in recorded for positions in each.release_1_ranges]
        plan = continue_plan(state, loader.schedule.stages, loader.sources, skips, release_1_ranges)
        if state is None:
            loader.seek(plan, step=0, position=0)
            return
        loader.seek(plan, state["step"], state["position"])
        for trained in trained_sources(state):
            source = loader.sources[trained.name]
            num_new_rows = source.num_rows - (trained.num_rows_in(source) or 0)
            if num_new_rows:
                log.info(
                    f"The source {trained.name} has grown by {num_new_rows:,} rows since it was last read. "
                    "They are taken up from now on, before any row is read again."
                )

    def stream_record(self) -> StreamRecord:
        """Local paths are made absolute, so that `dalsegno batch` finds the data from any folder."""
        stores = {name: source.split.store for name, source in self.train.sources.items()}
        locations = {name: str(store.local_path() or store.url) for name, store in stores.items()}
        return StreamRecord(self.train.plan, locations)


def open_sources(
    config: DataConfig,
    stages: Sequence[Stage],
    model_tokenizer: Callable[[], Tokenizer] | None,
    store_timeout: float,
    ranks: Ranks,
) -> Sources:
    """Find the data on every rank, preparing raw files if need be, and check that all ranks find the same.

    `model_tokenizer` loads the tokenizer of the model that the run starts from, if there is one.
    """
    seq_len = stages[0].seq_len
    raw_seq_lens = first_seq_lens(stages)
    sources: Sources | None = None

    def find_on_this_rank() -> list[str]:
        nonlocal sources  # not returned, because results are sent to every rank
        sources = retry(lambda: find_sources(config, seq_len, model_tokenizer, raw_seq_lens), store_timeout)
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


def open_datasets(config: DataConfig, sources: Sources, stages: Sequence[Stage], store_timeout: float) -> Datasets:
    """Refuses a source that cannot give the length of a stage that reads it."""
    splits = [*sources.train.values(), *sources.validation.values()]
    reader = ShardReader(splits, config.cache_limit, store_timeout)
    train = {name: Source(split, reader, config) for name, split in sources.train.items()}
    validation = {name: Source(split, reader, config) for name, split in sources.validation.items()}

    for stage in stages:
        for name in stage.mixture:
            train[name].check_length(stage.seq_len, stage.name if len(stages) > 1 else None)
    _warn_of_duplicates(config, train, stages)
    shortest = min(stage.seq_len for stage in stages)
    for name, source in validation.items():
        if source.cuts_examples(shortest):
            log.warning(
                f"The validation set {name} has examples of up to {source.row_length} tokens. They are cut while "
                "max_seq_len is less, so its loss then is not that of whole examples."
            )
    return Datasets(train, validation, reader)


def _warn_of_duplicates(config: DataConfig, sources: dict[str, Source], stages: Sequence[Stage]) -> None:
    """Warn if the run reads the same data under two names. Raw files count even if prepared at two lengths."""
    first_names: dict[str, str] = {}  # by path and by fingerprint
    for name in dict.fromkeys(name for stage in stages for name in stage.mixture):
        source = config.named_sources[name]
        keys = (f"{source.path} {source.prepare or config.prepare}", sources[name].fingerprint)
        earlier_names = {first_names.setdefault(key, name) for key in keys} - {name}
        if earlier_names:
            log.warning(
                f"The sources {min(earlier_names)} and {name} are the same data. Each has its own cursor, so "
                f"{name} reads the other's rows again. To read each row once, give both weights to one name."
            )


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
    """The loaders stand at step 0, in the first stage."""
    delimiters = sources.document_delimiters()
    collators = {stage.seq_len: Collator(config, stage.seq_len, vocab_size, *delimiters) for stage in schedule.stages}
    pipeline = BatchPipeline(
        config,
        collators,
        datasets.reader,
        objective.prepare,
        parallel_dims.dp_rank,
        parallel_dims.dp_size,
        parallel_dims.device,
    )
    validation = {
        name: ValidationLoader(source, pipeline, schedule.at(0), max_validation_batches)
        for name, source in datasets.validation.items()
    }
    return Data(sources.tokenizer, TrainLoader(datasets.train, pipeline, schedule, seed), validation)
