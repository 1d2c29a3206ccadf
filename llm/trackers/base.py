"""What every tracker can do."""

import math
from abc import ABC, abstractmethod
from typing import Any


class Tracker(ABC):
    """All methods are called from one background thread, so any of them may raise or block."""

    name: str
    flush_interval = math.inf  # seconds

    @abstractmethod
    def open(self, step: int) -> int:
        """Go on after the checkpoint of `step`. Returns the first earlier step to send again, or `step + 1`."""

    @abstractmethod
    def write(self, step: int, scalars: dict[str, float], counts: dict[str, list[float]]) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def close(self, finished: bool) -> None:
        """`finished` says whether the run has reached its last step."""


def split(values: dict[str, Any]) -> tuple[dict[str, float], dict[str, list[float]]]:
    """A row's numbers, with NaN for null, and its lists of numbers. Trackers chart nothing else."""
    scalars = {key: math.nan if v is None else v for key, v in values.items() if isinstance(v, int | float | None)}
    lists = {key: value for key, value in values.items() if isinstance(value, list) and value}
    return scalars, {key: items for key, items in lists.items() if all(isinstance(n, int | float) for n in items)}
