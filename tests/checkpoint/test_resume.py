import functools
import json
import os
import pickle
import shutil
import signal
import sys

import pytest
import xxhash

from dalsegno.commands.inspection import inspect
from llm.checkpoint.manifest import FileRecord, Manifest
from tests.harness import ADAM, FSDP, assert_close, assert_identical, command, prepare
from tests.hooks import At, Bomb, RecordRows, kill, stop_after, terminate, wait_for_file

MOMENTUM = "optimizer.momentum=0.5"


@pytest.fixture
def copy_of(new_run, reference):
    """A finished run of six steps, to do harm to."""
    run = new_run(*ADAM)
    shutil.copytree(reference(*ADAM).folder, run.folder)
    return run


def file_of(run, step, pattern):
    return next(run.folder.glob(f"checkpoints/step-{step}/{pattern}"))


@pytest.mark.parametrize(("workers", "number"), [(0, signal.SIGTERM), (2, signal.SIGINT), (1, signal.SIGUSR1)])
def test_a_signal_loses_no_step(new_run, reference, workers, number):
    run = new_run(*ADAM, f"data.num_workers={workers}")
    run.train(hooks=[At(5, functools.partial(terminate, number=number))], code=75)
    assert run.saved_steps()[-1] == 5
    assert_identical(run.train(), reference(*ADAM))


@pytest.mark.parametrize("step", [3, 6])
def test_a_validation_that_a_signal_cuts_short_is_done_after_the_resume(new_run, reference, step):
    run = new_run(*ADAM).train(hooks=[At(step, terminate, "eval_batch_start")], code=75)
    assert run.saved_steps()[-1] == step and step not in run.metrics("loss/eval")
    assert_identical(run.train(), reference(*ADAM))


def test_a_signal_to_one_rank_during_start_up_stops_all(new_run, tmp_path):
    run = new_run()
    launch = run.start(ranks=2, hooks=[At(1, functools.partial(wait_for_file, tmp_path / "go"), "fit_start", None)])
    launch.wait_until((tmp_path / "go.waiting").exists)
    launch.processes[1].terminate()
    launch.expect(75)


def test_time_limit_stops_the_same_way(new_run):
    run = new_run("time_limit=0.001s").train(ranks=2, code=75)
    assert "Stopped by time_limit after step 1" in run.output
    assert run.saved_steps() == [1]


def test_a_finished_run_says_so(copy_of):
    before = copy_of.files()
    assert "already finished" in copy_of.train().output
    assert copy_of.files() == before


def test_after_sigkill_and_the_loss_of_the_temp_folder_the_same_command_goes_on(new_run, reference, tmp_path):
    segments, run = set(os.listdir("/dev/shm")), new_run(*ADAM)
    (tmp_path / "temp").mkdir()
    options = {"environment": lambda rank: {"TMPDIR": str(tmp_path / "temp")}}
    run.train(hooks=[At(6, kill)], code=-9, **options)
    assert not {name for name in set(os.listdir("/dev/shm")) - segments if name[:6].isdecimal()}
    shutil.rmtree(tmp_path / "temp")
    assert_identical(run.train(**options), reference(*ADAM))


def die_while_saving(state):
    from llm.checkpoint import retention

    retention.CheckpointHistory.commit = lambda *_: kill(state)


def test_killed_while_saving_with_one_kept_the_previous_is_still_there(new_run, reference):
    run = new_run(*ADAM, "save_num_checkpoints_to_keep=1").train(hooks=stop_after(3), code=75)
    run.train(hooks=[At(4, die_while_saving)], code=-9)
    assert run.saved_steps() == [3] and file_of(run, 4, "model*")
    assert "step 4 (attempt 2): its save did not finish" in run.train().output
    assert_identical(run, reference(*ADAM))
    assert [path.name for path in run.folder.glob("checkpoints/*")] == ["step-6"]


def test_damaged_checkpoints_are_skipped_loudly(copy_of, reference):
    newest, older = file_of(copy_of, 6, "model*"), file_of(copy_of, 4, "optimizer*")
    newest.write_bytes(newest.read_bytes()[:-100])
    older.write_bytes(older.read_bytes()[:-64] + bytes(64))
    report = inspect(copy_of.location)
    assert (report["ok"], report["resumes_from"]) == (False, 2)
    output = copy_of.train().output
    assert f"step 6 (attempt 1): {newest.name} has" in output
    assert f"step 4 (attempt 1): {older.name} does not match its checksum" in output
    assert_identical(copy_of, reference(*ADAM))
    assert inspect(copy_of.location)["ok"]


def test_with_none_intact_it_stops_and_touches_nothing(copy_of):
    file_of(copy_of, 6, "state*").unlink()
    file_of(copy_of, 4, "tokenizer*").write_text("{}")
    manifest = file_of(copy_of, 2, "manifest*")
    manifest.write_text(manifest.read_text().replace('"permanent": false', '"permanent": true'))
    before, metrics = copy_of.files(), copy_of.metrics()
    assert "No checkpoint" in copy_of.train(code=1).output
    assert (copy_of.files(), copy_of.metrics()) == (before, metrics)


def test_a_pickle_is_refused_even_with_a_matching_checksum(copy_of, tmp_path):
    path, listed = file_of(copy_of, 6, "model*"), file_of(copy_of, 6, "manifest*")
    path.write_bytes(data := pickle.dumps(Bomb(str(tmp_path / "ran"))))
    manifest = Manifest.from_bytes(listed.read_bytes(), "")
    manifest.files[path.name] = FileRecord(len(data), xxhash.xxh3_128_hexdigest(data), 0)
    listed.write_bytes(manifest.to_bytes())
    assert "is not a safetensors file" in copy_of.train().output
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused_and_not_skipped(copy_of, monkeypatch):
    listed = file_of(copy_of, 6, "manifest*")
    manifest = Manifest.from_bytes(listed.read_bytes(), "")
    monkeypatch.setattr("llm.checkpoint.manifest.FORMAT_VERSION", 99)
    listed.write_bytes(manifest.to_bytes())
    assert "format version 99" in copy_of.train(code=2).output


def test_a_changed_rate_schedule_and_duration_are_applied_and_logged(copy_of):
    copy_of.train("optimizer.lr=0.002", "scheduler={name: constant}", "max_duration=8ba")
    for change in ("optimizer.lr: 0.01 -> 0.002", "scheduler.name: linear -> constant", "max_duration: 6ba -> 8ba"):
        assert change in copy_of.output
    assert list(copy_of.metrics("lr").values())[6:] == [0.002, 0.002]


def test_a_changed_architecture_tokenizer_or_data_is_refused(copy_of, corpus, tmp_path):
    prepare([corpus], tmp_path / "more")
    prepare([corpus], tmp_path / "bpe", tokenizer="train:270")
    for change, named in [
        ("model.rope_theta=100", "model.rope_theta: 10000.0 -> 100.0"),
        (f"data.path={tmp_path / 'bpe'}", "tokenizer: bytes"),
        (f"data.path={tmp_path / 'more'}", "data.path"),
        ("autoresume=false", "autoresume is off"),
    ]:
        assert named in copy_of.train(change, code=2).output
        assert ("load_weights_only=true" in copy_of.output) == named.startswith("tokenizer")
    assert len(list(copy_of.folder.glob("attempts/*"))) == 1


def test_weights_only_starts_a_new_phase(new_run, reference):
    parent = reference(*ADAM)
    run = new_run(f"load_path={parent.folder}", "load_weights_only=true", "eval_first=true", "seed=1")
    assert run.train(hooks=stop_after(2), code=75).metrics("loss/eval")[0] == parent.metrics("loss/eval")[6]
    assert "Resuming from the checkpoint of step 2" in run.train().output


def test_load_path_alone_branches_the_run_off(new_run, reference):
    parent = reference(*ADAM)
    assert_identical(new_run(*ADAM, f"load_path={parent.folder}/checkpoints/step-4").train(), parent)


def test_moved_from_two_ranks_to_one_to_four_it_sees_the_same_rows(new_run, tmp_path):
    moved, still = RecordRows(tmp_path), RecordRows(tmp_path / "still")
    still.folder.mkdir()
    run = new_run(MOMENTUM).train(FSDP, ranks=2, hooks=[moved, *stop_after(1)], code=75)
    run.train(hooks=[moved, *stop_after(3)], code=75).train(
        "parallelism.strategy=hybrid", ranks=4, nodes=2, hooks=[moved]
    )
    assert_close(run, new_run(MOMENTUM).train(hooks=[still]))
    assert moved.by_step() == still.by_step() and len(moved.by_step()) == 6


@pytest.mark.skipif("DALSEGNO_OTHER_LANE" not in os.environ, reason="needs a second torch; `make test-pinned` has one")
def test_a_run_moves_between_the_torch_lanes(new_run, reference):
    run = new_run(MOMENTUM, FSDP).train(ranks=2, hooks=stop_after(2), code=75)
    other = os.environ["DALSEGNO_OTHER_LANE"]
    assert other != sys.executable
    command("train", run.config, MOMENTUM, FSDP, "time_limit=1s", "-n", 2, code=75, python=other)
    assert run.saved_steps()[-1] == 3
    assert_close(run.train(ranks=2), reference(MOMENTUM))


def test_a_second_live_job_is_refused(new_run, tmp_path):
    run = new_run()
    first = run.start(hooks=[At(3, functools.partial(wait_for_file, tmp_path / "go"))])
    first.wait_until((tmp_path / "go.waiting").exists)
    assert "Another job is running" in run.train(code=2).output
    (tmp_path / "go").touch()
    first.expect(0)
    assert json.loads(run.store.read("attempts/00001.json"))["start_step"] == 0


def test_nodes_that_do_not_share_a_local_folder_are_refused(new_run, tmp_path):
    run = new_run("save_folder=${oc.env:DISK}", "store_timeout=1s")
    run.train(ranks=2, nodes=2, environment=lambda rank: {"DISK": str(tmp_path / f"disk{rank}")}, code=2)
    assert "shared file system or an object store" in run.output
