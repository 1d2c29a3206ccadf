"""Tell the launcher which step is in progress, so that it can recognise a failure that recurs."""

from collections.abc import Callable

from composer import Callback, Logger, State


class StepAnnouncer(Callback):
    """Calls a function with each step's number, counted from 1, as the step begins."""

    def __init__(self, announce: Callable[[int], None]) -> None:
        self.announce = announce

    def before_dataloader(self, state: State, logger: Logger) -> None:
        self.announce(int(state.timestamp.batch) + 1)
