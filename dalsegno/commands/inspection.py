"""The work of `dalsegno inspect`: describe a data set, run, checkpoint or exported model, and verify every byte."""

import json
import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from llm.checkpoint.metric_history import newest_history, read_last_lines
from llm.checkpoint.reader import Checkpoint, find_checkpoints, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, read_records, read_rollbacks
from llm.checkpoint.stored import EXPORT_FILE, ExportedModel
from llm.data.dataset import Split, open_dataset
from llm.data.mds_reader import read_row
from llm.data.shard_files import open_shard
from llm.errors import AccessDenied, Corrupt, UserError, check_version
from llm.stores import Store, open_store

Report = dict[str, Any]

_CHECKPOINT_FOLDER = re.compile(r"(^|/)(step-\d+|checkpoints)/?$")
_MAX_FAULTS = 100  # in one split; after these, verification stops
_LARGE_SPLIT_BYTES = 100 * 10**9

log = logging.getLogger("dalsegno")


def inspect(location: str, rows: int = 2, max_shards: int | None = None) -> Report:
    """Describe whatever is stored at `location`. The report's `ok` is False if anything is damaged.

    For a data set, the report has the first `rows` sequences of each split as text. With `max_shards`, only that many
    shards of each split are verified.
    """
    store = open_store(location)
    run_record = _read_json_if_allowed(store, RUN_FILE)
    if run_record:
        check_version(f"The run folder {store.url}", run_record.get("version"), RUN_VERSION)
        return _describe_run(store)

    export_record = _read_json_if_allowed(store, EXPORT_FILE)
    if export_record is not None:
        return _describe_export(ExportedModel(store, export_record))

    splits = open_dataset(location)
    if splits:
        return _describe_dataset(store.url, splits, rows, max_shards)

    if _CHECKPOINT_FOLDER.search(location) or store.list("checkpoints"):
        checkpoints = [_describe_checkpoint(checkpoint) for checkpoint in find_checkpoints(location)]
        return {"type": "checkpoint", "path": store.url, "ok": _all_intact(checkpoints), "checkpoints": checkpoints}

    raise UserError(f"There is no data set, run or checkpoint at {location}.")


def _read_json_if_allowed(store: Store, key: str) -> Any:
    """Without the right to list, a missing file is denied. If all files are, `open_dataset` says so."""
    try:
        return store.read_json(key)
    except AccessDenied:
        return None


def _select(mapping: Mapping[str, Any], *keys: str) -> Report:
    """Return those of `keys` that `mapping` has, with their values."""
    return {key: mapping[key] for key in keys if key in mapping}


def _all_intact(checkpoints: list[Report]) -> bool:
    return all("fault" not in checkpoint for checkpoint in checkpoints)


def _describe_export(model: ExportedModel) -> Report:
    report: Report = {
        "type": "exported model",
        "path": model.name,
        "ok": True,
        **_select(model.record, "version", "made_from", "weights"),
        "objective": model.description.objective.name,
        "tokenizer": model.tokenizer_name,
    }
    try:
        model.verify()
    except Corrupt as error:
        report["ok"] = False
        report["fault"] = str(error)
    return report


def _describe_checkpoint(checkpoint: Checkpoint) -> Report:
    """Describe a checkpoint. A damaged one has a `fault` in place of the details."""
    report: Report = {"step": checkpoint.id.step, "attempt": checkpoint.id.attempt}
    try:
        checkpoint.verify()
    except Corrupt as error:
        return report | {"fault": str(error)}

    weight_shapes = [entry["shape"] for name, entry in checkpoint.index.items() if name.startswith("model/")]
    return report | {
        "weights": sum(math.prod(shape) for shape in weight_shapes),
        "tokens": checkpoint.state["timestamp"]["token"],
        "bytes": sum(record.bytes for record in checkpoint.manifest.files.values()),
        "tokenizer": checkpoint.state["tokenizer"]["name"],
        "val_loss": checkpoint.manifest.val_loss,
        "permanent": checkpoint.manifest.permanent,
    }


def _describe_run(store: Store) -> Report:
    rollbacks = read_rollbacks(store)
    listing = list_checkpoints(store.list("checkpoints"), rollbacks)
    checkpoints = [_describe_checkpoint(Checkpoint(store, checkpoint_id)) for checkpoint_id in listing.usable]
    intact_steps = [checkpoint["step"] for checkpoint in checkpoints if "fault" not in checkpoint]  # newest first

    attempts = []
    for attempt in read_records(store, "attempts"):
        attempts.append({key: value for key, value in attempt.items() if key != "token"})

    return {
        "type": "run",
        "path": store.url,
        "ok": _all_intact(checkpoints),
        "resumes_from": intact_steps[0] if intact_steps else None,
        "latest": _latest_metrics(store),
        "checkpoints": checkpoints,
        "unfinished_saves": [checkpoint_id.step for checkpoint_id in listing.unfinished],
        "attempts": attempts,
        "rollbacks": [rollback._asdict() for rollback in rollbacks],
    }


def _latest_metrics(store: Store) -> Report:
    """Return the last step's main metrics, with the most recent validation loss if that is not far back."""
    lines = read_last_lines(store)
    # In an object store, metrics.jsonl is written only when a job ends.
    last_step = json.loads(lines[-1])["step"] if lines else 0
    history = newest_history(store, after_step=last_step)
    if history is not None:
        lines = history.last_lines()
    if not lines:
        return {}

    metrics = {}
    for line in reversed(lines):
        if b'"loss/eval"' in line:
            metrics = json.loads(line)
            break
    metrics |= json.loads(lines[-1])
    return _select(metrics, "step", "tokens", "loss/train/total", "loss/eval")


def _describe_dataset(url: str, splits: Iterable[Split | None], rows: int, max_shards: int | None) -> Report:
    """Describe the training and validation splits, either of which may be absent."""
    split_reports = {}
    for name, split in zip(("train", "val"), splits, strict=True):
        if split:
            split_reports[name] = _describe_split(split, rows, max_shards)

    totals = {}
    for key in ("documents", "tokens", "rows"):
        counts: list[Any] = [report.get(key) for report in split_reports.values()]
        if None not in counts:  # data that another tool prepared does not record them all
            totals[key] = sum(counts)

    ok = not any(report["faults"] for report in split_reports.values())
    return {"type": "data set", "path": url, "ok": ok, **totals, "splits": split_reports}


def _shards_to_verify(split: Split, max_shards: int | None) -> Sequence[int]:
    """Return the numbers of all shards, or of `max_shards` that are evenly spread from the first to the last."""
    if max_shards is not None and max_shards < split.num_shards:
        return [place * (split.num_shards - 1) // max(max_shards - 1, 1) for place in range(max_shards)]
    if split.shards.stored_bytes > _LARGE_SPLIT_BYTES:
        log.warning(
            f"Verifying all {split.shards.stored_bytes / 1e9:,.0f} GB of {split.store.url}. "
            "For a quick check, add --max-shards 10."
        )
    return range(split.num_shards)


def _describe_split(split: Split, rows: int, max_shards: int | None) -> Report:
    """Read and verify the shards of a split, and decode its first `rows` sequences."""
    faults = []
    try:
        tokenizer = split.tokenizer()
    except Corrupt as error:
        tokenizer = None
        faults.append(str(error))

    first_rows: list[str] = []
    num_read = 0
    for number in _shards_to_verify(split, max_shards):
        if len(faults) == _MAX_FAULTS:
            faults.append(f"Verification stopped after {_MAX_FAULTS} faults.")
            break
        shard = split.shards[number]
        # After a gap in a sample, rows are no longer the first ones.
        num_rows = min(rows - len(first_rows), shard.rows) if number == num_read else 0
        num_read += 1
        try:
            with open_shard(split.store, shard) as file:
                decoded = [read_row(file.fileno(), shard, row, split.store.url) for row in range(num_rows)]
            for columns in decoded:
                token_ids = columns["tokens"].tolist()
                text = tokenizer.decode(token_ids) if tokenizer else " ".join(map(str, token_ids))
                first_rows.append(text)
        except (Corrupt, AccessDenied) as error:
            faults.append(str(error))

    verified_by = "checksum" if split.shards.has_checksum.all() else "size only"
    if num_read < split.num_shards:
        verified_by += f", for {num_read:,} of the shards"
    try:
        fingerprint = split.fingerprint
    except (Corrupt, AccessDenied):  # a shard that it samples is among the faults
        fingerprint = "unknown"
    return {
        **_select(split.description or {}, "kind", "documents", "tokens", "seq_len", "dtype"),
        "rows": split.rows,
        "shards": split.num_shards,
        "tokenizer": str(tokenizer or "not recorded"),
        "fingerprint": fingerprint,
        "verified_by": verified_by,
        "faults": faults,
        "first_rows": first_rows,
    }
