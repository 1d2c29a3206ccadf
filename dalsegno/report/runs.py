"""What the page shows of one run, gathered from its folder."""

import gzip
import io
import json
import logging
import re
from typing import Any

import numpy as np
import yaml

from dalsegno.report import reduce
from dalsegno.report.columns import Metrics, read_metrics
from llm.checkpoint.reader import Checkpoint, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, Rollback, read_records, read_rollbacks, record_numbers
from llm.credentials import redact
from llm.errors import Corrupt, UserError, check_version
from llm.stores import Store
from llm.text import decode_text

log = logging.getLogger("dalsegno")
_SAMPLE_STEPS, _SAMPLES, _SAMPLE_LENGTH = 12, 16, 4000
_NOT_CURVES = ("step", "tokens", "guard/", "time/")


def describe_run(store: Store, disk: Store | None = None) -> dict[str, Any]:
    """`disk` is where a job that is just ending has its own metrics.jsonl."""
    identity = store.read_json(RUN_FILE)
    if not isinstance(identity, dict):
        raise UserError(f"There is no run at {store.url}. Give a run's save_folder, which holds {RUN_FILE}.")
    check_version(f"The run folder {store.url}", identity.get("version"), RUN_VERSION)
    rollbacks, settings = read_rollbacks(store), _settings(store)
    metrics = _metrics(store, disk or store, rollbacks)
    numbers, last = metrics.numbers, metrics.last_step
    skipped = numbers["guard/skipped"].steps if "guard/skipped" in numbers else np.zeros(0, int)
    marks = _marks(store, rollbacks, last)
    marks += [
        {"kind": "skip", "step": step, "text": "Skipped: not finite" if n == 1 else f"{n} steps skipped from here on"}
        for step, n in reduce.clusters(skipped)
    ]
    texts = {
        "name": settings.get("run_name") or store.url.rpartition("/")[2],
        "location": store.url,
        "settings": settings,
        "marks": sorted(marks, key=lambda mark: mark["step"]),
        "samples": _samples(store, last),
    }
    return redact(texts) | {
        "summary": _summary(metrics) | {"skips": len(skipped)},
        "tokens": reduce.thinned(numbers["tokens"]) if "tokens" in numbers else [[], []],
        "curves": {redact(k): reduce.curve(own) for k, own in numbers.items() if not k.startswith(_NOT_CURVES)},
        "time": reduce.time_split(numbers),
        "experts": [{"block": block, **reduce.heat(loads)} for block, loads in sorted(metrics.loads.items())],
    }


def _metrics(store: Store, disk: Store, rollbacks: list[Rollback]) -> Metrics:
    """From metrics.jsonl, unless the newest checkpoint's copy goes further, as it may in an object store."""
    try:
        with disk.open("metrics.jsonl") as file:
            metrics = read_metrics(file, f"{disk.url}/metrics.jsonl")
    except FileNotFoundError:
        metrics = Metrics()
    for id in list_checkpoints(store.list("checkpoints"), rollbacks).usable:
        if id.step <= metrics.last_step:
            break
        try:
            packed = Checkpoint(store, id).read("metrics.jsonl.gz")
        except Corrupt as error:
            log.warning(f"Passing over the metrics in the checkpoint of {id}: {error}.")
        else:
            with gzip.open(io.BytesIO(packed)) as copy:
                return read_metrics(io.BufferedReader(copy), f"the checkpoint of {id}")
    return metrics


def _summary(metrics: Metrics) -> dict[str, Any]:
    finite = {key: column.finite().values for key, column in metrics.numbers.items()}
    latest = {key: float(values[-1]) for key, values in finite.items() if len(values)}
    usual = {key: float(np.median(finite[key])) for key in latest if key.startswith("throughput/")}
    return latest | usual | {"step": metrics.last_step}


def _marks(store: Store, rollbacks: list[Rollback], last: int) -> list[dict[str, Any]]:
    attempts = zip(record_numbers(store, "attempts"), read_records(store, "attempts"), strict=False)
    started = {number: record for number, record in attempts if "start_step" in record}  # the rest died before that
    marks = []
    for rollback in rollbacks:
        text = f"Rolled back at step {rollback.noticed}: {rollback.reason}"
        if after := started.pop(rollback.attempt + 1, None):
            text += f". Went on from step {after['start_step']}"
        marks.append({"kind": "rollback", "step": rollback.onset, "text": text})
    for number, record in list(started.items())[1:]:
        if record["start_step"] < last:  # or it has trained nothing, like the relaunch of a finished run
            ranks = f"{record['ranks']} rank{'s' * (record['ranks'] > 1)}"
            text = f"Restarted as attempt {number} on {ranks}, {record['started']}"
            marks.append({"kind": "restart", "step": record["start_step"], "text": text})
    return marks


def _samples(store: Store, last: int) -> dict[str, Any]:
    found = (re.fullmatch(r"samples/step-(\d+)\.jsonl", key) for key in store.list("samples"))
    keys = {int(match[1]): match[0] for match in found if match and int(match[1]) <= last}  # later steps were lost
    steps, shown = sorted(keys), []
    for step in (steps[index] for index in reduce.spread(len(steps), _SAMPLE_STEPS)):
        name = f"{store.url}/{keys[step]}"
        lines = [line for line in decode_text(store.read(keys[step]), name).split("\n") if line.strip()]
        try:
            texts = [_sample(json.loads(line)) for line in lines[:_SAMPLES]]
        except (ValueError, KeyError, TypeError, AttributeError):
            raise UserError(f"{name} needs a JSON object with `prompt` and `text` on each line. Remove it.") from None
        shown.append({"step": step, "count": len(lines), "texts": texts})
    return {"count": len(steps), "shown": shown}


def _sample(row: dict[str, Any]) -> list[str]:
    """The prompt and what follows it. Redacted before it is cut, since half a secret would not be recognised."""
    prompt, text = redact(row["prompt"]), redact(row["text"])
    text = text[:_SAMPLE_LENGTH] + " […]" * (len(text) > _SAMPLE_LENGTH)
    return [prompt, text.removeprefix(prompt)] if text.startswith(prompt) else ["", text]


def _settings(store: Store) -> dict[str, str]:
    name = f"{store.url}/config.yaml"
    try:
        tree = yaml.safe_load(decode_text(store.read("config.yaml"), name))
    except FileNotFoundError:
        return {}  # the first launch has not come that far
    except yaml.YAMLError:
        tree = None
    if not isinstance(tree, dict):
        raise UserError(f"{name} is damaged. Remove it, or launch the run again, which writes it anew.")

    def flatten(prefix: str, value: Any) -> dict[str, str]:
        if isinstance(value, dict) and value:
            return {
                path: text for key, item in value.items() for path, text in flatten(f"{prefix}.{key}", item).items()
            }
        return {prefix[1:]: value if isinstance(value, str) else json.dumps(value, default=str, ensure_ascii=False)}

    return flatten("", redact(tree))
