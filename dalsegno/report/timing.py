"""Break a run's time down by activity, from its `time/` metrics."""

import collections

import numpy as np

from dalsegno.report.downsample import Series

_WITHIN_STEPS = ("data_wait", "forward", "backward", "communication", "optimizer")
_BETWEEN_STEPS = ("validation", "checkpoint")


class TimeTotals:
    """The seconds spent on each activity, summed as the metrics are read."""

    def __init__(self) -> None:
        self._seconds: dict[str, float] = collections.defaultdict(float)
        # For an activity within steps: the total time of the steps that timed it.
        self._timed_step_seconds: dict[str, float] = collections.defaultdict(float)

    def add(self, series_by_key: dict[str, Series]) -> None:
        """Add all the metrics of some steps."""
        times = {}
        for key, series in series_by_key.items():
            if key.startswith("time/"):
                times[key.removeprefix("time/")] = series.finite()
        for activity, series in times.items():
            if activity not in _WITHIN_STEPS:
                self._seconds[activity] += float(series.values.sum())
            elif "step" in times:
                _, activity_indices, step_indices = np.intersect1d(
                    series.steps, times["step"].steps, assume_unique=True, return_indices=True
                )
                self._seconds[activity] += float(series.values[activity_indices].sum())
                self._timed_step_seconds[activity] += float(times["step"].values[step_indices].sum())

    def breakdown(self) -> dict[str, float]:
        """Return the total seconds spent on each activity."""
        breakdown = self._step_time_breakdown()
        for activity in _BETWEEN_STEPS:
            if activity in self._seconds:
                breakdown[activity] = self._seconds[activity]
        return breakdown

    def _step_time_breakdown(self) -> dict[str, float]:
        """Divide the total step time. An activity that only some steps timed is taken to have that share of all."""
        total = self._seconds.get("step", 0.0)
        if total <= 0:
            return {}

        estimates = {}
        for activity in _WITHIN_STEPS:
            if timed_seconds := self._timed_step_seconds.get(activity):
                estimates[activity] = total * (self._seconds[activity] / timed_seconds)

        # Shares that were measured on different steps can add up to more than the whole.
        overshoot = max(sum(estimates.values()) / total, 1)
        breakdown = {activity: seconds / overshoot for activity, seconds in estimates.items()}
        remainder_name = "other" if "forward" in breakdown else "compute"
        breakdown[remainder_name] = max(total - sum(breakdown.values()), 0)
        return breakdown
