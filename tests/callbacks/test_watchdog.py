import os
import signal
from types import SimpleNamespace

from composer import Event

from callbacks.watchdog import Watchdog
from dalsegno.report.status import run_status
from tests.hooks import At, crash, hang


def test_a_stuck_rank_ends_the_job_and_is_named(new_run):
    run = new_run("step_timeout=4s")
    launch = run.start(ranks=2, hooks=[At(3, hang, "before_forward", on_rank=1)])
    assert launch.codes(timeout=90) == [69, 69]
    shown = launch.logs[0].read_text()
    assert "Rank 1 is stuck in" in shown and "in hang" in shown and "Rank 0 is" not in shown
    assert run_status(run.store)["state"] == "failed"


def freeze(state):
    os.kill(os.getpid(), signal.SIGSTOP)


def test_a_frozen_rank_is_named_too(new_run):
    launch = new_run("step_timeout=4s").start(ranks=2, hooks=[At(3, freeze, on_rank=1)])
    launch.processes[0].join(90)
    assert launch.codes(timeout=0) == [69, None]
    assert "Rank 1 is not answering" in launch.output


def test_start_up_has_a_limit_of_its_own(new_run):
    launch = new_run("startup_timeout=6s").start(hooks=[At(1, hang)])
    assert launch.codes(timeout=90) == [69]
    assert "(startup_timeout)" in launch.output


def test_the_first_step_of_a_stage_may_take_as_long_as_start_up():
    watchdog = Watchdog(step_timeout=1000, startup_timeout=2000)
    watchdog.stage_boundaries = [2]
    timeouts = []
    for step in range(4):
        watchdog.run_event(Event.BATCH_START, SimpleNamespace(timestamp=SimpleNamespace(batch=step)), None)
        timeouts.append(watchdog._timeout)
        watchdog.run_event(Event.BATCH_END, None, None)
    watchdog.stop()
    assert timeouts == [2000, 1000, 2000, 1000]


def test_a_dead_rank_ends_the_job_with_its_error(new_run):
    launch = new_run().start(ranks=2, hooks=[At(3, crash, on_rank=1)])
    assert launch.codes(timeout=90) == [69, 1]
    assert "lost touch" in launch.output and launch.output.count("Traceback") == 1
    assert "ZeroDivisionError: planted" in launch.output
