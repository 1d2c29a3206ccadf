"""Show training progress: as a progress bar on a terminal, and as plain lines anywhere else."""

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

from llm.schedule import Period, Schedule

log = logging.getLogger("dalsegno")

_SPEED_WINDOW = 20  # steps over which the speed is averaged
_VALIDATION_LOSS = re.compile(r"loss/(average/[^/]+/)?eval")
_VALIDATION_FORMATS = {"loss": ".4f", "perplexity": ",.2f", "elbo": ",.2f", "bits_per_byte": ".4f"}


class ConsoleLogger(LoggerDestination):
    """Shows the loss, the speed and the time left, and prints the result of each validation.

    Without a terminal it prints a line for the first step, the last, and at the end of every `interval`.
    """

    def __init__(self, interval: Period, schedule: Schedule) -> None:
        self.interval = interval
        self.schedule = schedule
        self._latest_metrics: dict[str, Any] = {}
        self._recent_steps: collections.deque[dict[str, Any]] = collections.deque(maxlen=_SPEED_WINDOW)
        self._bar: Progress | None = None
        self._steps_seen = 0  # by this logger, so not those before a resume

    def fit_start(self, state: State, logger: Logger) -> None:
        if sys.stdout.isatty():
            self._bar = Progress(BarColumn(bar_width=None), MofNCompleteColumn(), TextColumn("{task.description}"))
            self._task = self._bar.add_task("", total=state.max_duration.value, completed=int(state.timestamp.batch))
            self._bar.start()

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        self._latest_metrics |= metrics
        for key in metrics:
            if _VALIDATION_LOSS.match(key):
                log.info(f"step {step}  {_format_validation(key.removeprefix('loss/'), metrics)}")

    def batch_end(self, state: State, logger: Logger) -> None:
        step = int(state.timestamp.batch)
        self._steps_seen += 1
        steps_in_stage = step - self.schedule.last_trained(step).start_step
        if min(self._steps_seen, steps_in_stage) <= 2:
            self._recent_steps.clear()  # a stage has its own speed, and its first step includes compilation
        self._recent_steps.append(dict(self._latest_metrics))

        total_steps = state.max_duration.value
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=self._format_progress(step, total_steps))
        elif self._steps_seen == 1 or step == total_steps or self.interval.is_due(step):
            log.info(f"step {step}/{total_steps}  {self._format_progress(step, total_steps)}")

    def post_close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _format_progress(self, step: int, total_steps: int) -> str:
        schedule = self.schedule
        tokens_per_step = schedule.step_sizes[schedule.index_at(step - 1)].tokens_per_step
        # The steps of later stages are counted in steps of the present size.
        steps_left = (schedule.tokens_at(total_steps) - schedule.tokens_at(step)) / tokens_per_step
        step_times = self._recent_values("time/step")
        time_left = datetime.timedelta(seconds=round(steps_left * statistics.fmean(step_times)))
        tokens_per_sec = statistics.fmean(self._recent_values("throughput/tokens_per_sec"), weights=step_times)
        mfu = statistics.fmean(self._recent_values("throughput/mfu"), weights=step_times)
        loss = self._latest_metrics["loss/train/total"]
        return f"loss {loss:.4f}  {tokens_per_sec:,.0f} tokens/s  MFU {mfu:.0%}  {time_left} left"

    def _recent_values(self, key: str) -> list[float]:
        return [metrics[key] for metrics in self._recent_steps]


def _format_validation(set_name: str, metrics: dict[str, Any]) -> str:
    """Describe the metrics of one validation set. `set_name` ends their names, as `eval/web` ends `loss/eval/web`."""
    parts = []
    for metric, number_format in _VALIDATION_FORMATS.items():
        key = f"{metric}/{set_name}"
        if key in metrics:
            parts.append(f"{metric.replace('_', ' ')} {metrics[key]:{number_format}}")
    title = set_name.replace("eval", "validation", 1).replace("/", " ")
    return f"{title}: {', '.join(parts)}"
