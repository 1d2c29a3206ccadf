"""Ask for a rollback when several steps in a row are not finite, or when the loss spikes."""

import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from composer import Callback, Logger, State

from llm.config.callbacks import NanGuardConfig
from llm.training.step import StepStatus


class Diverged(Exception):
    """The run must roll back to before `onset_step`. It is raised on all ranks at the same step."""

    def __init__(self, reason: str, onset_step: int, noticed_step: int, skipped_range: tuple[int, int]) -> None:
        super().__init__(reason)
        self.reason = reason
        self.onset_step = onset_step
        self.noticed_step = noticed_step
        self.skipped_range = skipped_range  # the positions [start, end) of the data stream to leave out from now on


class _Onset(NamedTuple):
    """Where a stretch of skipped steps or of high losses began."""

    step: int
    position: int  # in the data stream


class NanGuard(Callback):
    """Watches the loss, and the steps that `Update` skipped as not finite, and raises `Diverged`."""

    state_key = "NanGuard"

    def __init__(self, config: NanGuardConfig, status: StepStatus, fresh_starts: Sequence[int] = ()) -> None:
        """After each of the steps `fresh_starts`, a stage changes the loss, so earlier losses are no baseline."""
        self.config = config
        self.status = status
        self.fresh_starts = fresh_starts
        self.baseline_losses: list[float] = []  # the latest losses before the current spike, if there is one
        self.spike_losses: list[float] = []
        self.consecutive_skips = 0
        self.onset: _Onset | None = None

    def batch_end(self, state: State, logger: Logger) -> None:
        status = self.status
        step = int(state.timestamp.batch)
        if step - 1 in self.fresh_starts:
            self.baseline_losses = []
            self.spike_losses = []
        if status.overflow:
            return
        if status.skipped:
            self.consecutive_skips += 1
        elif status.loss is not None:
            self.consecutive_skips = 0
            self._record_loss(status.loss)

        batch_start, batch_end = state.batch["span"]
        if not self.consecutive_skips and not self.spike_losses:
            self.onset = None
        elif self.onset is None:
            self.onset = _Onset(step, batch_start)
        status.suspect = self.onset is not None

        reason = self._reason_to_roll_back()
        if self.onset is not None and reason is not None:
            skip_until = batch_end + self.config.extra_batches * (batch_end - batch_start)
            raise Diverged(reason, self.onset.step, step, skipped_range=(self.onset.position, skip_until))

    def _record_loss(self, loss: float) -> None:
        if self._is_spike(loss):
            self.spike_losses.append(loss)
            return
        # A spike that has ended by itself becomes part of the baseline.
        losses = [*self.baseline_losses, *self.spike_losses, loss]
        self.baseline_losses = losses[-self.config.spike_window :]
        self.spike_losses = []

    def _is_spike(self, loss: float) -> bool:
        if self.config.spike_steps is None or len(self.baseline_losses) < self.config.spike_window:
            return False
        mean = statistics.fmean(self.baseline_losses)
        variance = statistics.fmean([(value - mean) ** 2 for value in self.baseline_losses])
        return loss > mean + self.config.spike_deviations * math.sqrt(variance)

    def _reason_to_roll_back(self) -> str | None:
        if self.consecutive_skips >= self.config.max_skips:
            return f"{self.consecutive_skips} steps in a row were not finite"
        if self.config.spike_steps is not None and len(self.spike_losses) >= self.config.spike_steps:
            baseline = statistics.fmean(self.baseline_losses)
            return f"the loss spiked from {baseline:.3f} for {len(self.spike_losses)} steps"
        return None

    def state_dict(self) -> dict[str, Any]:
        return {
            "baseline": self.baseline_losses,
            "spike": self.spike_losses,
            "skips": self.consecutive_skips,
            "onset": self.onset,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baseline_losses = state["baseline"]
        self.spike_losses = state["spike"]
        self.consecutive_skips = state["skips"]
        self.onset = None if state["onset"] is None else _Onset(*state["onset"])
        self.status.suspect = self.onset is not None
