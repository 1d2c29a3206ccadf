"""Composer's metrics, filed under the step that they belong to."""

import math
from abc import abstractmethod
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination

Values = dict[str, Any]
# Composer's counters from before the step. A row has `step`, `tokens` and `epoch` from after it.
_STALE = ("time/batch", "time/sample", "time/token", "time/epoch", "trainer/")


class StepLogger(LoggerDestination):
    """Composer counts a step only at its end, so it would file the loss of step N under N - 1."""

    def __init__(self) -> None:
        self._unfinished: Values | None = None

    @abstractmethod
    def log_step(self, step: int, values: Values) -> None:
        """A step has ended."""

    @abstractmethod
    def amend_step(self, values: Values) -> None:
        """More about the last step, such as its validation."""

    def batch_start(self, state: State, logger: Logger) -> None:
        self._unfinished = {}

    def log_metrics(self, metrics: Values, step: int | None = None) -> None:
        values = {key: _plain(value) for key, value in metrics.items() if not key.startswith(_STALE)}
        if self._unfinished is not None:
            self._unfinished |= values
        elif values:
            self.amend_step(values)

    def batch_end(self, state: State, logger: Logger) -> None:
        values, self._unfinished = self._unfinished or {}, None
        self.log_step(int(state.timestamp.batch), values)


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
