"""A launch that is refused, or has nothing to do, harms no running job. A superseded job harms no newer one."""

import functools
import json

import pytest

from llm.checkpoint.folder import RunFolder, Superseded
from llm.checkpoint.manifest import CheckpointId, Manifest
from llm.checkpoint.records import Rollback, read_rollbacks
from llm.checkpoint.status import status_key
from llm.parallel.ranks import Ranks
from llm.stores import open_store
from tests.harness import ADAM, assert_identical
from tests.hooks import At, crash, stop_after, wait_for_file


def contents(store):
    """All files but the first attempt's status record, which it may rewrite at any time."""
    return {key: store.read(key) for key in store.list() if key != status_key(1)}


def pause_at(step, path):
    return At(step, functools.partial(wait_for_file, path))


def test_launches_that_are_refused_or_finished_write_nothing_and_the_running_job_goes_on(
    new_run, reference, url, gate, tmp_path, request
):
    run = new_run(*ADAM, url=url)
    live = run.start(hooks=[pause_at(3, tmp_path / "go")])
    request.addfinalizer(live.kill)
    live.wait_until(lambda: (tmp_path / "go.waiting").exists() and run.saved_steps() == [2])
    before = contents(run.store)
    gate.requests.clear()

    assert "absent.jsonl" in run.train("eval_tasks.quiz.path=absent.jsonl", code=2).output
    assert "already finished" in run.train("max_duration=2ba", "scheduler.t_warmup=1ba").output
    # The last moment of start-up, in code that no list of checks could know.
    assert run.start(hooks=[At(1, crash, "after_load")]).codes() == [1]
    changes = [line for line in gate.requests if not line.startswith(("GET", "HEAD"))]
    assert [line for line in changes if status_key(1) not in line] == []
    assert contents(run.store) == before

    (tmp_path / "go").touch()
    live.expect(0)
    assert_identical(run, reference(*ADAM))


def test_a_checkpoint_that_is_committed_just_before_the_claim_is_resumed_from(new_run, url, gate, tmp_path, request):
    run = new_run(*ADAM, "save_num_checkpoints_to_keep=1", url=url)
    older = run.start(hooks=[pause_at(3, tmp_path / "three"), pause_at(5, tmp_path / "five")])
    request.addfinalizer(older.kill)
    older.wait_until(lambda: run.saved_steps() == [2])

    def let_the_older_job_save():
        (tmp_path / "three").touch()
        older.wait_until(lambda: run.saved_steps() == [4])

    during_upload(gate, "attempts/00002.json", let_the_older_job_save)
    run.train()
    assert "Resuming from the checkpoint of step 2" in run.output
    assert json.loads(run.store.read("attempts/00002.json"))["start_step"] == 4
    assert list(run.metrics("lr")) == [1, 2, 3, 4, 5, 6]


def claimed(url, follows=None):
    folder = RunFolder(url, Ranks(), 0, follows)
    folder.read()
    folder.claim()
    return folder


def started(url, step=0, config=b"newer"):
    folder = claimed(url)
    folder.record_start(step, {"config.yaml": config})
    return folder


def during_upload(gate, key, action):
    """Call `action` once, when an upload of `key` has been sent but has not yet reached the store."""

    def hold(request):
        if request.method == "PUT" and request.path.endswith(key):
            gate.on_request = None
            action()

    gate.on_request = hold


def test_a_withdrawn_claim_lets_the_older_attempt_go_on(url):
    older = started(url)
    before = contents(older.store)
    newer = claimed(url)
    with pytest.raises(Superseded):
        older.check_newest()
    newer.withdraw()
    older.check_newest()
    assert contents(older.store) == before


def test_a_config_whose_upload_is_overtaken_does_not_replace_the_newer_one(url, gate):
    older = claimed(url)
    during_upload(gate, url.rpartition("/")[2] + "/config.yaml", lambda: started(url))
    with pytest.raises(Superseded):
        older.record_start(0, {"config.yaml": b"older"})
    assert older.store.read("config.yaml") == b"newer"


def test_a_trace_whose_upload_is_overtaken_does_not_replace_the_newer_one(url, gate):
    older = started(url)
    during_upload(gate, "traces/1", lambda: started(url).outputs.write("traces/1", b"newer"))
    for key in ("traces/1", "traces/2"):
        with pytest.raises(Superseded):
            older.outputs.write(key, b"older")
    assert older.store.read("traces/1") == b"newer" and list(older.store.list("traces")) == ["traces/1"]


def test_a_rollback_that_is_recorded_too_late_does_not_count_and_does_not_take_the_run_back(url, gate):
    in_time = Rollback(1, 3, 4, (24, 48), "spike")
    started(url).record_rollback(in_time)
    older = claimed(url, follows=1)
    older.record_start(2, {})
    during_upload(gate, "rollbacks/00002.json", lambda: started(url))
    older.record_rollback(Rollback(2, 5, 6, (72, 96), "spike"))
    assert read_rollbacks(open_store(url)) == [in_time]
    with pytest.raises(Superseded):
        claimed(url, follows=2)


def test_a_superseded_attempt_deletes_its_late_checkpoints_and_no_other(url, gate):
    older = started(url)
    for step in (2, 4, 6):
        older.store.write(CheckpointId(1, step).key("state.json"), b"")
    older.write_manifest(Manifest(older.run_id, 1, 2, {}))
    during_upload(gate, "manifest.a1.json", lambda: started(url, step=2))
    older.write_manifest(Manifest(older.run_id, 1, 4, {}))
    with pytest.raises(Superseded):
        older.write_manifest(Manifest(older.run_id, 1, 6, {}))
    older.release()
    assert {key.split("/")[1] for key in older.store.list("checkpoints")} == {"step-2"}


@pytest.mark.parametrize("key", ["optimizer-00000-000.a1.safetensors", "/metrics.jsonl", "/report.html"])
def test_a_job_that_is_superseded_during_an_upload_leaves_the_newer_jobs_files(new_run, url, gate, key):
    """The older job stops after step 1. While its upload of `key` is under way, a newer job trains to the end."""
    run = new_run(*ADAM, url=url)
    newer_files = {}
    during_upload(gate, key, lambda: newer_files.update(contents(run.train().store)))
    older = run.start(hooks=stop_after(1), environment=lambda rank: {"DALSEGNO_GRACE": "300"})
    older.expect(1)
    assert "Attempt 2 has taken over" in older.output
    assert list(run.metrics("lr")) == [1, 2, 3, 4, 5, 6]
    files = contents(run.store)
    # A report that is made again has other timings.
    assert b'"step":6,"skips"' in files.pop("report.html") and b'"step":6,"skips"' in newer_files.pop("report.html")
    assert files == newer_files
