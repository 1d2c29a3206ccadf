"""The base class of our loggers. It groups Composer's metrics by the step that they belong to."""

import math
from abc import abstractmethod
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination

Metrics = dict[str, Any]

# Composer's own counters date from before the step, so they are dropped. We log `step`, `tokens` and `epoch` after it.
_DROPPED_PREFIXES = ("time/batch", "time/sample", "time/token", "time/epoch", "trainer/")


class StepLogger(LoggerDestination):
    """A logger that collects the metrics of a step, and passes them to `log_step` when the step ends.

    Composer advances its step count only at the end of a step, so it would log the loss of step N under N - 1.
    """

    def __init__(self) -> None:
        self._current_step_metrics: Metrics | None = None  # None between steps

    @abstractmethod
    def log_step(self, step: int, metrics: Metrics) -> None:
        """Record the metrics of a step that has just ended."""

    @abstractmethod
    def amend_step(self, metrics: Metrics) -> None:
        """Add metrics to the last step that ended, such as those of its validation."""

    def batch_start(self, state: State, logger: Logger) -> None:
        self._current_step_metrics = {}

    def log_metrics(self, metrics: Metrics, step: int | None = None) -> None:
        kept = {key: _to_json(value) for key, value in metrics.items() if not key.startswith(_DROPPED_PREFIXES)}
        if self._current_step_metrics is not None:
            self._current_step_metrics |= kept
        elif kept:
            self.amend_step(kept)

    def batch_end(self, state: State, logger: Logger) -> None:
        metrics = self._current_step_metrics or {}
        self._current_step_metrics = None
        self.log_step(int(state.timestamp.batch), metrics)


def _to_json(value: Any) -> Any:
    """Convert tensors and arrays to numbers and lists. NaN and infinity, which JSON lacks, become None."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
