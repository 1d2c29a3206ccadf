"""`dalsegno inspect`: describe a data set, a run or a checkpoint, and verify every byte of it."""

import json
import math
import re
from typing import Any

from llm.checkpoint.reader import Checkpoint, find_checkpoints, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, read_records, read_rollbacks
from llm.checkpoint.stored import EXPORT_FILE, ExportedModel
from llm.data.dataset import Split, open_dataset, read_shard, read_tokens
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store, open_store

Report = dict[str, Any]


def inspect(location: str, rows: int = 2) -> Report:
    """`ok` is false where anything is damaged."""
    store = open_store(location)
    if identity := store.read_json(RUN_FILE):
        check_version(f"The run folder {store.url}", identity.get("version"), RUN_VERSION)
        return _run(store)
    if (record := store.read_json(EXPORT_FILE)) is not None:
        return _export(ExportedModel(store, record))
    if found := open_dataset(location):
        splits = {name: _split(split, rows) for name, split in zip(("train", "val"), found, strict=True) if split}
        totals: Report = {key: [split.get(key) for split in splits.values()] for key in ("documents", "tokens", "rows")}
        sums = {key: sum(values) for key, values in totals.items() if None not in values}
        ok = not any(split["faults"] for split in splits.values())
        return {"type": "data set", "path": store.url, "ok": ok, **sums, "splits": splits}
    if re.search(r"(^|/)(step-\d+|checkpoints)/?$", location) or store.list("checkpoints"):
        checkpoints = [_checkpoint(checkpoint) for checkpoint in find_checkpoints(location)]
        ok = not any("fault" in checkpoint for checkpoint in checkpoints)
        return {"type": "checkpoint", "path": store.url, "ok": ok, "checkpoints": checkpoints}
    raise UserError(f"There is no data set, run or checkpoint at {location}.")


def _export(model: ExportedModel) -> Report:
    about = {key: model.record[key] for key in ("version", "made_from", "weights") if key in model.record}
    about |= {"objective": model.description.objective.name, "tokenizer": model.tokenizer_name}
    try:
        model.verify()
    except Corrupt as error:
        about["fault"] = str(error)
    return {"type": "exported model", "path": model.name, "ok": "fault" not in about, **about}


def _checkpoint(checkpoint: Checkpoint) -> Report:
    report: Report = {"step": checkpoint.id.step, "attempt": checkpoint.id.attempt}
    try:
        checkpoint.verify()
    except Corrupt as error:
        return report | {"fault": str(error)}
    manifest, state = checkpoint.manifest, checkpoint.state
    weights = [math.prod(entry["shape"]) for name, entry in checkpoint.index.items() if name.startswith("model/")]
    return report | {
        "weights": sum(weights),
        "tokens": state["timestamp"]["token"],
        "bytes": sum(record.bytes for record in manifest.files.values()),
        "tokenizer": state["tokenizer"]["name"],
        "val_loss": manifest.val_loss,
        "permanent": manifest.permanent,
    }


def _run(store: Store) -> Report:
    rollbacks = read_rollbacks(store)
    listing = list_checkpoints(store.list("checkpoints"), rollbacks)
    checkpoints = [_checkpoint(Checkpoint(store, id)) for id in listing.usable]
    attempts = read_records(store, "attempts")
    return {
        "type": "run",
        "path": store.url,
        "ok": not any("fault" in checkpoint for checkpoint in checkpoints),
        "resumes_from": next((checkpoint["step"] for checkpoint in checkpoints if "fault" not in checkpoint), None),
        "latest": _latest_metrics(store),
        "checkpoints": checkpoints,
        "unfinished_saves": [id.step for id in listing.unfinished],
        "attempts": [{key: value for key, value in attempt.items() if key != "token"} for attempt in attempts],
        "rollbacks": [rollback._asdict() for rollback in rollbacks],
    }


def _latest_metrics(store: Store) -> Report:
    try:
        lines = store.read("metrics.jsonl").split(b"\n")[:-1]  # a killed job may leave half a line
    except FileNotFoundError:
        return {}
    validated = next((line for line in reversed(lines) if b'"loss/eval"' in line), b"{}")
    latest = json.loads(validated) | json.loads(lines[-1] if lines else "{}")
    return {key: latest[key] for key in ("step", "tokens", "loss/train/total", "loss/eval") if key in latest}


def _split(split: Split, rows: int) -> Report:
    about, faults, tokenizer = split.description or {}, [], None
    shown: list[str] = []
    try:
        tokenizer = split.tokenizer()
    except Corrupt as error:
        faults.append(str(error))
    for entry in split.shards:
        try:
            shard = read_shard(split.store, entry)
            for row in range(min(rows - len(shown), entry["samples"])):
                ids = read_tokens(split, entry, shard, row).tolist()
                shown.append(tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids)))
        except Corrupt as error:
            faults.append(str(error))
    return {
        **{key: about[key] for key in ("kind", "documents", "tokens", "seq_len", "dtype") if key in about},
        "rows": split.rows,
        "shards": len(split.shards),
        "tokenizer": str(tokenizer or "not recorded"),
        "fingerprint": split.fingerprint,
        "verified_by": "checksum" if all(entry["raw_data"]["hashes"] for entry in split.shards) else "size only",
        "faults": faults,
        "first_rows": shown,
    }
