"""One forked rank of the chaos benchmark's job. It trains as any rank does, and reports its progress."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from composer import Callback, Logger, State

from dalsegno.launch import rank

_STEP_DELAY = 0.05  # seconds
_SYNC_DELAY = 0.01  # seconds for each file that is written


class _Progress(Callback):
    """Tells the benchmark, through shared memory, how far rank 0 is."""

    def __init__(self, shared_values: Sequence[Any], step_delay: float) -> None:
        self.first_step, self.last_step, self.is_evaluating = shared_values
        self.step_delay = step_delay

    def after_forward(self, state: State, logger: Logger) -> None:
        time.sleep(self.step_delay)

    def batch_end(self, state: State, logger: Logger) -> None:
        self.last_step.value = int(state.timestamp.batch)
        self.first_step.value = self.first_step.value or self.last_step.value

    def eval_start(self, state: State, logger: Logger) -> None:
        self.is_evaluating.value = True

    def eval_end(self, state: State, logger: Logger) -> None:
        self.is_evaluating.value = False


def _slow_down_the_disk() -> None:
    fsync = os.fsync

    def slow_fsync(fd: Any) -> None:
        time.sleep(_SYNC_DELAY)
        fsync(fd)

    os.fsync = slow_fsync


def main(
    arguments: list[str], environment: dict[str, str], log: Path, shared_values: Sequence[Any], paced: bool
) -> None:
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    if paced:
        _slow_down_the_disk()

    def make_callbacks() -> list[Callback]:
        if environment["RANK"] != "0":
            return []
        return [_Progress(shared_values, _STEP_DELAY if paced else 0.0)]

    rank.main(arguments, make_callbacks)
