"""Many steps in few numbers, so that the page's size does not depend on the run's length."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

POINTS = 1500  # of a curve
MARKS = 200  # of one kind
HEAT_COLUMNS = 120
_PARTS_OF_A_STEP = ("data_wait", "forward", "backward", "communication", "optimizer")
_BETWEEN_STEPS = ("validation", "checkpoint")


class Column(NamedTuple):
    steps: np.ndarray  # rising
    values: np.ndarray

    def finite(self) -> "Column":
        keep = np.isfinite(self.values)
        return self if keep.all() else Column(self.steps[keep], self.values[keep])


def curve(column: Column) -> dict[str, Any]:
    """A long one becomes the means of bins, and an `envelope` through each bin's lowest and highest value."""
    steps, values = column.finite()
    drawn: dict[str, Any] = {"gaps": clusters(column.steps[~np.isfinite(column.values)])}
    if len(steps) <= POINTS:
        return drawn | {"line": [steps.tolist(), rounded(values)]}
    starts = _bins(steps, POINTS)
    sizes = np.diff(starts, append=len(steps))
    middles, means = np.add.reduceat(steps, starts) // sizes, np.add.reduceat(values, starts) / sizes
    bins = list(zip(starts, np.split(values, starts[1:]), strict=True))
    extremes = np.unique([[start + own.argmin(), start + own.argmax()] for start, own in bins])
    envelope = [steps[extremes].tolist(), rounded(values[extremes])]
    return drawn | {"line": [middles.tolist(), rounded(means)], "envelope": envelope}


def clusters(steps: np.ndarray) -> list[list[int]]:
    """Each step with a count of 1; if there are many, the first step and the count of each bin."""
    starts = _bins(steps, MARKS)
    return np.stack([steps[starts], np.diff(starts, append=len(steps))], axis=1).tolist()


def thinned(column: Column) -> list[list[Any]]:
    """Some of the points, with the first and the last. It suits a smooth curve."""
    steps, values = column.finite()
    chosen = spread(len(steps), MARKS)
    return [steps[chosen].tolist(), values[chosen].tolist()]


def spread(length: int, most: int) -> list[int]:
    """At most so many indexes, evenly spaced, with the last among them."""
    return np.linspace(length - 1, 0, min(length, most)).round().astype(int)[::-1].tolist()


def sum_by_steps(column: Column, most: int) -> Column:
    """Each bin's sum, under its last step."""
    starts = _bins(column.steps, most)
    return Column(column.steps[np.append(starts[1:], 0) - 1], np.add.reduceat(column.values, starts))


def heat(loads: Column) -> dict[str, Any]:
    """Each expert's tokens over time, in percent of an even share. Only an expert with no token at all has 0."""
    steps, sums = sum_by_steps(loads, HEAT_COLUMNS)
    percent = 100 * sums / np.maximum(sums.mean(axis=1, keepdims=True), 1e-9)
    return {"steps": steps.tolist(), "percent": np.maximum(percent.round(), sums > 0).astype(int).T.tolist()}


def time_split(numbers: dict[str, Column]) -> dict[str, float]:
    """Seconds by activity. A part that only some steps have logged takes the same share of all of them."""
    times = {key[5:]: column.finite() for key, column in numbers.items() if key.startswith("time/")}
    split: dict[str, float] = {}
    if "step" in times and (total := float(times["step"].values.sum())) > 0:
        whole = times["step"]
        for part in (part for part in _PARTS_OF_A_STEP if part in times):
            _, own, theirs = np.intersect1d(times[part].steps, whole.steps, assume_unique=True, return_indices=True)
            if measured := whole.values[theirs].sum():
                split[part] = total * float(times[part].values[own].sum() / measured)
        excess = max(sum(split.values()) / total, 1)  # shares of different steps can add up to more than the whole
        split = {part: seconds / excess for part, seconds in split.items()}
        split["other" if "forward" in split else "compute"] = max(total - sum(split.values()), 0)
    return split | {part: float(times[part].values.sum()) for part in _BETWEEN_STEPS if part in times}


def rounded(values: Iterable[float]) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _bins(steps: np.ndarray, most: int) -> np.ndarray:
    """The index at which each bin starts. Bins span equally many steps, and none is empty."""
    if len(steps) <= most:
        return np.arange(len(steps))
    return np.unique(np.searchsorted(steps, np.linspace(steps[0], steps[-1], most, endpoint=False)))
