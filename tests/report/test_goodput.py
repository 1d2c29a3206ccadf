"""Where a run's time went, on examples that are worked by hand, and whether its job is alive."""

import dataclasses
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dalsegno.report import liveness
from dalsegno.report.goodput import goodput, time_spent
from dalsegno.report.status import run_status
from llm.checkpoint.lock import FolderLock
from llm.checkpoint.requests import RequestInbox
from llm.checkpoint.status import SaveMark, StatusRecord, read_status_records, status_key, write_status_record
from llm.errors import Corrupt, UserError
from llm.stores import open_store

EXAMPLES = Path(__file__).parent.parent / "checkpoint/examples"


def record(attempt=1, job="a", job_started=0, started=0, updated=0, start_step=0, step=0, seconds=(0, 0, 0, 0), **rest):
    seconds = dict(zip(("startup", "steps", "saves", "validation"), seconds, strict=True))
    host = rest.pop("host", "elsewhere")
    return StatusRecord(
        attempt, job, host, job_started, started, updated, start_step, step, 100, seconds=seconds, **rest
    )


# A step takes 2 s up to step 20, and 4 s after it. The first attempt's first step also compiles for 30 s.
WORKED_EXAMPLE = [
    # Saves step 10, and is killed after step 15.
    record(1, "a", 1000, 1001, 1090, 0, 15, (20, 60, 3, 4), first_step_seconds=32, saves=(SaveMark(10, 50, 0),)),
    # Started 9 s later by the same launcher. Saves steps 20 and 25, diverges after step 30, and goes back to step 20.
    record(2, "a", 1000, 1099, 1180, 10, 30, (10, 60, 6, 4), saves=(SaveMark(20, 20, 0), SaveMark(25, 40, 0))),
    record(3, "a", 1000, 1180, 1228, 20, 30, (5, 40, 3, 0), saves=(SaveMark(30, 40, 0),)),
    # Another job, after a time in the queue, on a machine whose clock is behind. Saves step 35, and is at step 40.
    record(4, "b", 500, 500, 572, 30, 40, (25, 40, 3, 4), saves=(SaveMark(35, 20, 0),)),
]


@pytest.mark.parametrize(("resume_step", "lost_at_the_end"), [(None, 0), (35, 20)])
def test_the_worked_example(resume_step, lost_at_the_end):
    seconds = time_spent(WORKED_EXAMPLE, {1: 0, 2: 10, 3: 20, 4: 30}, resume_step)
    assert seconds == {
        "kept_steps": 20 * 2 + 20 * 4 - lost_at_the_end,
        "lost_steps": 5 * 2 + 10 * 4 + lost_at_the_end,
        "startups": (1 + 20 + 30) + (9 + 10) + 5 + 25,
        "saves": 15,
        "validation": 12,
        "other": 2 + 1,
    }
    assert goodput(seconds) == (120 - lost_at_the_end) / ((1228 - 1000) + (572 - 500))


def test_a_return_to_an_old_checkpoint_loses_the_steps_of_several_attempts():
    seconds = time_spent(WORKED_EXAMPLE, {1: 0, 2: 10, 3: 20, 4: 30, 5: 5}, None)
    assert (seconds["kept_steps"], seconds["lost_steps"]) == (10, 160)


@pytest.fixture
def store(tmp_path):
    store = open_store(tmp_path)
    store.write_json("run.json", {"version": 2})
    return store


class FakeTime:
    """Stands in for the `time` module. `on_sleep` is what happens in the world meanwhile."""

    def __init__(self, on_sleep):
        self.now = 1e9
        self.on_sleep = on_sleep

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds
        self.on_sleep()


@pytest.mark.parametrize("clock_offset", [-1e7, -600, 600, 1e7])
@pytest.mark.parametrize("is_alive", [True, False])
def test_a_job_on_a_machine_with_another_clock_is_judged_by_its_heartbeat(store, monkeypatch, clock_offset, is_alive):
    def beat():
        write_status_record(store, record(updated=clock.now + clock_offset))

    clock = FakeTime(beat if is_alive else lambda: None)
    monkeypatch.setattr(liveness, "time", clock)
    beat()
    store.write(".lock", b"")  # which this file system does not share between machines
    status = run_status(store)
    assert status["state"] == ("running" if is_alive else "lost")
    assert not is_alive or status["heartbeat_age_seconds"] == 0


def test_a_free_lock_tells_at_once_but_not_during_a_rollback_and_looking_does_not_release_it(store):
    here = record(updated=time.time(), host=socket.gethostname())
    write_status_record(store, here)
    lock = FolderLock(store.local_path())
    assert lock.acquire()
    assert run_status(store)["state"] == "running"
    try_to_lock = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    rival = subprocess.run([sys.executable, "-S", "-c", try_to_lock, store.local_path(".lock")], capture_output=True)
    assert b"Errno" in rival.stderr
    lock.release()
    assert run_status(store)["state"] == "lost"
    write_status_record(store, dataclasses.replace(here, ending="rolled_back", updated=time.time()))
    assert run_status(store)["state"] == "running"


def test_a_record_that_is_damaged_or_too_new_is_named(store):
    store.write_json(status_key(1), {"version": 1})
    with pytest.raises(Corrupt, match=r"00001\.json is damaged"):
        run_status(store)
    store.write_json(status_key(1), {"version": 2})
    with pytest.raises(UserError, match="Upgrade"):
        run_status(store)


def test_the_stored_examples_of_a_status_record_and_a_request_are_read():
    store = open_store(EXAMPLES / "status-version-1")
    [stored] = read_status_records(store)
    assert (stored.stopped_by, [mark.step for mark in stored.saves]) == ("request", [98, 157, 201])
    assert goodput(time_spent([stored], {1: 0}, 201)) == pytest.approx(26.15 / 95.55, abs=1e-3)
    inbox = RequestInbox(store, stored.job, 1)
    inbox.poll()
    assert inbox.wants("save")


def test_a_run_of_release_1_has_a_status_that_says_what_is_missing(tmp_path):
    store = open_store(shutil.copytree(EXAMPLES / "version-1/run", tmp_path / "run"))
    before = store.list()
    status = run_status(store)
    assert (status["state"], status["step"], status["goodput"], status["restarts"]) == ("finished", 2, None, 0)
    assert status["loss"] > 0 and len(status["not_recorded"]) == 2
    assert store.list() == before
