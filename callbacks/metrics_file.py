"""`metrics.jsonl`: one line a step."""

import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from composer import Logger, State
from composer.loggers import LoggerDestination

from llm.stores.local import writing

# Composer's counters from before the step. The line has `step`, `tokens` and `epoch` from after it.
_STALE = ("time/batch", "time/sample", "time/token", "time/epoch", "trainer/")


class MetricsFile(LoggerDestination):
    """The last line stays open to additions, such as a validation that a preemption put off."""

    def __init__(self, path: Path, history: bytes, step: int) -> None:
        """`history` is the file as it was at the checkpoint of `step`; later lines belong to lost steps."""
        with writing(path) as file:
            file.write(history)
        self.path, self._file = path, path.open("r+b", buffering=0)
        self._last_line = history.rfind(b"\n", 0, -1) + 1
        self._row: dict[str, Any] = json.loads(history[self._last_line :]) if history else {"step": step}
        self._unfinished: dict[str, Any] | None = None

    def batch_start(self, state: State, logger: Logger) -> None:
        self._unfinished = {}

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        values = {key: _plain(value) for key, value in metrics.items() if not key.startswith(_STALE)}
        if self._unfinished is not None:
            self._unfinished |= values
        elif values:
            self._row |= values
            self._write()

    def batch_end(self, state: State, logger: Logger) -> None:
        self._last_line = self._file.seek(0, 2)
        self._row, self._unfinished = {"step": int(state.timestamp.batch), **(self._unfinished or {})}, None
        self._write()

    def snapshot(self) -> Callable[[], bytes]:
        """A reader, for another thread to call later, of the file as it is now."""
        length, line = self._last_line, self._line()

        def read() -> bytes:
            with self.path.open("rb") as file:
                return file.read(length) + line

        return read

    def post_close(self) -> None:
        self._file.close()

    def _line(self) -> bytes:
        return json.dumps(self._row).encode() + b"\n"

    def _write(self) -> None:
        self._file.seek(self._last_line)
        self._file.write(self._line())
        self._file.truncate()


def _plain(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
