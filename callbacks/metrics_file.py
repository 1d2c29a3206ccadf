"""Write `metrics.jsonl`, which has one line of JSON for each step."""

import json

from llm.checkpoint.metric_log import MetricLog
from llm.training.step_logger import Metrics, StepLogger


class MetricsFile(StepLogger):
    """The logger that writes `metrics.jsonl`, for an attempt that starts after `step`.

    The last line is rewritten when more metrics arrive for its step, such as those of a validation that a preemption
    put off.
    """

    def __init__(self, log: MetricLog, step: int) -> None:
        super().__init__()
        self.log = log
        self._last_record: Metrics = {"step": step}

    def start(self) -> None:
        """Open the file. Metrics that callbacks logged before this are added to its last line."""
        self.log.open()
        early_metrics = {key: value for key, value in self._last_record.items() if key != "step"}
        if self.log.last_line:
            self._last_record = json.loads(self.log.last_line)
        if early_metrics:
            self.amend_step(early_metrics)

    def log_step(self, step: int, metrics: Metrics) -> None:
        self._last_record = {"step": step, **metrics}
        self.log.append(self._encode_last_record())

    def amend_step(self, metrics: Metrics) -> None:
        self._last_record |= metrics
        if self.log.is_open:
            self.log.replace_last_line(self._encode_last_record())

    def post_close(self) -> None:
        self.log.close()

    def _encode_last_record(self) -> bytes:
        return json.dumps(self._last_record).encode() + b"\n"
