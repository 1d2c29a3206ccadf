"""Stop all ranks at the same point when any of them has a reason to."""

from collections.abc import Callable

from composer import Callback, Logger, State

from llm.parallel.ranks import Ranks


class TrainingStopped(Exception):
    """Leaves `fit()` at once. Composer's `stop_training()` would rewrite the duration and start a validation."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class StopCoordinator(Callback):
    def __init__(self, ranks: Ranks, reasons: dict[str, Callable[[], bool]], on_step: Callable[[], None]) -> None:
        """`on_step` hears that a step is finished, so that there is now something to lose."""
        self.ranks, self.reasons, self.on_step = ranks, reasons, on_step

    def batch_end(self, state: State, logger: Logger) -> None:
        self.on_step()

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if state.timestamp < state.max_duration:
            self._agree()

    def eval_batch_end(self, state: State, logger: Logger) -> None:
        self._agree()

    def _agree(self) -> None:
        votes = self.ranks.sum([holds() for holds in self.reasons.values()])
        for reason, count in zip(self.reasons, votes, strict=True):
            if count:
                raise TrainingStopped(reason)
