"""Goodput: the share of the time for which a run held machines that went into steps that were kept."""

import itertools
from collections.abc import Mapping, Sequence

from llm.checkpoint.status import StatusRecord

ACTIVITIES = ("kept_steps", "lost_steps", "startups", "saves", "validation", "other")


def time_spent(
    records: Sequence[StatusRecord], start_steps: Mapping[int, int], resume_step: int | None
) -> dict[str, float]:
    """Divide the time of the recorded attempts, oldest first, into the seconds of each of `ACTIVITIES`.

    `start_steps` has the step from which each attempt started, also of those with no record. `resume_step` is the step
    from which the next launch would start, or None while a job is running.
    """
    seconds = dict.fromkeys(ACTIVITIES, 0.0)
    last_kept_steps = _last_kept_steps(start_steps, resume_step)
    last_alive: dict[str, float] = {}  # by job
    for record in records:
        # Only times of one job are compared, and they are all from one clock.
        held_since = last_alive.get(record.job, record.job_started)
        last_alive[record.job] = max(record.updated, held_since)
        wait = max(record.started - held_since, 0)  # for the launcher to start the ranks

        warm_up = _warm_up_seconds(record)
        step_seconds = record.seconds["steps"] - warm_up
        kept = _step_seconds_until(record, last_kept_steps[record.attempt], warm_up)
        seconds["kept_steps"] += kept
        seconds["lost_steps"] += step_seconds - kept
        seconds["startups"] += wait + record.seconds["startup"] + warm_up
        seconds["saves"] += record.seconds["saves"]
        seconds["validation"] += record.seconds["validation"]
        seconds["other"] += max(record.updated - record.started - sum(record.seconds.values()), 0)
    return seconds


def goodput(seconds: Mapping[str, float]) -> float | None:
    """The goodput for what `time_spent` returns, or None if no time was recorded."""
    total = sum(seconds.values())
    return seconds["kept_steps"] / total if total > 0 else None


def _last_kept_steps(start_steps: Mapping[int, int], resume_step: int | None) -> dict[int, float]:
    """For each attempt, the step up to which its work stands: the earliest to which a later attempt went back."""
    last_kept: dict[int, float] = {}
    limit = float("inf") if resume_step is None else resume_step
    for attempt in sorted(start_steps, reverse=True):
        last_kept[attempt] = limit
        limit = min(limit, start_steps[attempt])
    return last_kept


def _warm_up_seconds(record: StatusRecord) -> float:
    """How much longer the attempt's first step took than its others. That is compilation, and counts as start-up."""
    num_later_steps = record.step - record.start_step - 1
    if record.first_step_seconds is None or num_later_steps < 1:
        return 0.0
    mean_seconds = (record.seconds["steps"] - record.first_step_seconds) / num_later_steps
    return max(record.first_step_seconds - mean_seconds, 0)


def _step_seconds_until(record: StatusRecord, step: float, warm_up: float) -> float:
    """The time of the attempt's steps up to `step`. It is exact at its last few saves, and interpolated elsewhere."""
    known = {mark.step: mark.step_seconds - warm_up for mark in record.saves}
    known[record.step] = record.seconds["steps"] - warm_up
    known[record.start_step] = 0.0
    step = min(max(step, record.start_step), record.step)
    for before, after in itertools.pairwise(sorted(known)):
        if step <= after:
            return known[before] + (known[after] - known[before]) * (step - before) / (after - before)
    return 0.0
