"""`dalsegno status`, `save` and `stop` on real runs."""

import functools
import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from callbacks.stop_coordinator import StopCoordinator
from dalsegno.commands.asking import ask
from dalsegno.launch.notes import NOTES_VARIABLE, read_note
from dalsegno.report.runs import describe_run
from dalsegno.report.status import run_status
from dalsegno.training.signals import START_TIME_VARIABLE
from llm.checkpoint.requests import RequestInbox, request_key, send_request
from llm.checkpoint.status import read_status_record, read_status_records, write_status_record
from llm.errors import RunError, Unavailable
from llm.stores import open_store
from tests.harness import ADAM, ROOT, assert_identical
from tests.hooks import At, Poison, crash, kill, terminate, wait_for_file
from tests.report.test_goodput import record


def wait_for_request(action, state):
    """Pause rank 0 until it has fetched a request."""
    coordinator = next(callback for callback in state.callbacks if isinstance(callback, StopCoordinator))
    has_arrived = coordinator.wants_save if action == "save" else coordinator.reasons["request"]
    while not has_arrived():
        time.sleep(0.02)


def wait_for_record(location, attempt, step, state):
    """Pause rank 0 until its status record is stored, and has reached `step`."""
    while (stored := read_status_record(open_store(location), attempt)) is None or stored.step < step:
        time.sleep(0.02)


def once_asked(step, action):
    return At(step, functools.partial(wait_for_request, action))


def wait_until_running(run, attempt=1):
    run.launch.wait_until(lambda: read_status_record(run.store, attempt) is not None)


def test_a_save_and_a_stop_reach_all_ranks_and_leave_the_weights_course_alone(
    new_run, reference, url, tmp_path, request
):
    run = new_run(*ADAM, "save_interval=null", "save_num_checkpoints_to_keep=-1", url=url)
    (tmp_path / "notes").mkdir()
    # The signal that comes with the request does not make the stop one that a launcher may undo.
    in_step_4 = At(4, functools.partial(wait_for_file, tmp_path / "four"))
    hooks = [once_asked(1, "save"), in_step_4, once_asked(4, "stop"), At(4, terminate)]
    variables = {NOTES_VARIABLE: str(tmp_path / "notes"), "DALSEGNO_GRACE": "300"}
    launch = run.start(hooks=hooks, ranks=2, environment=lambda rank: variables)
    request.addfinalizer(launch.kill)
    wait_until_running(run)
    assert ask(run.store, "save", 120) == {"action": "save", "done": True, "step": 1}
    status = run_status(run.store)
    assert (status["state"], status["checkpoint_step"]) == ("running", 1)
    launch.wait_until((tmp_path / "four.waiting").exists)  # or the request might reach an earlier step
    (tmp_path / "four").touch()
    assert ask(run.store, "stop", 120)["step"] == 4
    launch.expect(75)
    assert run.saved_steps() == [1, 4] and run.store.list("requests") == {}
    assert all(read_note(tmp_path / "notes", rank).is_final for rank in range(2))
    status = run_status(run.store)
    assert (status["state"], status["stopped_by"], status["step"]) == ("stopped", "request", 4)
    assert status["loss"] == run.metrics("loss/train/total")[4]

    before = run.store.list()
    with pytest.raises(RunError, match=r"No job is running .* stopped, at step 4"):
        ask(run.store, "stop", 120)
    assert run.store.list() == before

    send_request(run.store, "stop", read_status_record(run.store, 1).job)  # as if it had come too late
    run.start(hooks=[At(5, functools.partial(wait_for_file, tmp_path / "go"))], ranks=2)
    request.addfinalizer(run.launch.kill)
    run.launch.wait_until(lambda: run.store.list("requests") == {})
    (tmp_path / "go").touch()
    run.launch.expect(0)
    assert_identical(run, reference(*ADAM, ranks=2))
    assert run_status(run.store)["state"] == "finished"


def test_a_request_outlives_a_restart_of_the_ranks_and_a_rollback(new_run, request):
    run = new_run("callbacks.nan_guard={max_skips: 1}")
    variables = {START_TIME_VARIABLE: str(time.time())}  # as a launcher that restarts its ranks sets it
    launch = run.start(hooks=[once_asked(1, "stop"), At(1, kill)], environment=lambda rank: variables)
    request.addfinalizer(launch.kill)
    wait_until_running(run)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(ask, run.store, "stop", 120)
        assert launch.codes() == [-9]
        run.train(hooks=[once_asked(1, "stop"), Poison([0])], environment=lambda rank: variables, code=75)
        assert answer.result()["step"] == 1
    assert [record.ending for record in read_status_records(run.store)] == [None, "rolled_back", "stopped"]
    status = run_status(run.store)
    assert (status["restarts"], status["rollbacks"]) == (1, 1)


def test_the_time_of_a_run_that_is_killed_and_then_fails(new_run):
    run = new_run("save_interval=3ba")

    def stored_and_recorded(attempt, step):
        return At(step + 1, functools.partial(wait_for_record, run.location, attempt, step), "batch_start")

    wait_for_save = At(5, wait_for_checkpoint)
    assert run.start(hooks=[stored_and_recorded(1, 4), wait_for_save, At(5, kill)]).codes() == [-9]
    first_step_times = run.metrics("time/step")
    status = run_status(run.store)
    assert (status["state"], status["step"], status["checkpoint_step"]) == ("lost", 4, 3)
    assert status["seconds"]["lost_steps"] == pytest.approx(first_step_times[4])

    assert run.start(hooks=[At(5, crash)]).codes() == [1]
    second_step_times = run.metrics("time/step")
    status = run_status(run.store)
    assert (status["state"], status["error"]) == ("failed", "ZeroDivisionError: planted")

    run.train()
    status = run_status(run.store)
    seconds = status["seconds"]
    assert (status["state"], status["step"], status["restarts"], status["not_recorded"]) == ("finished", 6, 2, [])
    assert seconds["lost_steps"] == pytest.approx(first_step_times[4] + second_step_times[4])
    times = run.metrics("time/step")
    first_steps = min(times[1], (times[2] + times[3] + first_step_times[4]) / 3) + min(
        times[4], (times[5] + times[6]) / 2
    )
    assert seconds["kept_steps"] == pytest.approx(first_steps + times[2] + times[3] + times[5] + times[6])
    held = sum(record.updated - record.job_started for record in read_status_records(run.store))
    assert status["goodput"] == pytest.approx(seconds["kept_steps"] / held)
    assert min(seconds.values()) > 0
    assert describe_run(run.store)["held"] == {"seconds": seconds, "unrecorded": 0}

    program = "import sys; from dalsegno.commands.cli import main; sys.modules['torch'] = None; main()"
    output = subprocess.check_output([sys.executable, "-c", program, "status", run.location, "--json"], cwd=ROOT)
    assert json.loads(output)["goodput"] == status["goodput"]


def wait_for_checkpoint(state):
    next(callback for callback in state.callbacks if hasattr(callback, "saver")).saver.wait()


@pytest.fixture
def store(tmp_path):
    """The folder of a run whose first attempt, of job `a`, is alive on another machine."""
    store = open_store(tmp_path)
    store.write_json("run.json", {"version": 2})
    store.write_json("attempts/00001.json", {"start_step": 0})
    write_status_record(store, record(updated=time.time()))
    return store


def test_a_request_stands_after_a_time_out_and_is_withdrawn_if_the_job_fails(store, monkeypatch):
    with pytest.raises(Unavailable, match="has not answered"):
        ask(store, "save", 0)
    assert ask(store, "stop", None)["done"] is False
    assert len(store.list("requests")) == 2

    def fail_meanwhile(seconds):
        write_status_record(store, record(ending="failed", error="planted"))

    monkeypatch.setattr("dalsegno.commands.asking.time", SimpleNamespace(monotonic=lambda: 0, sleep=fail_meanwhile))
    with pytest.raises(RunError, match=r"failed \(planted\) before it could save"):
        ask(store, "save", 120)
    assert len(store.list("requests")) == 2


def test_a_request_is_carried_out_once_and_a_superseded_attempt_deletes_none(store):
    answered = send_request(store, "save", "a")
    write_status_record(store, record(answers={answered: 3}))
    store.write_json("attempts/00002.json", {})
    restarted = RequestInbox(store, "a", 2)
    restarted.poll()
    assert not restarted.wants("save")
    restarted.delete_obsolete()

    store.write_json("attempts/00003.json", {})
    for_newer_job = send_request(store, "stop", "b")
    restarted.poll()
    restarted.delete_obsolete()
    assert not restarted.wants("stop") and list(store.list("requests")) == [request_key(for_newer_job)]
