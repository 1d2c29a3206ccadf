"""The interface of an experiment tracker."""

import math
from abc import ABC, abstractmethod
from typing import Any


class Tracker(ABC):
    """A service or file format that charts a run's metrics, such as W&B or TensorBoard.

    All methods are called from one background thread, so any of them may raise or block without affecting training.
    """

    name: str  # for messages
    flush_interval = math.inf  # seconds

    @abstractmethod
    def open(self, step: int) -> int:
        """Start logging for a run that resumes from the checkpoint of `step`.

        Returns the first step that the tracker needs to be sent, which is `step + 1` if it has missed none.
        """

    @abstractmethod
    def write(self, step: int, scalars: dict[str, float], histograms: dict[str, list[float]]) -> None:
        """Log metrics of one step. A histogram is a list of counts, such as the tokens routed to each expert."""

    @abstractmethod
    def flush(self) -> None:
        """Send or store what has been written so far. Called every `flush_interval` seconds."""

    @abstractmethod
    def close(self, finished: bool) -> None:
        """Flush and stop. `finished` says whether the run has reached its last step."""


def scalars_and_histograms(metrics: dict[str, Any]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """Select what a tracker can chart: numbers, with NaN for null, and lists of numbers."""
    scalars = {}
    histograms = {}
    for key, value in metrics.items():
        if value is None:
            scalars[key] = math.nan
        elif isinstance(value, int | float):
            scalars[key] = value
        elif isinstance(value, list) and value and all(isinstance(count, int | float) for count in value):
            histograms[key] = value
    return scalars, histograms
