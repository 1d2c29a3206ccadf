"""`save_interval: auto`: the interval that loses the least time to saves and to repeated steps together.

With a save that costs C seconds and a failure every M seconds, an interval of T loses the share C / T + T / 2M of the
time. That is least at T = sqrt(2 C M) (Young, 1974; the first order of Daly, 2006).
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from llm.checkpoint.status import StatusRecord

PRIOR_SECONDS_BETWEEN_FAILURES = 3600.0
STEPS_BEFORE_FIRST_SAVE = 10  # they show how long a step takes with no save under way
_RECENT_STEPS = 50
_RECENT_SAVES = 8
_ORDERLY_ENDINGS = ("finished", "stopped", "rolled_back")


def young_interval(save_cost: float, seconds_between_failures: float) -> float:
    return math.sqrt(2 * save_cost * seconds_between_failures)


class FailureHistory(NamedTuple):
    """How long a run's earlier attempts ran in all, and how many of them ended without saving."""

    seconds: float = 0.0
    failures: int = 0

    @classmethod
    def from_records(cls, records: Iterable[StatusRecord]) -> "FailureHistory":
        seconds = 0.0
        failures = 0
        for record in records:
            seconds += max(record.updated - record.started, 0.0)
            if record.ending not in _ORDERLY_ENDINGS:
                failures += 1
        return cls(seconds, failures)

    def seconds_between_failures(self, seconds_in_this_attempt: float) -> float:
        seconds = self.seconds + seconds_in_this_attempt
        if self.failures == 0:
            return max(seconds, PRIOR_SECONDS_BETWEEN_FAILURES)
        return seconds / self.failures


class _SaveTimes(NamedTuple):
    """One measured save."""

    pause: float  # the seconds for which training stood still
    slowdown: float  # by which the steps were slower in all while it was written and uploaded; noise can make it < 0
    duration: float  # until it was in the store


@dataclass
class _SaveUnderWay:
    started: float
    pause: float
    slowdown: float = 0.0


class AutoInterval:
    """Measures what saves cost, and says when the next is due. All times are seconds, by one monotonic clock."""

    def __init__(self, history: FailureHistory, now: float) -> None:
        self.history = history
        self._attempt_started = now
        self._last_save_started = now
        self._undisturbed_steps: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._saves: deque[_SaveTimes] = deque(maxlen=_RECENT_SAVES)
        self._under_way: _SaveUnderWay | None = None

    @property
    def is_measured(self) -> bool:
        """Whether a save has been measured. Until then there is no `save_cost`, `save_duration` or `interval`."""
        return bool(self._saves)

    @property
    def save_cost(self) -> float:
        """The seconds that training loses to a save."""
        pause = statistics.median(save.pause for save in self._saves)
        slowdown = statistics.median(save.slowdown for save in self._saves)
        return pause + max(slowdown, 0.0)

    @property
    def save_duration(self) -> float:
        return statistics.median(save.duration for save in self._saves)

    def seconds_between_failures(self, now: float) -> float:
        return self.history.seconds_between_failures(now - self._attempt_started)

    def interval(self, now: float) -> float:
        return max(young_interval(self.save_cost, self.seconds_between_failures(now)), self.save_duration)

    def describe(self, now: float) -> str:
        """The interval and what it follows from, for the log."""
        failures = self.history.failures
        seen = f"{failures or 'no'} failure{'s' if failures > 1 else ''} so far"
        return (
            f"Saving every {self.interval(now):,.1f} s. A save costs training {self.save_cost:.2f} s and is stored "
            f"within {self.save_duration:.1f} s. With {seen}, one is expected every "
            f"{self.seconds_between_failures(now):,.0f} s."
        )

    def is_due(self, now: float) -> bool:
        if self._under_way is not None:
            return False
        if self.is_measured:
            return now - self._last_save_started >= self.interval(now)
        return len(self._undisturbed_steps) >= STEPS_BEFORE_FIRST_SAVE

    def record_save(self, started: float, pause: float) -> None:
        self._last_save_started = started
        self._under_way = _SaveUnderWay(started, pause)

    def record_step(self, seconds: float, now: float, is_saving: bool, store_is_down: bool) -> bool:
        """Note a step that has just ended. Returns whether it completes the measurement of a save.

        `is_saving` says that a checkpoint is still being written or uploaded.
        """
        save = self._under_way
        if save is None:
            self._undisturbed_steps.append(seconds)
            return False
        if self._undisturbed_steps:
            save.slowdown += seconds - statistics.median(self._undisturbed_steps)
        if is_saving and not store_is_down:
            return False
        # An outage is not waited for: saves to the local disk go on through it.
        self._saves.append(_SaveTimes(save.pause, save.slowdown, now - save.started))
        self._under_way = None
        return True

    def forget_step_times(self) -> None:
        """Call when a stage begins, since its steps may take another time."""
        self._undisturbed_steps.clear()

    def state_dict(self) -> dict[str, Any]:
        return {"saves": [list(save) for save in self._saves]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saves.extend(_SaveTimes(*save) for save in state["saves"])
