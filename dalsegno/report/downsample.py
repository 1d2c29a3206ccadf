"""Downsample metrics, so that the size of the page does not depend on the length of the run."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

MAX_CURVE_POINTS = 1500
MAX_MARKS = 200  # of one kind, such as skipped steps
MAX_HEATMAP_COLUMNS = 120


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


def curve(series: Series) -> dict[str, Any]:
    """Return what a chart draws: `line` as [steps, values], and `gaps` where the value was not finite.

    For a long series, `line` has the means of bins. An `envelope` through each bin's extremes keeps spikes visible.
    """
    gaps = count_in_bins(series.steps[~np.isfinite(series.values)])
    steps, values = series.finite()
    if len(steps) <= MAX_CURVE_POINTS:
        return {"gaps": gaps, "line": [steps.tolist(), _round(values)]}

    bin_starts = _bin_starts(steps, MAX_CURVE_POINTS)
    bin_sizes = np.diff(bin_starts, append=len(steps))
    mean_steps = np.add.reduceat(steps, bin_starts) // bin_sizes
    mean_values = np.add.reduceat(values, bin_starts) / bin_sizes

    extreme_indices = []
    for start, bin_values in zip(bin_starts, np.split(values, bin_starts[1:]), strict=True):
        extreme_indices.append(start + bin_values.argmin())
        extreme_indices.append(start + bin_values.argmax())
    extremes = np.unique(extreme_indices)
    return {
        "gaps": gaps,
        "line": [mean_steps.tolist(), _round(mean_values)],
        "envelope": [steps[extremes].tolist(), _round(values[extremes])],
    }


def count_in_bins(steps: np.ndarray) -> list[list[int]]:
    """Return [first step, number of steps] for each of at most `MAX_MARKS` bins. If they fit, each step is a bin."""
    bin_starts = _bin_starts(steps, MAX_MARKS)
    bin_sizes = np.diff(bin_starts, append=len(steps))
    return np.stack([steps[bin_starts], bin_sizes], axis=1).tolist()


def subsample(series: Series) -> list[list[Any]]:
    """Return [steps, values] of evenly spaced points, with the first and the last. This suits a smooth curve."""
    steps, values = series.finite()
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


def _round(values: Iterable[float]) -> list[float | None]:
    """Round to five significant digits, with None for what JSON cannot represent."""
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _bin_starts(steps: np.ndarray, max_bins: int) -> np.ndarray:
    """Return the index at which each bin starts. Bins span equally many steps, and empty ones are left out."""
    if len(steps) <= max_bins:
        return np.arange(len(steps))
    first_steps = np.linspace(steps[0], steps[-1], max_bins, endpoint=False)
    return np.unique(np.searchsorted(steps, first_steps))
