"""Find the spikes of the training loss, also those that were too short for a rollback."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dalsegno.report.downsample import MAX_MARKS, Series

# A spike is a loss this many standard deviations above the mean of the steps before it. These are the NaN guard's
# defaults.
DEVIATIONS = 6.0
WINDOW = 128
_MIN_DEVIATION = 1e-4  # so that rounding makes no spike in a flat curve


class Spike(NamedTuple):
    """The first of one or more steps in a row whose loss is far above the baseline."""

    step: int
    loss: float
    baseline: float


class SpikeFinder:
    """Takes the loss a chunk at a time, and keeps the highest `MAX_MARKS` spikes."""

    def __init__(self) -> None:
        self.spikes: list[Spike] = []
        self._window = np.zeros(0)  # the last losses of the chunks so far
        self._in_spike = False

    def add(self, series: Series) -> None:
        steps, new_losses = series.finite()
        losses = np.concatenate([self._window, new_losses])
        self._window = losses[-WINDOW:]
        if len(losses) <= WINDOW:
            return
        windows = sliding_window_view(losses[:-1], WINDOW)
        candidates = losses[WINDOW:]
        steps = steps[-len(candidates) :]
        baselines = windows.mean(axis=1)
        is_high = candidates > baselines + DEVIATIONS * np.maximum(windows.std(axis=1), _MIN_DEVIATION)
        follows_high = np.concatenate([[self._in_spike], is_high[:-1]])
        self._in_spike = bool(is_high[-1])
        for index in np.flatnonzero(is_high & ~follows_high):
            self.spikes.append(Spike(int(steps[index]), float(candidates[index]), float(baselines[index])))
        self.spikes.sort(key=lambda spike: spike.baseline - spike.loss)
        del self.spikes[MAX_MARKS:]
