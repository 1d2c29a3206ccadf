"""Decide when to save, and what to tag the checkpoint with."""

import math
import time
from collections.abc import Callable
from typing import Any

from composer import Callback, Logger, State
from torch import Tensor

from llm.checkpoint.manifest import Manifest
from llm.checkpoint.saver import Saver, SmallFiles
from llm.kernels.host_copy import finish_queued_work
from llm.training.step import StepStatus


class Checkpointer(Callback):
    state_key = "Checkpointer"

    def __init__(
        self,
        saver: Saver,
        status: StepStatus,
        tensors: Callable[[], dict[str, Tensor]],
        small_files: Callable[[State], SmallFiles],
        *,
        every_steps: int | None,
        every_seconds: float | None,
        keep_every: int | None,
    ) -> None:
        self.saver, self.status, self.tensors, self.small_files = saver, status, tensors, small_files
        self.every_steps, self.every_seconds, self.keep_every = every_steps, every_seconds, keep_every
        self.periodic_saves, self.periodic_step = 0, 0
        self.best_loss: float | None = None
        self.saved: tuple[int, int | None] | None = None  # the step, and the last validated one, in the newest save
        self._clock, self._reserved = time.monotonic(), False

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if state.timestamp >= state.max_duration:
            return  # saved by whoever called fit(), with no need for a copy
        ahead = self.every_seconds or (self.every_steps or math.inf) < state.max_duration.value
        if not self.save_if_due(state, logger) and ahead and not self._reserved:
            self.saver.reserve(self.tensors())
        self._reserved = True

    def save_if_due(self, state: State, logger: Logger) -> bool:
        timed = self.every_seconds is not None and time.monotonic() - self._clock >= self.every_seconds
        if self.every_seconds is not None:
            timed = bool(self.saver.folder.ranks.sum([timed])[0])
        if not self._note(state, timed):
            return False
        finish_queued_work()
        started = time.perf_counter()
        self._save(state, last=False)
        logger.log_metrics({"time/checkpoint": time.perf_counter() - started})
        return True

    def save_last(self, state: State) -> None:
        """Save the present step as training ends or stops, unless it is saved already."""
        self._note(state, timed=False)
        self._save(state, last=True)

    def _note(self, state: State, timed: bool) -> bool:
        """Count a periodic save and a new best loss, and say whether this step is either."""
        step, loss = int(state.timestamp.batch), self._val_loss(state)
        periodic = step != self.periodic_step and (timed or bool(self.every_steps and step % self.every_steps == 0))
        if periodic:
            self.periodic_saves, self.periodic_step, self._clock = self.periodic_saves + 1, step, time.monotonic()
        best = (
            self.saver.history.retention.best and loss is not None and (self.best_loss is None or loss < self.best_loss)
        )
        if best:
            self.best_loss = loss
        return periodic or best

    def _val_loss(self, state: State) -> float | None:
        step, loss = int(state.timestamp.batch), self.status.val_loss
        return (
            loss if step and self.status.validated_step == step and loss is not None and math.isfinite(loss) else None
        )

    def _save(self, state: State, last: bool) -> None:
        step, folder = int(state.timestamp.batch), self.saver.folder
        if step == 0 or self.saved == (step, self.status.validated_step):
            return
        self.saved = step, self.status.validated_step
        permanent = bool(self.keep_every and step == self.periodic_step and self.periodic_saves % self.keep_every == 0)
        tags = Manifest(folder.run_id, folder.attempt, step, {}, self._val_loss(state), permanent, self.status.suspect)
        self.saver.save(self.tensors(), self.small_files(state), tags, last)

    def state_dict(self) -> dict[str, Any]:
        return {"periodic_saves": self.periodic_saves, "periodic_step": self.periodic_step, "best_loss": self.best_loss}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.periodic_saves, self.periodic_step = state["periodic_saves"], state["periodic_step"]
        self.best_loss = state["best_loss"]
