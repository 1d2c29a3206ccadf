"""The work of `dalsegno batch`: compute one step's sequences from a run folder. It imports no torch, and only reads."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import yaml

from dalsegno.config.limits import read_stored_config
from dalsegno.config.run import RunConfig
from llm.checkpoint.reader import Checkpoint, find_checkpoints, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, config_folder, read_rollbacks, record_key, record_numbers
from llm.checkpoint.streams import StreamRecord, read_stream_record
from llm.config.base import seconds
from llm.data.dataset import Split, open_split
from llm.data.prepare.sources import Sources, find_sources
from llm.data.stream.order import Slot, Stream
from llm.data.stream.past import changed_sources, release_1_plan, stored_plan
from llm.data.stream.plan import Segment, StreamPlan, segment_index_at
from llm.data.stream.ranges import Span
from llm.data.stream.sample import Sample
from llm.data.stream.shards import ShardReader
from llm.data.stream.source import Source, first_seq_lens
from llm.data.stream.target_masks import TargetMasks
from llm.data.tokenizer import Tokenizer
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store
from llm.stores.credentials import redact

log = logging.getLogger("dalsegno")

_READ_THREADS = 64  # a remote row takes two requests, which mostly wait


def describe_batch(location: str, step: int, attempt: int | None = None, moved: Sequence[str] = ()) -> dict[str, Any]:
    """Return the sequences of a step, counted from 1, in the order of the global batch.

    By default they are those that count, after all rollbacks. `moved` has the values of `--data`.
    """
    store = open_store(location)
    requested_attempt = attempt
    attempt, record = _choose_attempt(store, requested_attempt, step)
    config = _read_config(store, attempt)
    moved_paths = _parse_moved(moved, config)
    if record is None:
        found = _find_all_sources(store, config, moved_paths)
        splits = found.train
        tokenizer = found.tokenizer
        plan = _plan_of_release_1(store, requested_attempt, config, _as_sources(splits, config))
    else:
        plan = record.plan
        segment = plan.segments[segment_index_at(plan.segments, plan.span_at(step - 1)[0])]
        splits, tokenizer = _open_splits(store, config, segment, record.locations, moved_paths)

    stream = Stream(plan.segments, _as_sources(splits, config), config.seed)
    start, end = plan.span_at(step - 1)
    seq_len = stream.segment_at(start).seq_len
    slots = stream.batch(start, end)
    spans = [slot.location.spans for slot in slots]  # here, because the stream is for one thread
    target_masks = TargetMasks(config.data)

    def read(slot: Slot, slot_spans: list[Span]) -> dict[str, Any]:
        source = stream.sources[slot.source_name]
        sample = target_masks.apply(source.read(slot_spans, seq_len, stream.window_fraction(start)))
        pieces = [piece._asdict() for piece in source.pieces(slot_spans)]
        return {
            "source": slot.source_name,
            "row": pieces[0]["row"],
            "pieces": pieces,
            "pass": slot.location.pass_index + 1,
            "position": slot.position,
            "tokens": sample.token_ids.tolist(),
        }

    with ThreadPoolExecutor(_READ_THREADS) as pool:
        rows = list(pool.map(read, slots, spans))
    texts = tokenizer.backend.decode_batch([row["tokens"] for row in rows], skip_special_tokens=False)
    for row, text in zip(rows, texts, strict=True):
        row["text"] = text
    return {"run": redact(store.url), "step": step, "attempt": attempt, "seq_len": seq_len, "rows": rows}


def _choose_attempt(store: Store, requested: int | None, step: int) -> tuple[int, StreamRecord | None]:
    """Return the attempt, by default the newest that began to train, and its record. Release 1 stored none."""
    run_record = store.read_json(RUN_FILE)
    if run_record is None:
        raise UserError(f"There is no run at {store.url}. Give a run's save_folder.")
    check_version(f"The run folder {store.url}", run_record.get("version"), RUN_VERSION)

    numbers = record_numbers(store, "attempts")
    for attempt in reversed(numbers):
        if requested not in (None, attempt):
            continue
        attempt_record = store.read_json(record_key("attempts", attempt)) or {}
        record = read_stream_record(store, attempt)
        is_release_1 = "start_step" in attempt_record and "rollbacks" not in attempt_record
        if record is None and not is_release_1:
            continue
        if requested is None and not is_release_1:
            _warn_if_rolled_back(store, attempt, step)
        return attempt, record
    if requested is None:
        raise UserError(f"The run in {store.url} has not started training.")
    raise UserError(f"No attempt {requested} has trained in {store.url}. `dalsegno inspect` lists the attempts.")


def _warn_if_rolled_back(store: Store, attempt: int, step: int) -> None:
    if any(rollback.attempt == attempt and step >= rollback.onset for rollback in read_rollbacks(store)):
        log.warning(f"Step {step} has been rolled back. It will have other rows than these once the run goes on.")


def _read_config(store: Store, attempt: int) -> RunConfig:
    """Release 1 kept only the newest attempt's config."""
    for key in (f"{config_folder(attempt)}/config.yaml", "config.yaml"):
        try:
            return RunConfig.model_validate(read_stored_config(store, key))
        except FileNotFoundError:
            continue
        except (yaml.YAMLError, ValueError):
            raise Corrupt(f"{store.url}/{key} is damaged.") from None
    raise Corrupt(f"{store.url}/config.yaml is missing.")


def _parse_moved(values: Sequence[str], config: RunConfig) -> dict[str, str]:
    names = list(config.data.named_sources)
    paths = {}
    for value in values:
        name, _, path = value.partition("=")
        if name in names and path:
            paths[name] = path
        elif len(names) == 1:
            paths[names[0]] = value
        else:
            raise UserError(f"--data {value}: write NAME=PATH, where NAME is one of {', '.join(names)}.")
    return paths


def _open_splits(
    store: Store, config: RunConfig, segment: Segment, locations: Mapping[str, str], moved: Mapping[str, str]
) -> tuple[dict[str, Split], Tokenizer]:
    """Open a segment's sources where the run found them, or else by the config, which prepares raw files anew."""
    splits = {}
    for share in segment.sources:
        split = None if share.name in moved else open_split(locations[share.name])
        if split is not None and split.has_fingerprint(share.fingerprint, share.num_shards):
            splits[share.name] = split
    tokenizer = next((split.tokenizer() for split in splits.values() if split.description is not None), None)
    if len(splits) == len(segment.sources) and tokenizer is not None:
        return splits, tokenizer

    found_paths = {name: locations[name] for name in splits}
    found = _find_all_sources(store, config, {**moved, **found_paths})
    for share in segment.sources:
        split = found.train[share.name]
        if not split.has_fingerprint(share.fingerprint, share.num_shards):
            raise UserError(
                f"{split.store.url} does not hold the data that the run had as the source {share.name}. "
                f"Name a copy of that with --data {share.name}=PATH."
            )
    return found.train, found.tokenizer


def _find_all_sources(store: Store, config: RunConfig, paths: Mapping[str, str]) -> Sources:
    sources = {
        name: source.model_copy(update={"path": paths.get(name, source.path)})
        for name, source in config.data.named_sources.items()
    }
    data = config.data.model_copy(update={"path": None, "sources": sources, "validation": {}})
    stages = config.resolved_stages
    try:
        return find_sources(
            data, stages[0].seq_len, lambda: find_checkpoints(store.url)[0].tokenizer(), first_seq_lens(stages)
        )
    except UserError as error:
        raise UserError(f"{error}\nIf the run's data has moved, say where it is with --data.") from None


class _RowPeeker:
    """Reads each row's own bytes from the store, since a batch touches too many shards to download them."""

    def __init__(self, splits: Sequence[Split], store_timeout: float) -> None:
        self._reader = ShardReader(splits, cache_limit=None, store_timeout=store_timeout)

    def row(self, split: Split, index: int) -> Sample:
        return self._reader.peek(split, index)


def _as_sources(splits: Mapping[str, Split], config: RunConfig) -> dict[str, Source]:
    reader = _RowPeeker(list(splits.values()), seconds(config.store_timeout))
    return {name: Source(split, reader, config.data) for name, split in splits.items()}


def _plan_of_release_1(
    store: Store, attempt: int | None, config: RunConfig, sources: Mapping[str, Source]
) -> StreamPlan:
    """Work out the plan of a run of release 1, or of one of its attempts, from its oldest checkpoint if one is left."""
    rollbacks = read_rollbacks(store)
    skipped = [rollback.skip for rollback in rollbacks if attempt is None or rollback.attempt < attempt]
    for checkpoint_id in reversed(list_checkpoints(store.list("checkpoints"), rollbacks).usable):
        try:
            state = Checkpoint(store, checkpoint_id).state
        except Corrupt:
            continue
        if "stream" in state:  # a later release has gone on with the run, and has recorded its first segment
            plan = release_1_plan(config.resolved_stages[0], sources, skipped)
            return dataclasses.replace(plan, segments=StreamPlan.from_json(state["stream"]).segments[:1])
        if problems := changed_sources(state, sources):
            raise UserError(f"In {store.url}, {problems[0]}. Name a copy of the run's data with --data.")
        if attempt is None or checkpoint_id.attempt <= attempt:
            return stored_plan(state, sources, skipped)
    if config.load_path and not config.load_weights_only:
        raise UserError(f"{store.url} was branched by release 1, and only a checkpoint of its own tells its position.")
    return release_1_plan(config.resolved_stages[0], sources, skipped)
