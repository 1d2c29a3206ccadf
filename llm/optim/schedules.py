"""Learning-rate schedules: a linear warm-up, followed by a constant, cosine, linear or warmup-stable-decay course."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from llm.config.optim import SchedulerConfig


class Cooldown(NamedTuple):
    """The point at which a run branched off another. Its decay starts no earlier, and from the rate reached there."""

    step: int
    multiplier: float  # as a share of the peak


@dataclass(frozen=True)
class LearningRateCurve:
    """A schedule with its lengths in steps. One curve spans all the stages of a run."""

    config: SchedulerConfig
    total: int
    warmup: int
    decay: int
    cooldown: Cooldown | None = None

    def at(self, update: int) -> float:
        return lr_multiplier(
            self.config, update, total=self.total, warmup=self.warmup, decay=self.decay, cooldown=self.cooldown
        )


def lr_multiplier(
    config: SchedulerConfig, update: int, *, total: int, warmup: int, decay: int, cooldown: Cooldown | None = None
) -> float:
    """The learning rate of an update, counted from 0, as a share of the peak.

    `total`, `warmup` and `decay` are the lengths in steps of the run, its warm-up and WSD's decay. No update has a
    learning rate of zero, because a decay ends just after the last one.
    """
    if update < warmup:
        return (update + 1) / warmup
    if config.name == "constant":
        return 1.0

    decay_start = warmup
    if config.name == "wsd":
        decay_start = max(total - decay, warmup)
    top = 1.0
    if cooldown is not None:
        decay_start = max(decay_start, cooldown.step)
        top = cooldown.multiplier
    decay_steps = max(total - decay_start, 1)
    steps_decayed = max(update - decay_start, 0)
    progress = min(steps_decayed / decay_steps, 1.0)

    if config.name == "cosine":
        remaining = (1 + math.cos(math.pi * progress)) / 2
    elif config.name == "wsd" and config.shape == "sqrt":
        remaining = 1 - math.sqrt(progress)
    else:
        remaining = 1 - progress
    return config.alpha_f + (top - config.alpha_f) * remaining
