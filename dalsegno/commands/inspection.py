"""The work of `dalsegno inspect`: describe a data set, run, checkpoint or exported model, and verify every byte."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any

from llm.checkpoint.reader import Checkpoint, find_checkpoints, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, read_records, read_rollbacks
from llm.checkpoint.stored import EXPORT_FILE, ExportedModel
from llm.data.dataset import Split, open_dataset
from llm.data.mds_reader import read_row
from llm.data.shard_files import open_shard
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store

Report = dict[str, Any]

_CHECKPOINT_FOLDER = re.compile(r"(^|/)(step-\d+|checkpoints)/?$")


def inspect(location: str, rows: int = 2) -> Report:
    """Describe whatever is stored at `location`. The report's `ok` is False if anything is damaged.

    For a data set, the report has the first `rows` sequences of each split as text.
    """
    store = open_store(location)
    run_record = store.read_json(RUN_FILE)
    if run_record:
        check_version(f"The run folder {store.url}", run_record.get("version"), RUN_VERSION)
        return _describe_run(store)

    export_record = store.read_json(EXPORT_FILE)
    if export_record is not None:
        return _describe_export(ExportedModel(store, export_record))

    splits = open_dataset(location)
    if splits:
        return _describe_dataset(store.url, splits, rows)

    if _CHECKPOINT_FOLDER.search(location) or store.list("checkpoints"):
        checkpoints = [_describe_checkpoint(checkpoint) for checkpoint in find_checkpoints(location)]
        return {"type": "checkpoint", "path": store.url, "ok": _all_intact(checkpoints), "checkpoints": checkpoints}

    raise UserError(f"There is no data set, run or checkpoint at {location}.")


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
    """Return the last step's main metrics, with the most recent validation loss."""
    try:
        lines = store.read("metrics.jsonl").split(b"\n")[:-1]  # a killed job may leave half a line
    except FileNotFoundError:
        return {}
    if not lines:
        return {}

    metrics = {}
    for line in reversed(lines):
        if b'"loss/eval"' in line:
            metrics = json.loads(line)
            break
    metrics |= json.loads(lines[-1])
    return _select(metrics, "step", "tokens", "loss/train/total", "loss/eval")


def _describe_dataset(url: str, splits: Iterable[Split | None], rows: int) -> Report:
    """Describe the training and validation splits, either of which may be absent."""
    split_reports = {}
    for name, split in zip(("train", "val"), splits, strict=True):
        if split:
            split_reports[name] = _describe_split(split, rows)

    totals = {}
    for key in ("documents", "tokens", "rows"):
        counts: list[Any] = [report.get(key) for report in split_reports.values()]
        if None not in counts:  # data that another tool prepared does not record them all
            totals[key] = sum(counts)

    ok = not any(report["faults"] for report in split_reports.values())
    return {"type": "data set", "path": url, "ok": ok, **totals, "splits": split_reports}


def _describe_split(split: Split, rows: int) -> Report:
    """Read and verify every shard of a split, and decode its first `rows` sequences."""
    faults = []
    try:
        tokenizer = split.tokenizer()
    except Corrupt as error:
        tokenizer = None
        faults.append(str(error))

    first_rows: list[str] = []
    for shard in split.shards:
        try:
            with open_shard(split.store, shard) as file:
                num_rows = min(rows - len(first_rows), shard.rows)
                decoded = [read_row(file.fileno(), shard, row, split.store.url) for row in range(num_rows)]
            for columns in decoded:
                token_ids = columns["tokens"].tolist()
                text = tokenizer.decode(token_ids) if tokenizer else " ".join(map(str, token_ids))
                first_rows.append(text)
        except Corrupt as error:
            faults.append(str(error))

    has_checksums = split.shards.has_checksum.all()
    try:
        fingerprint = split.fingerprint
    except Corrupt:  # a shard that it samples is among the faults
        fingerprint = "unknown"
    return {
        **_select(split.description or {}, "kind", "documents", "tokens", "seq_len", "dtype"),
        "rows": split.rows,
        "shards": len(split.shards),
        "tokenizer": str(tokenizer or "not recorded"),
        "fingerprint": fingerprint,
        "verified_by": "checksum" if has_checksums else "size only",
        "faults": faults,
        "first_rows": first_rows,
    }
