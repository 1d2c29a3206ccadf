"""Ask the job in a run folder to save or to stop, and wait for its answer."""

import logging
import time
from typing import Any

from dalsegno.report.liveness import has_ended, look_for_job
from dalsegno.report.status import run_status
from llm.checkpoint.requests import Action, request_key, send_request
from llm.checkpoint.status import StatusRecord, read_status_records
from llm.errors import RunError, Unavailable
from llm.stores import Store

log = logging.getLogger("dalsegno")

_POLL_SECONDS = 0.5


def ask(store: Store, action: Action, timeout: float | None) -> dict[str, Any]:
    """Return whether the request is `done`, and the `step` that was stored. With no `timeout`, do not wait."""
    record = _live_record(store, action)
    request_id = send_request(store, action, record.job)
    if timeout is None:
        return {"action": action, "done": False, "step": None}
    return {"action": action, "done": True, "step": _wait(store, action, request_id, record, timeout)}


def _live_record(store: Store, action: Action) -> StatusRecord:
    status = run_status(store)
    if status["heartbeat_age_seconds"] is None and status["state"] != "finished":
        raise RunError(
            f"No job that takes requests is running in {store.url}. A job of release 1 or of build_trainer takes none."
        )
    if status["state"] != "running":
        raise RunError(
            f"No job is running in {store.url}, so there is none to {action}. "
            f"The run is {status['state']}, at step {status['step']}."
        )
    return read_status_records(store, newest=1)[0]


def _wait(store: Store, action: Action, request_id: str, record: StatusRecord, timeout: float) -> int | None:
    """Follow the job of `record` through its attempts, until it answers or is over."""
    deadline = time.monotonic() + timeout
    job = record.job
    has_explained = False
    while True:
        records = read_status_records(store, first_attempt=record.attempt) or [record]
        own_records = [candidate for candidate in records if candidate.job == job]
        is_replaced = records[-1].job != job
        sighting = None if is_replaced else look_for_job(store, records[-1])
        record = own_records[-1] if sighting is None else sighting.record
        for candidate in [*own_records, record]:
            if request_id in candidate.answers:
                return candidate.answers[request_id]

        if sighting is None or not sighting.is_alive:
            if is_replaced or not record.may_restart:
                store.delete([request_key(request_id)])
                return _step_of_ended_job(store, action, record)
            if not has_explained:
                log.info("The job's ranks have ended. If its launcher starts them again, they will get the request.")
                has_explained = True
        if time.monotonic() >= deadline:
            raise Unavailable(
                f"The job in {store.url} has not answered within {timeout:g} s. The request stands for as long as that "
                "job lives, and no later launch will act on it."
            )
        time.sleep(_POLL_SECONDS)


def _step_of_ended_job(store: Store, action: Action, record: StatusRecord) -> int | None:
    """A job that has ended in order without seeing the request may have done what was asked all the same."""
    is_saved = record.stored_step == record.step
    if is_saved and (record.ending == "finished" or record.stopped_by == "request"):
        return record.stored_step
    if is_saved and record.ending == "stopped" and action == "save":
        return record.stored_step
    how = "was lost or replaced"
    if record.ending == "stopped":
        how = f"stopped for another reason ({record.stopped_by})"
    elif has_ended(record):
        how = "ended" if record.error is None else f"failed ({record.error})"
    raise RunError(f"The job in {store.url} {how} before it could {action}. The request is withdrawn.")
