import functools
import resource
import signal
import time

from benchmarks import audit
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.retention import Retention
from tests.harness import ADAM, assert_identical
from tests.hooks import At, stop_after, wait_for_file


def test_retention():
    losses = {2: 3.0, 3: 1.0, 4: 2.0}
    history = [Manifest("", 1, s, {}, losses.get(s), permanent=s == 1, suspect=s > 5) for s in range(1, 9)]
    assert [manifest.step for manifest in Retention(2, best=True).kept(history)] == [1, 3, 5, 7, 8]
    assert [manifest.step for manifest in Retention(1).kept(history[:5])] == [1, 5]
    assert Retention(-1).kept(history) == history


def wreck(state):
    for parameter in state.model.parameters():
        parameter.data.mul_(3)


def test_the_last_every_kth_and_the_best_are_kept_over_restarts(new_run):
    keep = ("save_num_checkpoints_to_keep=1", "save_keep_every=2", "save_keep_best=true")
    run = new_run(*keep, "max_duration=10ba", "eval_interval=1ba")
    run.train(hooks=stop_after(3), code=75).train(hooks=[At(6, wreck, "batch_start"), *stop_after(7)], code=75).train()
    losses = run.metrics("loss/eval")
    assert min(losses, key=losses.get) == 5
    assert run.saved_steps() == [4, 5, 8, 10]


def pause(state):
    time.sleep(4)


def test_saving_by_wall_time_follows_the_slowest_clock_and_spares_the_throughput(new_run):
    run = new_run("save_interval=4s").train(ranks=2, hooks=[At(3, pause, "eval_start", on_rank=1)])
    assert 3 in run.metrics("time/checkpoint")
    assert len(run.metrics("time/checkpoint")) < 4
    assert max(run.metrics("time/step")[step] for step in (3, 4)) < 4


def hold_the_writer(path, state):
    from llm.checkpoint import saver

    write = saver.write_safetensors
    saver.write_safetensors = lambda *arguments: wait_for_file(path, state) or write(*arguments)


def test_training_goes_on_while_a_copy_is_written(new_run, reference, tmp_path):
    run = new_run(*ADAM, "save_interval=4ba")
    launch = run.start(hooks=[At(1, functools.partial(hold_the_writer, tmp_path / "go"))])
    launch.wait_until(lambda: "step 6/6" in launch.output)
    assert run.saved_steps() == []
    (tmp_path / "go").touch()
    launch.expect(0)
    at_four = [{k: v for k, v in r.files().items() if "step-4" in k} for r in (run, reference(*ADAM))]
    assert audit.identical(*map(audit.tensors, at_four))


def fill_the_disk(state):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150_000, 150_000))  # room for the weights, not the optimizer


def test_a_full_disk_is_said_clearly_and_harms_nothing(new_run, reference):
    run = new_run(*ADAM, "save_num_checkpoints_to_keep=1").train(hooks=stop_after(3), code=75)
    before = run.files()
    assert "The disk is full" in run.train(hooks=[At(4, fill_the_disk)], code=1).output
    assert run.files() == before
    assert_identical(run.train(), reference(*ADAM))
