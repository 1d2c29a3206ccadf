"""Skip steps that are not finite, and ask for a roll-back when they persist or the loss spikes."""

import logging
import math
import statistics
from typing import Any

from composer import Callback, Logger, State

from llm.config.callbacks import NanGuardConfig
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")


class Diverged(Exception):
    """Raised on all ranks at the same step."""

    def __init__(self, reason: str, onset: int, noticed: int, skip: tuple[int, int]) -> None:
        super().__init__(reason)
        self.reason, self.onset, self.noticed, self.skip = reason, onset, noticed, skip


class NanGuard(Callback):
    state_key = "NanGuard"

    def __init__(self, config: NanGuardConfig, status: StepStatus) -> None:
        self.config, self.status = config, status
        self.baseline: list[float] = []  # the losses before the present trouble
        self.spike: list[float] = []
        self.skips = 0
        self.onset: list[int] | None = None  # the step and the place in the stream at which the trouble began

    def after_train_batch(self, state: State, logger: Logger) -> None:
        status, config, step = self.status, self.config, int(state.timestamp.batch) + 1
        if status.overflow:
            return
        if status.bad_ranks or not math.isfinite(status.grad_norm):
            self._skip(state, logger, step)
        elif status.loss is not None:
            self.skips = 0
            self._observe(status.loss)
        start, end = state.batch["span"]
        self.onset = (self.onset or [step, start]) if self.skips or self.spike else None
        status.suspect = self.onset is not None
        if self.onset is None:
            return
        if self.skips >= config.max_skips:
            reason = f"{self.skips} steps in a row were not finite"
        elif config.spike_steps is not None and len(self.spike) >= config.spike_steps:
            reason = f"the loss spiked from {statistics.fmean(self.baseline):.3f} for {len(self.spike)} steps"
        else:
            return
        raise Diverged(reason, self.onset[0], step, (self.onset[1], end + config.extra_batches * (end - start)))

    def _skip(self, state: State, logger: Logger, step: int) -> None:
        # An optimizer passes over parameters that have no gradient, so its state stays as it is too.
        state.optimizers[0].zero_grad(set_to_none=True)
        self.status.skipped, self.skips, ranks = True, self.skips + 1, self.status.bad_ranks
        what = f"the loss of rank {', '.join(map(str, ranks))}" if ranks else "the gradient"
        log.warning(f"Step {step} is skipped: {what} is not finite.")
        logger.log_metrics({"guard/skipped": 1} | ({"guard/rank": ranks[0]} if ranks else {}))

    def _observe(self, loss: float) -> None:
        window = self.config.spike_window
        if self.config.spike_steps is not None and len(self.baseline) >= window:
            mean = statistics.fmean(self.baseline)
            deviation = math.sqrt(statistics.fmean([(value - mean) ** 2 for value in self.baseline]))
            if loss > mean + self.config.spike_deviations * deviation:
                self.spike.append(loss)
                return
        self.baseline, self.spike = [*self.baseline, *self.spike, loss][-window:], []

    def state_dict(self) -> dict[str, Any]:
        return {"baseline": self.baseline, "spike": self.spike, "skips": self.skips, "onset": self.onset}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baseline, self.spike, self.skips = state["baseline"], state["spike"], state["skips"]
        self.onset, self.status.suspect = state["onset"], state["onset"] is not None
