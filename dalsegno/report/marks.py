"""The events that the report marks on its charts, each with the command that shows its batch, if it has one."""

import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dalsegno.report.metrics import Metrics
from llm.checkpoint.records import Rollback, record_key, record_numbers
from llm.stores import Store
from llm.stores.credentials import redact

Mark = dict[str, Any]  # an event's `kind`, `step` and `text`, and perhaps a `command`

_PARALLEL_READS = 16


def run_marks(store: Store, rollbacks: list[Rollback], metrics: Metrics, stages: list[dict[str, Any]]) -> list[Mark]:
    """Return a run's stage boundaries, restarts, rollbacks, skipped steps and spikes, in order."""
    marks = _rollback_and_restart_marks(store, rollbacks, metrics.last_step)
    marks += _skip_marks(store, metrics)
    boundaries = set()
    for stage in stages[1:]:
        boundaries.add(stage["start_step"])
        if stage["start_step"] <= metrics.last_step:
            marks.append({"kind": "stage", "step": stage["start_step"], "text": f"Stage {stage['name']} follows"})
    for spike in metrics.spike_finder.spikes:
        if spike.step - 1 not in boundaries:  # a new mixture or length has another loss
            text = f"The loss spiked from {spike.baseline:.3f} to {spike.loss:.3f}"
            marks.append({"kind": "spike", "step": spike.step, "text": text, "command": _command(store, spike.step)})
    return sorted(marks, key=lambda mark: mark["step"])


def _command(store: Store, step: int, attempt: int | None = None) -> str:
    """The command that shows a step's batch. After a rollback, only `attempt` saw the batch in question."""
    words = ["dalsegno", "batch", redact(store.url), "--step", str(step)]
    if attempt is not None:
        words += ["--attempt", str(attempt)]
    return shlex.join(words)


def _rollback_and_restart_marks(store: Store, rollbacks: list[Rollback], last_step: int) -> list[Mark]:
    """Every attempt but the first follows either a rollback or a restart."""
    numbers = record_numbers(store, "attempts")
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:  # a preemptible run may have hundreds
        records = list(pool.map(store.read_json, [record_key("attempts", number) for number in numbers]))
    attempts = {}
    for number, record in zip(numbers, records, strict=True):
        if record and "start_step" in record:  # otherwise it ended during start-up
            attempts[number] = record

    marks = []
    for rollback in rollbacks:
        text = f"Rolled back at step {rollback.noticed}: {rollback.reason}"
        next_attempt = attempts.pop(rollback.attempt + 1, None)
        if next_attempt:
            text += f". Resumed from step {next_attempt['start_step']}"
        command = _command(store, rollback.onset, rollback.attempt)
        marks.append({"kind": "rollback", "step": rollback.onset, "text": text, "command": command})

    restarts = list(attempts.items())[1:]
    for number, record in restarts:
        if record["start_step"] >= last_step:
            continue  # it trained nothing
        noun = "ranks" if record["ranks"] > 1 else "rank"
        text = f"Restarted as attempt {number} on {record['ranks']} {noun}, {record['started']}"
        marks.append({"kind": "restart", "step": record["start_step"], "text": text})
    return marks


def _skip_marks(store: Store, metrics: Metrics) -> list[Mark]:
    marks = []
    for step, count in metrics.skipped_steps.counts():
        text = "Skipped: not finite" if count == 1 else f"{count} steps skipped from here on"
        marks.append({"kind": "skip", "step": step, "text": text, "command": _command(store, step)})
    return marks
