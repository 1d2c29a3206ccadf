"""Break a run's time down by activity, from its `time/` metrics."""

import numpy as np

from dalsegno.report.downsample import Series

_WITHIN_STEPS = ("data_wait", "forward", "backward", "communication", "optimizer")
_BETWEEN_STEPS = ("validation", "checkpoint")


def time_breakdown(scalars: dict[str, Series]) -> dict[str, float]:
    """Return the total seconds spent on each activity."""
    times = {key.removeprefix("time/"): series.finite() for key, series in scalars.items() if key.startswith("time/")}
    breakdown = _step_time_breakdown(times)
    for activity in _BETWEEN_STEPS:
        if activity in times:
            breakdown[activity] = float(times[activity].values.sum())
    return breakdown


def _step_time_breakdown(times: dict[str, Series]) -> dict[str, float]:
    """Divide the total step time. An activity that only some steps timed is assumed to take the same share of all."""
    if "step" not in times:
        return {}
    step_times = times["step"]
    total = float(step_times.values.sum())
    if total <= 0:
        return {}

    estimates = {}
    for activity in _WITHIN_STEPS:
        if activity not in times:
            continue
        activity_times = times[activity]
        _, activity_indices, step_indices = np.intersect1d(
            activity_times.steps, step_times.steps, assume_unique=True, return_indices=True
        )
        timed_seconds = step_times.values[step_indices].sum()
        if timed_seconds:
            share = float(activity_times.values[activity_indices].sum() / timed_seconds)
            estimates[activity] = total * share

    # Shares that were measured on different steps can add up to more than the whole.
    overshoot = max(sum(estimates.values()) / total, 1)
    breakdown = {activity: seconds / overshoot for activity, seconds in estimates.items()}
    remainder_name = "other" if "forward" in breakdown else "compute"
    breakdown[remainder_name] = max(total - sum(breakdown.values()), 0)
    return breakdown
