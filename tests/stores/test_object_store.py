import contextlib
import functools
import re
import shutil
import threading
import time

import pytest

from benchmarks import audit
from benchmarks.chaos import chaos
from benchmarks.chaos_faults import FAULTS
from benchmarks.servers import Gate
from dalsegno.commands.inspection import inspect
from dalsegno.models.loaded import load_model
from llm.errors import UserError
from llm.stores import open_store
from llm.stores.remote import RemoteStore
from tests.harness import ADAM, FSDP, assert_close, assert_identical
from tests.hooks import At, stop_after, terminate, wait_for_file
from tests.rehearsal import driver


def pause_at(step, path):
    return At(step, functools.partial(wait_for_file, path))


def waiting_on_disk(tmp_path):
    return sorted(int(path.parent.name[5:]) for path in tmp_path.glob("cache/runs/*/*/checkpoints/*/manifest*json"))


def test_credentials_and_endpoint_come_from_a_profile_too(url, gate, tmp_path, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    keys = "aws_access_key_id = dummy\naws_secret_access_key = dummy"
    (tmp_path / "aws").write_text(f"[profile lab]\n{keys}\nendpoint_url = {gate.environment['AWS_ENDPOINT_URL']}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert "127.0.0.1" in open_store(url)._client.config["endpoint"]
    assert open_store(url).create("key", b"value")


def test_an_unknown_scheme_is_refused():
    with pytest.raises(UserError, match="gs://"):
        open_store("ftp://host/path")


def test_nodes_with_separate_empty_disks_resume_and_fetch_only_their_share(new_run, reference, url, gate, tmp_path):
    run = new_run("optimizer.momentum=0.5", FSDP, "save_num_checkpoints_to_keep=2", url=url)
    with contextlib.closing(Gate(gate.target)) as second:

        def disks(name):
            return lambda rank: (second if rank else gate).environment | {"DALSEGNO_CACHE": f"{tmp_path}/{name}{rank}"}

        run.train(hooks=stop_after(1), code=75)
        run.train(ranks=2, nodes=2, environment=disks("a"), hooks=stop_after(3), code=75)
        second.requests.clear()
        run.train(ranks=2, nodes=2, environment=disks("b"))
    fetched = {line.rpartition("/")[2] for line in second.requests if line.startswith("GET") and "safetensors" in line}
    assert fetched == {"model-00001-000.a2.safetensors", "optimizer-00001-000.a2.safetensors"}
    assert_close(run, reference("optimizer.momentum=0.5"))
    assert {key.split("/")[1] for key in run.files()} == {"step-4", "step-6"}
    assert not list(tmp_path.glob("[ab][01]/runs/*/*/checkpoints/*"))
    assert b"momentum: 0.5" in run.store.read("config.yaml")
    assert inspect(url)["resumes_from"] == 6
    assert load_model(url, "cpu").generate("the", 5).startswith("the")


def test_a_resume_downloads_only_what_is_not_intact_on_the_node_s_disk(new_run, reference, url, gate, tmp_path):
    run = new_run(*ADAM, FSDP, url=url)

    def downloads(disks, **options):
        """Launch a node on each of the named disks, and return the tensor files that were requested."""
        gate.requests.clear()
        run.train(ranks=2, nodes=2, environment=lambda rank: {"DALSEGNO_CACHE": f"{tmp_path}/{disks[rank]}"}, **options)
        lines = [line for line in gate.requests if line.startswith("GET") and "safetensors" in line]
        return {line.rpartition("/")[2].partition(".")[0] for line in lines}

    downloads("ab", hooks=stop_after(3), code=75)
    assert [path.name for path in tmp_path.glob("[ab]/runs/*/uploaded/*")] == ["step-3.a1"] * 2
    [damaged] = tmp_path.glob("b/runs/*/uploaded/*/optimizer-*")
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"\1" * 4)
    assert downloads("ab", hooks=stop_after(4), code=75) == {"optimizer-00001-000", "optimizer-00000-scalars"}
    assert f"Rank 1 could not use its local copy of {damaged.name}" in run.output
    assert float(re.search(r"Read (\S+) MB of it from local disk", run.output)[1]) > 0

    assert len(downloads("ba")) == 5  # the nodes have swapped their ranks
    assert_identical(run, reference(*ADAM, FSDP, ranks=2))
    assert not list(tmp_path.glob("[ab]/runs/*/*"))


def test_training_goes_on_through_an_outage_and_uploads_catch_up(new_run, url, gate, tmp_path):
    run = new_run("max_duration=12ba", "save_keep_every=2", url=url)
    launch = run.start(hooks=[pause_at(1, tmp_path / "one"), pause_at(12, tmp_path / "two")])
    launch.wait_until((tmp_path / "one.waiting").exists)
    gate.fault = "down"
    (tmp_path / "one").touch()
    counts = []
    launch.wait_until(lambda: counts.append(len(waiting_on_disk(tmp_path))) or 10 in waiting_on_disk(tmp_path))
    assert max(counts) <= 2
    gate.fault = None
    launch.wait_until(lambda: not waiting_on_disk(tmp_path))
    assert run.saved_steps()[-1] == 10
    (tmp_path / "two").touch()
    launch.expect(0)
    assert list(run.metrics("lr")) == list(range(1, 13))


def slow_the_uploads(state):
    upload = RemoteStore.upload
    RemoteStore.upload = lambda *arguments: time.sleep(0.1) or upload(*arguments)


def test_a_slow_store_costs_no_checkpoint_that_is_to_be_kept(new_run, url):
    run = new_run(
        "save_interval=1ba", "save_keep_every=2", "save_num_checkpoints_to_keep=1", "max_duration=9ba", url=url
    )
    assert "is dropped" in run.train(hooks=[At(1, slow_the_uploads)]).output
    assert run.saved_steps() == [2, 4, 6, 8, 9]


def test_a_503_to_one_rank_fails_all_alike_and_the_relaunch_stores_the_last_step(new_run, reference, url, gate):
    gate.fault, gate.only = 503, "-00001-"  # the files of rank 1
    run = new_run(*ADAM, "store_timeout=1s", url=url).train(ranks=2, code=69)
    assert "Finished" not in run.output and "but not in the store" in run.output
    assert run.saved_steps() == []
    gate.fault = None
    assert "already finished" in run.train(ranks=2).output
    assert_identical(run, reference(*ADAM, ranks=2))


def test_the_save_after_a_stop_signal_goes_ahead_of_an_older_upload(new_run, reference, url, gate, tmp_path):
    released = threading.Event()

    def hold_one_file_once(request):
        if request.method == "PUT" and "step-2/model-00001-" in request.path and not (tmp_path / "go").exists():
            (tmp_path / "go").touch()
            released.wait()
            return "down"

    gate.on_request = hold_one_file_once
    run = new_run(*ADAM, url=url)
    hooks = [pause_at(3, tmp_path / "go"), At(3, terminate, on_rank=1)]
    run.train(ranks=2, hooks=hooks, environment=lambda rank: {"DALSEGNO_GRACE": "3600"}, code=75)
    released.set()
    commits = [line.split("/")[-2] for line in gate.requests if line.startswith("PUT") and "/manifest." in line]
    assert commits == ["step-3", "step-2"] and "makes way" in run.output
    assert "Resuming from the checkpoint of step 3" in run.train(ranks=2).output
    assert_identical(run, reference(*ADAM, ranks=2))


def test_a_stop_during_an_outage_loses_no_step_if_the_disk_survives(new_run, reference, url, gate, tmp_path):
    run = new_run(*ADAM, "store_timeout=1s", url=url).train(hooks=stop_after(1), code=75)
    gate.fault, gate.only = "down", "safetensors?never"
    launch = run.start(hooks=[pause_at(2, tmp_path / "go"), At(5, terminate)])
    launch.wait_until((tmp_path / "go.waiting").exists)
    gate.only = ""
    (tmp_path / "go").touch()
    launch.expect(75)
    shutil.copytree(tmp_path / "cache", tmp_path / "kept")
    gate.fault = None
    assert "Resuming from the checkpoint of step 5" in run.train().output
    assert "and 0.00 MB from the store" in run.output
    assert_identical(run, reference(*ADAM))

    # What waits on a disk does not bring back a run that was deleted on purpose.
    run.store.delete(run.store.list())
    assert "Resuming" not in run.train(environment=lambda rank: {"DALSEGNO_CACHE": str(tmp_path / "kept")}).output
    assert "deleted from the store" in run.output


def test_a_store_that_is_down_at_launch_is_waited_for_and_never_taken_for_a_new_run(new_run, url, gate):
    run = new_run(url=url).train(hooks=stop_after(3), code=75)
    gate.fault = 503
    assert "Gave up after 1 s" in run.train("store_timeout=1s", code=69).output
    launch = run.start()
    launch.wait_until(lambda: "Waiting up to 600 s" in launch.output)
    gate.fault = None
    launch.expect(0)
    assert "Resuming from the checkpoint of step 3" in launch.output


@pytest.mark.parametrize("only", ["", "PUT", "probe"])
def test_wrong_credentials_or_missing_rights_are_refused_before_step_one(new_run, url, gate, only):
    gate.fault, gate.only = 403, only
    output = new_run(url=url).train(code=2).output
    assert "Check the credentials" in output and "step 1" not in output


def test_a_missing_bucket_is_refused(new_run, gate):
    assert "bucket of s3://absent/run does not exist" in new_run(url="s3://absent/run").train(code=2).output


def test_the_newer_attempt_wins_and_the_older_stops_at_its_next_save(new_run, reference, url, tmp_path):
    run = new_run(*ADAM, url=url)
    older = run.start(hooks=[pause_at(3, tmp_path / "go")])
    older.wait_until(lambda: (tmp_path / "go.waiting").exists() and not waiting_on_disk(tmp_path) and run.saved_steps())
    before = run.train().files()
    (tmp_path / "go").touch()
    older.expect(1)
    assert "Attempt 2 has taken over" in older.output
    assert run.files() == before and audit.intact(before)[-1] == (2, 6)
    assert_identical(run, reference(*ADAM))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_a_short_chaos_run(gpu):
    if gpu and driver.is_loaded():
        pytest.skip("it compares values, which the stand-in does not compute")
    assert chaos(hits=len(FAULTS), seed=1, gpu=gpu)["bitwise_equal"]
