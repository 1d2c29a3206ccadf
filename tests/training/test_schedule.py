"""The schedule's conversions."""

import pytest

from llm.schedule import EvalSchedule, Period, Stage, StepSize, build_schedule

STAGE = Stage(global_batch_size=2, seq_len=16, weights={"main": None})


@pytest.mark.parametrize(
    ("time", "steps"), [("7ba", 7), ("490tok", 10), ("491tok", 11), ("2ep", 5), ("0.25dur", 25), ("0ba", 0)]
)
def test_times_are_rounded_up_to_steps(time, steps):
    assert build_schedule([STAGE], [StepSize(49, 2.5)], "40ep").to_steps(time) == steps


@pytest.mark.parametrize(("first", "interval", "steps"), [(False, Period.of_steps(3), [3, 6, 7]), (True, None, [0])])
def test_the_steps_that_are_evaluated(first, interval, steps):
    assert list(filter(EvalSchedule(first, interval, total_steps=7).is_due, range(8))) == steps
