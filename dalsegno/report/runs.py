"""Gather from a run folder what the report shows of that run."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import yaml

from dalsegno.config.limits import read_stored_config
from dalsegno.report import downsample
from dalsegno.report.goodput import goodput
from dalsegno.report.marks import run_marks
from dalsegno.report.metrics import Metrics, read_metric_chunks, read_metrics
from dalsegno.report.stages import read_stage_table
from dalsegno.report.status import check_is_run, read_history
from llm.checkpoint.metric_history import METRICS_FILE, newest_history
from llm.checkpoint.records import read_rollbacks
from llm.errors import UserError
from llm.stores import Store
from llm.stores.credentials import redact
from llm.text import decode_text

_MAX_SAMPLE_STEPS = 12
_MAX_SAMPLES_PER_STEP = 16
_MAX_SAMPLE_CHARACTERS = 4000


def describe_run(store: Store, metrics_path: Path | None = None) -> dict[str, Any]:
    """Return one run's data for page.js, with credentials redacted.

    A job that reports on itself passes `metrics_path`, its own copy of the whole metrics.jsonl.
    """
    check_is_run(store)
    rollbacks = read_rollbacks(store)
    settings = _read_settings(store)
    if metrics_path is None:
        metrics = _read_latest_metrics(store)
    else:
        with metrics_path.open("rb") as file:
            metrics = read_metrics(file, str(metrics_path))
    scalars = metrics.scalars

    stage_table = read_stage_table(store)
    run: dict[str, Any] = redact(
        {
            "name": settings.get("run_name") or store.url.rpartition("/")[2],
            "location": store.url,
            "settings": settings,
            "marks": run_marks(store, rollbacks, metrics, stage_table["stages"]),
            "plan": stage_table,
            "samples": _read_samples(store, metrics.last_step),
        }
    )

    run["summary"] = _summarize(metrics)
    run["tokens"] = downsample.subsample(scalars["tokens"]) if "tokens" in scalars else [[], []]
    run["curves"] = {}
    for key, metric in scalars.items():
        if key != "tokens":
            run["curves"][redact(key)] = downsample.curve(metric)
    run["time"] = metrics.time.breakdown()
    history = read_history(store)
    run["held"] = {"seconds": history.time_spent(), "unrecorded": history.num_unrecorded}
    if (share := goodput(run["held"]["seconds"])) is not None:
        run["summary"]["goodput"] = share
    run["experts"] = []
    for layer, loads in sorted(metrics.expert_loads.items()):
        run["experts"].append({"block": layer, **downsample.heatmap(loads)})
    return run


def _read_latest_metrics(store: Store) -> Metrics:
    """Read metrics.jsonl, or the newest checkpoint's history if that goes further.

    In an object store the checkpoint always comes first, because metrics.jsonl is written only when a job ends.
    """
    history = newest_history(store) if store.local_path() is None else None
    metrics = Metrics()
    if history is None:
        with contextlib.suppress(FileNotFoundError), store.open(METRICS_FILE) as file:
            metrics = read_metrics(file, f"{store.url}/{METRICS_FILE}")
        history = newest_history(store, after_step=metrics.last_step)
    if history is None:
        return metrics
    return read_metric_chunks(history.chunks(), f"the metrics of the newest checkpoint in {store.url}")


def _summarize(metrics: Metrics) -> dict[str, Any]:
    """Return the last finite value of each metric, or for throughput the median."""
    summary: dict[str, Any] = {}
    for key, metric in metrics.scalars.items():
        if metric.last is not None:
            _, last_value = metric.last
            summary[key] = metric.median() if key.startswith("throughput/") else last_value
    summary["step"] = metrics.last_step
    summary["skips"] = metrics.skipped_steps.count
    return summary


def _read_samples(store: Store, last_step: int) -> dict[str, Any]:
    """Return how many steps have generated samples, and the samples of some evenly spaced ones."""
    keys_by_step = {}
    for key in store.list("samples"):
        match = re.fullmatch(r"samples/step-(\d+)\.jsonl", key)
        if match and int(match[1]) <= last_step:  # a later step was lost to a preemption or a rollback
            keys_by_step[int(match[1])] = key

    steps = sorted(keys_by_step)
    shown = []
    for index in downsample.evenly_spaced(len(steps), _MAX_SAMPLE_STEPS):
        step = steps[index]
        shown.append({"step": step, **_read_sample_file(store, keys_by_step[step])})
    return {"count": len(steps), "shown": shown}


def _read_sample_file(store: Store, key: str) -> dict[str, Any]:
    """Return the `count` of samples in the file, and the `texts` of the first few."""
    file_name = f"{store.url}/{key}"
    lines = [line for line in decode_text(store.read(key), file_name).split("\n") if line.strip()]
    try:
        texts = [_prompt_and_continuation(json.loads(line)) for line in lines[:_MAX_SAMPLES_PER_STEP]]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{file_name} needs a JSON object with `prompt` and `text` on each line. Remove it.") from None
    return {"count": len(lines), "texts": texts}


def _prompt_and_continuation(sample: dict[str, Any]) -> list[str]:
    # Redact before truncating, because half a secret would not be recognised.
    prompt = redact(sample["prompt"])
    text = redact(sample["text"])
    if len(text) > _MAX_SAMPLE_CHARACTERS:
        text = text[:_MAX_SAMPLE_CHARACTERS] + " […]"
    if text.startswith(prompt):
        return [prompt, text.removeprefix(prompt)]
    return ["", text]


def _read_settings(store: Store) -> dict[str, str]:
    """Return the run's config.yaml as text by dotted key."""
    file_name = f"{store.url}/config.yaml"
    try:
        config = read_stored_config(store, "config.yaml")
    except FileNotFoundError:
        return {}  # the first launch has not written it yet
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict):
        raise UserError(f"{file_name} is damaged. Remove it, or launch the run again, which rewrites it.")
    return _flatten_to_text(redact(config))


def _flatten_to_text(section: dict[Any, Any], prefix: str = "") -> dict[str, str]:
    """An empty section is kept, as `{}`, since that is how a logger or callback is switched on."""
    settings = {}
    for key, value in section.items():
        dotted_key = f"{prefix}{key}"
        if isinstance(value, dict) and value:
            settings.update(_flatten_to_text(value, f"{dotted_key}."))
        elif isinstance(value, str):
            settings[dotted_key] = value
        else:
            settings[dotted_key] = json.dumps(value, default=str, ensure_ascii=False)
    return settings
