"""Write `metrics.jsonl`, which has one line of JSON for each step."""

import json
import os
from collections.abc import Callable
from pathlib import Path

from llm.stores.local import atomic_write
from llm.training.step_logger import Metrics, StepLogger


class MetricsFile(StepLogger):
    """The logger that writes `metrics.jsonl`.

    The last line is rewritten when more metrics arrive for its step, such as those of a validation that a preemption
    put off.
    """

    def __init__(self, path: Path, history: bytes, step: int) -> None:
        super().__init__()
        self.path = path
        self._history = history
        self._file = None
        self._last_line_offset = history.rfind(b"\n", 0, -1) + 1
        self._last_record: Metrics = {"step": step}
        if history:
            self._last_record = json.loads(history[self._last_line_offset :])

    def start(self) -> None:
        """Reset the file to its contents at the checkpoint. Later lines belong to lost steps."""
        with atomic_write(self.path) as file:
            file.write(self._history)
        self._file = self.path.open("r+b", buffering=0)

    def log_step(self, step: int, metrics: Metrics) -> None:
        self._last_line_offset = self._file.seek(0, os.SEEK_END)
        self._last_record = {"step": step, **metrics}
        self._write_last_line()

    def amend_step(self, metrics: Metrics) -> None:
        self._last_record |= metrics
        self._write_last_line()

    def snapshot(self) -> Callable[[], bytes]:
        """Return a function that gives the file's contents as they are now. Another thread may call it later."""
        last_line_offset = self._last_line_offset
        last_line = self._encode_last_line()

        def read() -> bytes:
            with self.path.open("rb") as file:
                return file.read(last_line_offset) + last_line  # the earlier lines never change

        return read

    def post_close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _encode_last_line(self) -> bytes:
        return json.dumps(self._last_record).encode() + b"\n"

    def _write_last_line(self) -> None:
        if self._file is None:
            return
        self._file.seek(self._last_line_offset)
        self._file.write(self._encode_last_line())
        self._file.truncate()
