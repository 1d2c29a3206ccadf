"""Tell from another process whether the job that wrote a status record is still alive."""

import socket
import time
from typing import NamedTuple

from llm.checkpoint.lock import is_locked
from llm.checkpoint.status import HEARTBEAT_SECONDS, StatusRecord, read_status_record
from llm.stores import Store

LOST_AFTER = 30.0  # seconds without a heartbeat
WATCH_SECONDS = 3 * HEARTBEAT_SECONDS
_POLL_SECONDS = 0.5


class Sighting(NamedTuple):
    """An attempt's newest record, and what follows from it."""

    record: StatusRecord
    is_alive: bool
    now: float  # by the job's clock if a heartbeat has just shown that, and otherwise by ours


def has_ended(record: StatusRecord) -> bool:
    """Whether the job has said that it ends. After a rollback it goes on."""
    return record.ending not in (None, "rolled_back")


def folder_is_locked(store: Store) -> bool | None:
    """Whether a job holds the lock of a local run folder. None where there is no lock to ask."""
    path = store.local_path()
    return None if path is None else is_locked(path)


def look_for_job(store: Store, record: StatusRecord) -> Sighting:
    """Find out whether the attempt is alive. If its record looks old, this watches it for `WATCH_SECONDS`.

    A record that looks old may only come from a clock that differs from ours. One that does not change is old.
    """
    if has_ended(record):
        return Sighting(record, False, time.time())
    locked = folder_is_locked(store)
    # Some shared file systems keep each machine's locks to itself. Between two attempts, a job releases the lock.
    if locked is False and record.host == socket.gethostname():
        record = read_status_record(store, record.attempt) or record  # it may have ended since the first reading
        if record.ending != "rolled_back":
            return Sighting(record, False, time.time())
    if abs(time.time() - record.updated) <= LOST_AFTER:
        return Sighting(record, True, max(time.time(), record.updated))

    deadline = time.monotonic() + WATCH_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
        newer = read_status_record(store, record.attempt) or record
        if newer.updated != record.updated:
            return Sighting(newer, not has_ended(newer), newer.updated)
    return Sighting(record, bool(locked), time.time())
