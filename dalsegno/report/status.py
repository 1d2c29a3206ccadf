"""Work out a run's state from its folder, for `dalsegno status` and the report. Nothing is written."""

import contextlib
import json
import time
from dataclasses import dataclass
from typing import Any

from dalsegno.report.goodput import goodput, time_spent
from dalsegno.report.liveness import Sighting, folder_is_locked, look_for_job
from llm.checkpoint.manifest import CheckpointId
from llm.checkpoint.metric_history import MetricHistory, read_last_lines
from llm.checkpoint.reader import Checkpoint, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, read_rollbacks, record_key, record_numbers
from llm.checkpoint.status import StatusRecord, read_status_records
from llm.config.base import parse_time
from llm.errors import UserError, check_version
from llm.stores import Store

_STATE_OF_ENDING = {"finished": "finished", "stopped": "stopped", "failed": "failed", "superseded": "failed"}


@dataclass(frozen=True)
class RunHistory:
    """What a run folder says of its attempts."""

    start_steps: dict[int, int]  # by attempt, for each that got as far as training
    records: list[StatusRecord]  # oldest first. Release 1 and `build_trainer` keep none
    newest: Sighting | None  # None if the newest attempt has no record
    checkpoint: CheckpointId | None  # the one from which a launch would resume
    num_rollbacks: int

    @property
    def checkpoint_step(self) -> int:
        return 0 if self.checkpoint is None else self.checkpoint.step

    @property
    def num_unrecorded(self) -> int:
        return len(self.start_steps) - len(self.records)

    def time_spent(self) -> dict[str, float]:
        is_training = self.newest is not None and self.newest.is_alive and self.newest.record.ending is None
        return time_spent(self.records, self.start_steps, None if is_training else self.checkpoint_step)


def check_is_run(store: Store) -> None:
    identity = store.read_json(RUN_FILE)
    if not isinstance(identity, dict):
        raise UserError(
            f"There is no run at {store.url}. Give a run's save_folder, which contains {RUN_FILE} once its first job "
            "has started up."
        )
    check_version(f"The run folder {store.url}", identity.get("version"), RUN_VERSION)


def read_history(store: Store) -> RunHistory:
    attempts = record_numbers(store, "attempts")
    records = read_status_records(store)
    start_steps = {record.attempt: record.start_step for record in records}
    for attempt in set(attempts) - set(start_steps):
        attempt_record = store.read_json(record_key("attempts", attempt)) or {}
        if "start_step" in attempt_record:
            start_steps[attempt] = attempt_record["start_step"]

    newest = None
    if records and records[-1].attempt == max(start_steps):
        newest = look_for_job(store, records[-1])
        records[-1] = newest.record
    rollbacks = read_rollbacks(store)
    usable = list_checkpoints(store.list("checkpoints"), rollbacks).usable
    num_rollbacks = sum(rollback.attempt + 1 in start_steps for rollback in rollbacks)
    return RunHistory(start_steps, records, newest, usable[0] if usable else None, num_rollbacks)


def run_status(store: Store) -> dict[str, Any]:
    """What `dalsegno status --json` prints. The keys are always the same, and None stands for what is not known."""
    check_is_run(store)
    history = read_history(store)
    seconds = history.time_spent()
    status = {
        "state": None,
        "stopped_by": None,
        "error": None,
        "step": None,
        "total_steps": None,
        "loss": None,
        "tokens_per_sec": None,
        "seconds_left": None,
        "heartbeat_age_seconds": None,
        "checkpoint_step": None if history.checkpoint is None else history.checkpoint.step,
        "checkpoint_age_seconds": _checkpoint_age(store, history),
        "restarts": max(len(history.start_steps) - 1 - history.num_rollbacks, 0),
        "rollbacks": history.num_rollbacks,
        "goodput": goodput(seconds),
        "seconds": seconds if history.records else None,
        "not_recorded": _describe_gaps(history),
    }
    if history.newest is None:
        return status | _progress_without_record(store, history)
    return status | _progress(history.newest, history)


def _progress(sighting: Sighting, history: RunHistory) -> dict[str, Any]:
    record = sighting.record
    state = "running" if sighting.is_alive else _STATE_OF_ENDING.get(record.ending or "", "lost")
    if state in ("lost", "failed") and history.checkpoint_step >= record.total_steps:
        state = "finished"  # the job ended after its last save
    latest = record
    if record.first_step_ended is None:  # it has no figures of its own yet
        latest = next((older for older in reversed(history.records) if older.first_step_ended is not None), record)
    return {
        "state": state,
        "stopped_by": record.stopped_by,
        "error": record.error,
        "step": max(record.step, history.checkpoint_step),  # a record may be a heartbeat behind
        "total_steps": record.total_steps,
        "loss": latest.loss if latest.step == record.step else None,
        "tokens_per_sec": latest.tokens_per_sec,
        "seconds_left": 0.0 if state == "finished" else record.seconds_left,
        "heartbeat_age_seconds": max(sighting.now - record.updated, 0),
    }


def _progress_without_record(store: Store, history: RunHistory) -> dict[str, Any]:
    """What the metrics, the newest checkpoint and the lock tell."""
    lines = read_last_lines(store)
    is_finished = False
    total_steps = None
    if history.checkpoint is not None:
        checkpoint = Checkpoint(store, history.checkpoint)
        total_steps = checkpoint.state.get("total_steps")
        is_finished = _is_last_step(checkpoint.state)
        if _last_metrics(lines).get("step", 0) < history.checkpoint_step:
            lines = MetricHistory.from_checkpoint(checkpoint).last_lines()
    metrics = _last_metrics(lines)

    state = "finished" if is_finished else "stopped"
    if folder_is_locked(store):
        state = "running"
    return {
        "state": state,
        "step": metrics.get("step", history.checkpoint_step),
        "total_steps": history.checkpoint_step if is_finished else total_steps,
        "loss": metrics.get("loss/train/total"),
        "tokens_per_sec": metrics.get("throughput/tokens_per_sec"),
    }


def _last_metrics(lines: list[bytes]) -> dict[str, Any]:
    """The last line that is whole. A live job may be rewriting the very last."""
    for line in reversed(lines):
        with contextlib.suppress(ValueError):
            return json.loads(line)
    return {}


def _is_last_step(state: dict[str, Any]) -> bool:
    """Whether a checkpoint's `state.json` is of the step at which its job was to end."""
    if "total_steps" in state:
        return state["step"] >= state["total_steps"]
    # Version 1 has only the duration.
    config = state["config"]
    amount, unit = parse_time(config["max_duration"])
    num_sequences = state["timestamp"]["sample"]
    done = {"ba": state["step"], "tok": num_sequences * config["max_seq_len"]}
    return unit in done and done[unit] >= amount


def _checkpoint_age(store: Store, history: RunHistory) -> float | None:
    checkpoint = history.checkpoint
    if checkpoint is None:
        return None
    now = time.time() if history.newest is None else history.newest.now
    for record in history.records:
        if record.attempt == checkpoint.attempt:
            if checkpoint.step > record.step:  # saved since the last heartbeat
                return max(now - record.updated, 0)
            for mark in record.saves:
                if mark.step == checkpoint.step:
                    return max(now - mark.time, 0)
    manifest = store.local_path(checkpoint.key("manifest.json"))
    if manifest is not None:
        with contextlib.suppress(FileNotFoundError):  # a live job may have deleted it by now
            return max(time.time() - manifest.stat().st_mtime, 0)
    return None


def _describe_gaps(history: RunHistory) -> list[str]:
    gaps = []
    if history.newest is None:
        gaps.append("The newest attempt kept no status record, so it is not known how, or whether, it has ended.")
    if history.num_unrecorded > 0:
        gaps.append(f"Goodput leaves out the attempts that did not record their time: {history.num_unrecorded}.")
    return gaps
