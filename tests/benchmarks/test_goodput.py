"""The goodput benchmark's arithmetic."""

import pytest

from benchmarks.goodput import Step, kill_schedule, summarize
from benchmarks.goodput_at_scale import Assumptions, MeasuredCosts, calculate


def test_repeated_steps_and_start_ups_are_no_goodput():
    first = [Step(1, number, 9 + number, 10 + number) for number in (1, 2, 3, 4)]
    resumed = [Step(2, 3, 20, 21), Step(2, 4, 21, 24), Step(2, 5, 24, 25), Step(2, 6, 25, 26)]
    figures = summarize(first + resumed, launched=0, kill_times=[14.5], ended=25)
    assert (figures["goodput"], figures["goodput_at_median_step_time"]) == (7 / 25, 5 / 25)
    assert (figures["recovery_seconds"], figures["steps_kept"], figures["steps_repeated"]) == (6.5, 5, 2)


def test_each_part_of_the_run_has_one_kill():
    assert [moment // 300 for moment in kill_schedule(900, 3, seed=0)] == [0, 1, 2]
    assert kill_schedule(900, 3, seed=0) == kill_schedule(900, 3, seed=0) != kill_schedule(900, 3, seed=1)


def test_the_calculation_against_one_by_hand():
    assumed = Assumptions(16, 8, 10_000, 10, 20, 30, node_to_store_gb_per_second=1, store_gb_per_second=1)
    result = calculate(MeasuredCosts(save_seconds=1, checkpoint_gb=0.5, launch_seconds=8), assumed, checkpoint_gb=16)
    # A save costs 2 s, so the interval is 200 s. An upload takes 16 s, and a download 32 s.
    assert result["goodput"] == pytest.approx((1 - (100 + 100 + 16) / 10_000) * 0.99)
