"""The Composer callbacks that the benchmark gives to `train.py` through `callbacks.custom`."""

import math
import os
import signal
import time
from pathlib import Path
from typing import Any

from composer import Callback, Logger, State
from composer.loggers import LoggerDestination

from benchmarks.gpu.stopwatch import Stopwatch, count_model


class TimeSteps(LoggerDestination):
    """Drives a `Stopwatch`. It is a logger too, to learn the loss without a device read of its own."""

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.loss = math.nan
        self.skipped_a_step = False
        self.stopwatch: Stopwatch | None = None

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self.loss = metrics.get("loss/train/total", self.loss)
        self.skipped_a_step |= "guard/skipped" in metrics

    def batch_checkpoint(self, state: State, logger: Logger) -> None:
        if self.stopwatch is None:
            net = state.model.net
            tokens = len(state.batch["input_ids"]) * net.max_seq_len
            gpu = state.device.name == "gpu"
            self.stopwatch = Stopwatch(self.path, tokens, gpu, count_model(net.config, net.max_seq_len))
        # A step that the NaN guard skipped did less work, which makes the timing worthless.
        self.stopwatch.step_done(
            int(state.timestamp.batch), lambda: math.nan if self.skipped_a_step else float(self.loss)
        )


class KillAfterSave(Callback):
    """Sends SIGKILL to its own process in the middle of a step, once the run folder holds a checkpoint."""

    def __init__(self, step: int, folder: str) -> None:
        self.step = step
        self.folder = Path(folder)

    def after_backward(self, state: State, logger: Logger) -> None:
        if int(state.timestamp.batch) + 1 == self.step:
            while not any(self.folder.glob("checkpoints/*/manifest.*.json")):  # it is written in the background
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)
