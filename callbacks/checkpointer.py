"""Decide at which steps to save a checkpoint. The writing itself is in llm/checkpoint/saver.py."""

import logging
import math
import time
from collections.abc import Callable
from typing import Any

from composer import Callback, Logger, State
from torch import Tensor

from llm.checkpoint.interval import AutoInterval
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.saver import Saver, SmallFiles
from llm.host_copy import finish_queued_work
from llm.schedule import Period
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")
_CHANGE_TO_LOG = 1.5  # the factor by which an automatic interval must change to be logged again


class Checkpointer(Callback):
    """Saves every so many steps or seconds, between stages and, under `save_keep_best`, at each new best loss.

    `tensors` and `small_files` are called at each save, and return what the checkpoint holds. Every `keep_every`-th
    periodic checkpoint is marked as permanent, and so is each one between two stages. With `auto`, rank 0 chooses the
    interval as it goes.
    """

    state_key = "Checkpointer"

    def __init__(
        self,
        saver: Saver,
        status: StepStatus,
        tensors: Callable[[], dict[str, Tensor]],
        small_files: Callable[[State], SmallFiles],
        *,
        period: Period | None,
        every_seconds: float | None,
        keep_every: int | None,
        boundaries: list[int],
        auto: AutoInterval | None = None,
    ) -> None:
        self.saver = saver
        self.status = status
        self.tensors = tensors
        self.small_files = small_files
        self.period = period
        self.every_seconds = every_seconds
        self.keep_every = keep_every
        self.boundaries = boundaries  # the steps at which a stage ends and another starts
        self.auto = auto
        # Each is called with the step before it is saved, and raises if it must not be.
        self.checks: list[Callable[[int], None]] = []

        self.num_periodic_saves = 0
        self.last_periodic_step = 0
        self.best_loss: float | None = None
        # The newest checkpoint's step and last validated step. A step is saved again if it has been validated since.
        self.saved: tuple[int, int | None] | None = None
        self._interval_started = time.monotonic()
        self._is_first_step = True
        self._logged_interval: float | None = None
        self._requested_step: int | None = None

    def request_save(self, step: int) -> None:
        """Make `step`, which is just ending, due. The periodic saves stay where they are. Call on all ranks."""
        self._requested_step = step

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if state.timestamp >= state.max_duration:
            return  # the caller of fit() saves the last step, with no need to copy the tensors first
        if self.auto is not None:
            self._update_auto_interval(self.auto, state, logger)
        has_saved = self.save_if_due(state, logger)
        if self._is_first_step and not has_saved and self._saves_during_training(state):
            self.saver.reserve(self.tensors())
        self._is_first_step = False

    def save_if_due(self, state: State, logger: Logger) -> bool:
        """Save the current step if it is due, and return whether it was. Every rank must call this."""
        is_periodic = self._count_if_periodic(state, time_is_up=self._time_is_up())
        is_best = self._record_if_best(state)
        is_boundary = int(state.timestamp.batch) in self.boundaries
        is_requested = int(state.timestamp.batch) == self._requested_step
        if not (is_periodic or is_best or is_boundary or is_requested):
            return False
        finish_queued_work()  # or the optimizer step would be timed as part of the save
        started = time.perf_counter()
        self._save(state, last=False)
        pause = time.perf_counter() - started
        logger.log_metrics({"time/checkpoint": pause})
        if self.auto is not None:
            self.auto.record_save(time.monotonic() - pause, pause)
        return True

    def save_last(self, state: State) -> None:
        """Save the current step as training ends or stops, unless it is saved already."""
        self._count_if_periodic(state, time_is_up=False)
        self._record_if_best(state)
        self._save(state, last=True)

    def _update_auto_interval(self, auto: AutoInterval, state: State, logger: Logger) -> None:
        """Give it the step's time. Report the interval at the start, and whenever a save has been measured."""
        now = time.monotonic()
        has_news = auto.record_step(self.status.seconds, now, self.saver.is_busy, self.saver.store_is_down)
        if int(state.timestamp.batch) in self.boundaries:
            auto.forget_step_times()
        if not (has_news or (self._is_first_step and auto.is_measured)):
            return
        interval = auto.interval(now)
        logger.log_metrics({"checkpoint/interval": interval, "checkpoint/cost": auto.save_cost})
        logged = self._logged_interval
        if logged is None or not logged / _CHANGE_TO_LOG < interval < logged * _CHANGE_TO_LOG:
            self._logged_interval = interval
            log.info(auto.describe(now))

    def _saves_during_training(self, state: State) -> bool:
        if self.every_seconds or self.auto or self.boundaries:
            return True
        return self.period is not None and self.period.count(state.max_duration.value - 1) > 0

    def _time_is_up(self) -> bool:
        """Return whether the interval in seconds has passed on any rank, so that all ranks save the same step."""
        ranks = self.saver.folder.ranks
        if self.auto is not None:
            is_up = ranks.rank == 0 and self.auto.is_due(time.monotonic())
        elif self.every_seconds is not None:
            is_up = time.monotonic() - self._interval_started >= self.every_seconds
        else:
            return False
        (num_ranks,) = ranks.sum([is_up])
        return num_ranks > 0

    def _count_if_periodic(self, state: State, time_is_up: bool) -> bool:
        """If a periodic save falls on this step and is not counted yet, count it and return True."""
        step = int(state.timestamp.batch)
        if step == self.last_periodic_step:
            return False
        steps_are_up = self.period is not None and self.period.is_due(step)
        if not (time_is_up or steps_are_up):
            return False
        self.num_periodic_saves += 1
        self.last_periodic_step = step
        self._interval_started = time.monotonic()
        return True

    def _record_if_best(self, state: State) -> bool:
        """If the best checkpoint is kept and this step has the lowest loss so far, record it and return True."""
        loss = self._val_loss(state)
        if not self.saver.history.retention.best or loss is None:
            return False
        if self.best_loss is not None and loss >= self.best_loss:
            return False
        self.best_loss = loss
        return True

    def _val_loss(self, state: State) -> float | None:
        """Return the validation loss of the current step, if it has a finite one."""
        step = int(state.timestamp.batch)
        if step == 0 or self.status.validated_step != step:
            return None
        loss = self.status.val_loss
        if loss is None or not math.isfinite(loss):
            return None
        return loss

    def _is_permanent(self, step: int) -> bool:
        if step in self.boundaries:
            return True
        if not self.keep_every or step != self.last_periodic_step:
            return False
        return self.num_periodic_saves % self.keep_every == 0

    def _save(self, state: State, last: bool) -> None:
        step = int(state.timestamp.batch)
        if step == 0 or self.saved == (step, self.status.validated_step):
            return
        for check in self.checks:
            check(step)
        self.saved = (step, self.status.validated_step)
        manifest = Manifest(
            run_id=self.saver.folder.run_id,
            attempt=self.saver.folder.attempt,
            step=step,
            files={},
            val_loss=self._val_loss(state),
            permanent=self._is_permanent(step),
            suspect=self.status.suspect,
        )
        self.saver.save(self.tensors(), self.small_files(state), manifest, last)

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {
            "periodic_saves": self.num_periodic_saves,
            "periodic_step": self.last_periodic_step,
            "best_loss": self.best_loss,
        }
        if self.auto is not None:
            state["auto_interval"] = self.auto.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.num_periodic_saves = state["periodic_saves"]
        self.last_periodic_step = state["periodic_step"]
        self.best_loss = state["best_loss"]
        if self.auto is not None and "auto_interval" in state:
            self.auto.load_state_dict(state["auto_interval"])
