"""Downsample metrics as they are read, so that neither the memory nor the page grows with the length of the run."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

MAX_CURVE_POINTS = 1500
MAX_MARKS = 200  # of one kind, such as skipped steps
MAX_HEATMAP_COLUMNS = 120
_MAX_BINS = 4 * MAX_CURVE_POINTS  # that are held for one metric

# What is known of the values in one range of steps.
_BIN = np.dtype(
    [
        ("first_step", np.int64),
        ("count", np.int64),
        ("step_sum", np.int64),
        ("sum", np.float64),
        ("min", np.float64),
        ("min_step", np.int64),
        ("max", np.float64),
        ("max_step", np.int64),
    ]
)


class Series(NamedTuple):
    """One metric's values, and the steps at which they were logged."""

    steps: np.ndarray  # ascending
    values: np.ndarray

    def finite(self) -> "Series":
        """Return the series without the steps whose value is NaN or infinite."""
        is_finite = np.isfinite(self.values)
        if is_finite.all():
            return self
        return Series(self.steps[is_finite], self.values[is_finite])


class Bins:
    """A series of finite values in a bounded number of bins. A short series has a bin for each step."""

    def __init__(self) -> None:
        self.rows = np.zeros(0, _BIN)
        self._width = 1  # in steps; it doubles whenever there are too many bins

    def add(self, series: Series) -> None:
        """Add the values of later steps."""
        new_rows = np.zeros(len(series.steps), _BIN)
        new_rows["count"] = 1
        for name in ("first_step", "step_sum", "min_step", "max_step"):
            new_rows[name] = series.steps
        for name in ("sum", "min", "max"):
            new_rows[name] = series.values
        rows = np.concatenate([self.rows, new_rows])
        while len(starts := np.flatnonzero(np.diff(rows["first_step"] // self._width, prepend=-1))) > _MAX_BINS:
            self._width *= 2
        self.rows = _merge(rows, starts)

    @property
    def count(self) -> int:
        return int(self.rows["count"].sum())

    def at_most(self, max_bins: int) -> np.ndarray:
        """Return the rows, merged into at most `max_bins`."""
        return _merge(self.rows, _bin_starts(self.rows["first_step"], max_bins))

    def counts(self) -> list[list[int]]:
        """Return [first step, number of steps] for each of at most `MAX_MARKS` bins."""
        rows = self.at_most(MAX_MARKS)
        return np.stack([rows["first_step"], rows["count"]], axis=1).tolist()


class Metric:
    """What the report keeps of one metric."""

    def __init__(self) -> None:
        self.finite = Bins()
        self.gaps = Bins()  # the steps at which the value was not finite
        self.last: tuple[int, float] | None = None  # the last finite value, after its step

    def add(self, series: Series) -> None:
        """Add the values of later steps."""
        finite = series.finite()
        self.finite.add(finite)
        gap_steps = series.steps[~np.isfinite(series.values)]
        self.gaps.add(Series(gap_steps, np.zeros(len(gap_steps))))
        if len(finite.steps):
            self.last = (int(finite.steps[-1]), float(finite.values[-1]))

    def median(self) -> float:
        """Of a long series, this is the median of its bins' means."""
        return float(np.median(_means(self.finite.rows).values))


def curve(metric: Metric) -> dict[str, Any]:
    """Return what a chart draws: `line` as [steps, values], and `gaps` where the value was not finite.

    For a long series, `line` has the means of bins. An `envelope` through each bin's extremes keeps spikes visible.
    """
    rows = metric.finite.at_most(MAX_CURVE_POINTS)
    steps, values = _means(rows)
    drawn = {"gaps": metric.gaps.counts(), "line": [steps.tolist(), _round(values)]}
    if metric.finite.count > len(rows):
        extreme_steps, indices = np.unique(np.concatenate([rows["min_step"], rows["max_step"]]), return_index=True)
        extreme_values = np.concatenate([rows["min"], rows["max"]])[indices]
        drawn["envelope"] = [extreme_steps.tolist(), _round(extreme_values)]
    return drawn


def subsample(metric: Metric) -> list[list[Any]]:
    """Return [steps, values] of evenly spaced points, with the last. This suits a smooth curve."""
    if metric.last is None:
        return [[], []]
    steps, values = _means(metric.finite.rows)
    steps[-1], values[-1] = metric.last
    indices = evenly_spaced(len(steps), MAX_MARKS)
    return [steps[indices].tolist(), values[indices].tolist()]


def evenly_spaced(length: int, max_count: int) -> list[int]:
    """Return at most `max_count` ascending indices below `length`, which always include the last."""
    descending = np.linspace(length - 1, 0, min(length, max_count)).round().astype(int)
    return descending[::-1].tolist()


def sum_in_bins(series: Series, max_bins: int) -> Series:
    """Return the sum of each bin's values, at the bin's last step."""
    bin_starts = _bin_starts(series.steps, max_bins)
    bin_ends = np.append(bin_starts[1:], len(series.steps))
    return Series(series.steps[bin_ends - 1], np.add.reduceat(series.values, bin_starts))


def heatmap(expert_loads: Series) -> dict[str, Any]:
    """Return each expert's tokens over time, as `percent` [experts, steps] of an even share."""
    steps, tokens = sum_in_bins(expert_loads, MAX_HEATMAP_COLUMNS)
    even_share = np.maximum(tokens.mean(axis=1, keepdims=True), 1e-9)
    percent = (100 * tokens / even_share).round()
    minimum = np.where(tokens > 0, 1, 0)  # 0 is reserved for an expert with no token at all
    return {"steps": steps.tolist(), "percent": np.maximum(percent, minimum).astype(int).T.tolist()}


def _means(rows: np.ndarray) -> Series:
    return Series(rows["step_sum"] // rows["count"], rows["sum"] / rows["count"])


def _merge(rows: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Merge the bins from each index in `starts` up to the next."""
    if len(starts) == len(rows):
        return rows
    merged = rows[starts]
    for name in ("count", "step_sum", "sum"):
        merged[name] = np.add.reduceat(rows[name], starts)
    sizes = np.diff(starts, append=len(rows))
    for name, extreme in (("min", np.minimum), ("max", np.maximum)):
        merged[name] = extreme.reduceat(rows[name], starts)
        is_extreme = rows[name] == np.repeat(merged[name], sizes)
        merged[f"{name}_step"] = np.maximum.reduceat(np.where(is_extreme, rows[f"{name}_step"], -1), starts)
    return merged


def _round(values: Iterable[float]) -> list[float | None]:
    """Round to five significant digits, with None for what JSON cannot represent."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _bin_starts(steps: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the index at which each bin starts. Bins span equally many steps, and empty ones are left out."""
    if len(steps) <= max_bins:
        return np.arange(len(steps))
    first_steps = np.linspace(steps[0], steps[-1], max_bins, endpoint=False)
    return np.unique(np.searchsorted(steps, first_steps))
