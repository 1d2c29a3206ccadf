"""`save_interval: auto`."""

import functools
import math
import time
from types import SimpleNamespace

import pytest

from llm.checkpoint.interval import AutoInterval, FailureHistory
from tests.harness import ADAM, assert_identical
from tests.hooks import At, kill


def simulate(auto, steps, pause=2.0, steps_to_store=3, slowdown=1.0, store_is_down=False):
    """Train with steps of one second, which are slower while a save is stored. Returns the times of the saves."""
    now = 0.0
    steps_left_to_store = 0
    saves = []
    for _ in range(steps):
        seconds = 1.0 + (slowdown if steps_left_to_store else 0.0)
        steps_left_to_store = max(steps_left_to_store - 1, 0)
        now += seconds
        auto.record_step(seconds, now, steps_left_to_store > 0, store_is_down)
        if auto.is_due(now):
            saves.append(now)
            auto.record_save(now, pause)
            now += pause
            steps_left_to_store = steps_to_store
    return saves


def test_the_cost_is_the_pause_and_the_slower_steps_and_the_prior_is_an_hour():
    auto = AutoInterval(FailureHistory(), now=0)
    assert simulate(auto, 500) == [10, 200, 390]  # sqrt(2 * 5 * 3600) = 189.7
    assert auto.save_cost == 5

    resumed = AutoInterval(FailureHistory(seconds=4000, failures=4), now=0)
    resumed.load_state_dict(auto.state_dict())
    assert resumed.interval(now=0) == 100
    assert resumed.interval(now=12_000) == 200


def test_the_interval_is_no_shorter_than_an_upload_but_an_outage_does_not_stop_the_saves():
    slow = {"pause": 0.0, "steps_to_store": 200, "slowdown": 0.0}
    auto = AutoInterval(FailureHistory(), now=0)
    assert simulate(auto, 500, **slow) == [10, 210, 410] and auto.interval(now=500) == 200
    saves = simulate(AutoInterval(FailureHistory(), now=0), 300, 2.0, math.inf, 0.0, store_is_down=True)
    assert saves == [10, 130, 250]


def test_only_attempts_that_ended_without_saving_are_failures():
    endings = [None, "stopped", "failed", "rolled_back", "superseded", "finished"]
    history = FailureHistory.from_records(SimpleNamespace(started=50, updated=150, ending=each) for each in endings)
    assert history == (600, 3) and history.seconds_between_failures(300) == 300
    assert FailureHistory(seconds=9000).seconds_between_failures(1000) == 10_000


def finish_the_save(state):
    [checkpointer] = [callback for callback in state.callbacks if type(callback).__name__ == "Checkpointer"]
    checkpointer.saver.wait()


def wait_for_status(path, state):
    while not path.exists():
        time.sleep(0.02)


@pytest.mark.slow
def test_a_run_saves_by_itself_counts_its_failures_and_keeps_its_weights(new_run, reference):
    settings = (*ADAM, "max_duration=23ba")
    run = new_run(*settings, "save_interval=auto")
    waits = [At(step, finish_the_save, on_rank=None) for step in range(11, 24)]
    reported = At(12, functools.partial(wait_for_status, run.folder / "status/00001.json"))
    run.start(ranks=2, hooks=[*waits, reported, At(13, kill, on_rank=None)]).codes()
    assert run.saved_steps()[0] == 10
    assert "no failure so far" in run.output and run.metrics("checkpoint/interval")[11] > 0

    assert "1 failure so far" in run.train(ranks=2, hooks=waits).output
    assert_identical(run, reference(*settings, ranks=2))
