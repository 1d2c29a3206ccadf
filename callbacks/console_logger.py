"""Progress for a person: a bar on a terminal, plain lines anywhere else."""

import collections
import datetime
import logging
import re
import statistics
import sys
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

log = logging.getLogger("dalsegno")


class ConsoleLogger(LoggerDestination):
    def __init__(self, interval: int) -> None:
        self.interval = interval
        self._latest: dict[str, Any] = {}
        self._recent: collections.deque[dict[str, Any]] = collections.deque(maxlen=20)
        self._bar: Progress | None = None
        self._steps = 0

    def fit_start(self, state: State, logger: Logger) -> None:
        if sys.stdout.isatty():
            self._bar = Progress(BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}"))
            self._task = self._bar.add_task("", total=state.max_duration.value, completed=int(state.timestamp.batch))
            self._bar.start()

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._latest |= metrics
        for name in (key.removeprefix("loss/") for key in metrics if re.match(r"loss/(average/[^/]+/)?eval", key)):
            shown = {"loss": ".4f", "perplexity": ",.2f", "elbo": ",.2f", "bits_per_byte": ".4f"}
            parts = [
                f"{k.replace('_', ' ')} {metrics[f'{k}/{name}']:{f}}"
                for k, f in shown.items()
                if f"{k}/{name}" in metrics
            ]
            log.info(f"step {step}  {name.replace('eval', 'validation', 1).replace('/', ' ')}: {', '.join(parts)}")

    def batch_end(self, state: State, logger: Logger) -> None:
        step, total = int(state.timestamp.batch), state.max_duration.value
        self._steps += 1
        if self._steps == 2:
            self._recent.clear()  # the first step includes compilation
        self._recent.append(dict(self._latest))
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=self._summary(total - step))
        elif self._steps == 1 or step == total or step % self.interval == 0:
            log.info(f"step {step}/{total}  {self._summary(total - step)}")

    def post_close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _summary(self, steps_left: int) -> str:
        times = [row["time/step"] for row in self._recent]

        def mean(key: str) -> float:
            return statistics.fmean([row[key] for row in self._recent], times)

        left = datetime.timedelta(seconds=round(steps_left * statistics.fmean(times)))
        speed = f"{mean('throughput/tokens_per_sec'):,.0f} tokens/s  MFU {mean('throughput/mfu'):.0%}"
        return f"loss {self._latest['loss/train/total']:.4f}  {speed}  {left} left"
