"""A run's stages and its length in steps, and the conversion of tokens, epochs and fractions of the run to steps.

Steps are counted from 0: step N is the update that follows the checkpoint `step-N`. The learning rate has a schedule
of its own, in `llm/optim/schedules.py`.
"""

import bisect
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

from llm.config.base import Conflicts, parse_time
from llm.config.rope import RopeScaling


@dataclass(frozen=True)
class Stage:
    """A stretch of steps with one batch size, sequence length, data mixture and RoPE."""

    global_batch_size: int  # in sequences, over all ranks
    seq_len: int
    weights: Mapping[str, float | None]  # for every source; 0 is not read, and None is the source's number of tokens
    name: str = "main"
    start_step: int = 0  # the number of steps before the stage; set by `build_schedule`
    duration: str | None = None  # as the config gives it
    rope_theta: float = 10_000.0
    rope_scaling: RopeScaling | None = None

    @property
    def batch_shape(self) -> tuple[int, int]:
        return self.global_batch_size, self.seq_len

    @property
    def mixture(self) -> dict[str, Fraction | None]:
        """The sources that are read, with their exact shares of the tokens. It is the same for 7:3 and 70:30."""
        weights = {name: weight for name, weight in self.weights.items() if weight != 0}
        if len(weights) == 1:
            return dict.fromkeys(weights, Fraction(1))
        if None in weights.values():
            return dict.fromkeys(weights)
        exact = {name: Fraction(str(weight)) for name, weight in weights.items()}
        return {name: weight / sum(exact.values()) for name, weight in exact.items()}

    def trains_like(self, other: "Stage") -> bool:
        """Whether the two differ only in their names and places, so that a boundary between them changes nothing."""
        same_rope = self.rope_theta == other.rope_theta and self.rope_scaling == other.rope_scaling
        return same_rope and self.batch_shape == other.batch_shape and self.mixture == other.mixture


class StepSize(NamedTuple):
    """How much of the data one step of a stage takes."""

    tokens_per_step: float  # on average, without padding
    steps_per_epoch: float

    def in_unit(self, unit: str) -> Fraction:
        """One step, in `ba`, `tok` or `ep`."""
        if unit == "tok":
            return Fraction(self.tokens_per_step)
        if unit == "ep":
            return 1 / Fraction(self.steps_per_epoch)
        return Fraction(1)


@dataclass(frozen=True)
class Period:
    """An interval such as `1e9tok`, whose length in steps may differ from stage to stage."""

    start_steps: tuple[int, ...]  # of each stage
    lengths: tuple[int, ...]  # the interval in each stage, in steps

    @classmethod
    def of_steps(cls, length: int) -> "Period":
        return cls((0,), (length,))

    def length_at(self, step: int) -> int:
        """The interval in steps, in the stage of this step."""
        return self.lengths[bisect.bisect_right(self.start_steps[1:], step)]

    def count(self, step: int) -> int:
        """How many whole intervals lie in the first `step` steps. One may begin in a stage and end in the next."""
        elapsed = Fraction(0)
        for start, end, length in zip(self.start_steps, (*self.start_steps[1:], step), self.lengths, strict=True):
            elapsed += Fraction(max(min(end, step) - start, 0), length)
        return math.floor(elapsed)

    def is_due(self, step: int) -> bool:
        """Whether an interval ends once `step` steps are done."""
        return self.count(step) > self.count(step - 1)


@dataclass(frozen=True)
class Schedule:
    """Gives the stage of each step, and converts times to steps. `build_schedule` makes one.

    Times are converted before training, so all ranks and all resumes agree on them.
    """

    stages: tuple[Stage, ...]  # in order; each has at least one step
    step_sizes: tuple[StepSize, ...]  # for each stage
    max_duration: str
    total_steps: int

    def at(self, step: int) -> Stage:
        """The stage of the batch that is trained on once `step` steps are done. After the run's end it is the last."""
        return self.stages[self.index_at(step)]

    def index_at(self, step: int) -> int:
        """The index of `at(step)` in `stages`."""
        return bisect.bisect_right(self.boundaries, step)

    def last_trained(self, step: int) -> Stage:
        """The stage that the weights were trained in once `step` steps are done. At step 0 it is the first."""
        return self.at(step - 1)

    @property
    def boundaries(self) -> list[int]:
        """The steps at which the second stage and the later ones start."""
        return [stage.start_step for stage in self.stages[1:]]

    @property
    def stage_steps(self) -> list[range]:
        """The steps of each stage."""
        ends = [*self.boundaries, self.total_steps]
        return [range(stage.start_step, end) for stage, end in zip(self.stages, ends, strict=True)]

    def tokens_at(self, step: int) -> float:
        """The expected number of tokens in the first `step` steps, without padding."""
        return float(self._time_at(step, "tok"))

    def to_steps(self, time: str) -> int:
        """Convert a time from the run's start, such as `500ba`, `2e9tok`, `1ep` or `0.1dur`, to steps, rounding up."""
        amount, unit = self._without_fraction(time)
        lengths = [len(steps) for steps in self.stage_steps]
        return _steps_to_cover(amount, unit, lengths, self.step_sizes)

    def to_final_steps(self, time: str) -> int:
        """Like `to_steps`, for a time that ends with the run."""
        amount, unit = self._without_fraction(time)
        lengths = [len(steps) for steps in self.stage_steps]
        return _steps_to_cover(amount, unit, lengths[::-1], self.step_sizes[::-1])

    def every(self, interval: str) -> Period:
        """Convert an interval. In each stage it is rounded up to whole steps."""
        amount, unit = self._without_fraction(interval)
        lengths = tuple(_round_up(amount / size.in_unit(unit)) for size in self.step_sizes)
        return Period(tuple(stage.start_step for stage in self.stages), lengths)

    def _without_fraction(self, time: str) -> tuple[Fraction, str]:
        """A time's amount and unit. A fraction of the run is given in the unit of `max_duration`, as in Composer."""
        amount, unit = parse_time(time)
        if unit != "dur":
            return amount, unit
        _, unit = parse_time(self.max_duration)
        return amount * self._time_at(self.total_steps, unit), unit

    def _time_at(self, step: int, unit: str) -> Fraction:
        time = Fraction(0)
        for stage, end, size in zip(self.stages, (*self.boundaries, step), self.step_sizes, strict=True):
            time += max(min(end, step) - stage.start_step, 0) * size.in_unit(unit)
        return time


def build_schedule(
    stages: Sequence[Stage], step_sizes: Sequence[StepSize], max_duration: str, fixed_lengths: Sequence[int] = ()
) -> Schedule:
    """Give each stage its `start_step`. Raises `Conflicts` if the stages do not fit into `max_duration`.

    `fixed_lengths` has the steps of the first stages, if the run has been through them. Their durations are not
    converted again, since a longer run or a larger data set would give another result.
    """
    run_amount, run_unit = parse_time(max_duration)

    def steps_of(index: int) -> int:
        amount, unit = parse_time(stages[index].duration or "")
        if unit == "dur":
            amount *= run_amount
            unit = run_unit
        return _round_up(amount / step_sizes[index].in_unit(unit))

    last = len(stages) - 1
    lengths = list(fixed_lengths[:last])
    lengths += [steps_of(index) for index in range(len(lengths), last)]
    total_steps = _steps_to_cover(run_amount, run_unit, lengths, step_sizes)

    placed = [dataclasses.replace(stage, start_step=sum(lengths[:index])) for index, stage in enumerate(stages)]
    for stage in placed:
        if stage.start_step >= total_steps:
            reason = (
                f"ends the run at step {total_steps}, and stage {stage.name} would start at step {stage.start_step}"
            )
            raise Conflicts({"max_duration": f"{reason}. Raise it, or shorten or remove stages"})
    if stages[last].duration is not None:
        last_length = total_steps - placed[last].start_step
        # Each earlier stage was rounded up, which may take one step from the last.
        is_rounded = not (stages[last].duration or "").endswith("ba")
        if abs(steps_of(last) - last_length) > (last if is_rounded else 0):
            reason = f"is {steps_of(last)} steps, but the last stage runs to max_duration, which gives it {last_length}"
            raise Conflicts({f"stages.{last}.duration": f"{reason}. Leave it out"})
    return Schedule(tuple(placed), tuple(step_sizes), max_duration, total_steps)


def _steps_to_cover(amount: Fraction, unit: str, lengths: Sequence[int], step_sizes: Sequence[StepSize]) -> int:
    """The steps that `amount` takes, through stages of these lengths. The last stage goes on as long as needed."""
    steps = 0
    for length, size in zip(lengths, step_sizes[:-1], strict=False):
        steps_in_stage = _round_up(amount / size.in_unit(unit))
        if steps_in_stage <= length:
            return steps + steps_in_stage
        steps += length
        amount -= length * size.in_unit(unit)
    return steps + _round_up(amount / step_sizes[-1].in_unit(unit))


def _round_up(steps: Fraction) -> int:
    return math.ceil(float(steps) * (1 - 1e-12))  # so that a rounding error just above a whole number adds no step


@dataclass(frozen=True)
class EvalSchedule:
    """The steps after which a run is evaluated: step 0 if `first`, the end of every `interval`, and the last."""

    first: bool
    interval: Period | None  # with None, no step after 0 is evaluated
    total_steps: int

    def is_due(self, step: int) -> bool:
        if step == 0:
            return self.first
        if self.interval is None:
            return False
        return self.interval.is_due(step) or step == self.total_steps
