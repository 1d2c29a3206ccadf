"""The learning rate's course, as a share of its peak."""

import math

from llm.config.optim import SchedulerConfig


def lr_multiplier(config: SchedulerConfig, update: int, *, total: int, warmup: int, decay: int) -> float:
    """The factor for an update counted from 0. No update has a rate of zero: a decay ends just after the last."""
    if update < warmup:
        return (update + 1) / warmup
    if config.name == "constant":
        return 1.0
    start = max(total - decay, warmup) if config.name == "wsd" else warmup
    progress = min(max(update - start, 0) / max(total - start, 1), 1.0)
    if config.name == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    else:
        left = 1 - (math.sqrt(progress) if config.name == "wsd" and config.shape == "sqrt" else progress)
    return config.alpha_f + (1 - config.alpha_f) * left
