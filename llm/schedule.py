"""A run's length in steps, and the batch size, sequence length and data mixture of each step.

The learning rate has a schedule of its own, in `llm/optim/schedules.py`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from llm.config.base import parse_time


@dataclass(frozen=True)
class Stage:
    """What the batches of a stretch of steps are made of."""

    global_batch_size: int  # in sequences, over all ranks
    seq_len: int
    weights: Mapping[str, float | None]  # by data source; with None, a source's weight is its number of tokens


@dataclass(frozen=True)
class Schedule:
    """Gives the stage of each step, and converts tokens, epochs and fractions of the run to steps.

    A run has one stage. Times are converted before training, so all ranks and all resumes agree on them.
    """

    stage: Stage
    max_duration: str
    tokens_per_step: float  # on average, without padding
    steps_per_epoch: float

    def at(self, step: int) -> Stage:
        """The stage of the batch that is trained on once `step` steps are done."""
        return self.stage

    @property
    def total_steps(self) -> int:
        return self.to_steps(self.max_duration)

    def to_steps(self, time: str) -> int:
        """Convert a time such as `500ba`, `2e9tok`, `1ep` or `0.1dur` to steps, rounding up."""
        amount, unit = parse_time(time)
        if unit == "dur":
            return math.ceil(amount * self.total_steps)
        steps_per_unit = {"ba": 1, "tok": 1 / self.tokens_per_step, "ep": self.steps_per_epoch}[unit]
        steps = float(amount) * steps_per_unit
        return math.ceil(steps * (1 - 1e-12))  # so that a rounding error just above a whole number adds no step


@dataclass(frozen=True)
class EvalSchedule:
    """The steps after which a run is evaluated: step 0 if `first`, every `interval`-th, and the last."""

    first: bool
    interval: int | None  # with None, no step after 0 is evaluated
    total_steps: int

    def is_due(self, step: int) -> bool:
        if step == 0:
            return self.first
        if self.interval is None:
            return False
        return step % self.interval == 0 or step == self.total_steps
