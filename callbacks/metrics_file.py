"""`metrics.jsonl`: one line a step."""

import json
from collections.abc import Callable
from pathlib import Path

from llm.stores.local import atomic_write
from llm.training.step_logger import StepLogger, Values


class MetricsFile(StepLogger):
    """The last line stays open to additions, such as a validation that a preemption put off."""

    def __init__(self, path: Path, history: bytes, step: int) -> None:
        """`history` is the file as it was at the checkpoint of `step`; later lines belong to lost steps."""
        super().__init__()
        with atomic_write(path) as file:
            file.write(history)
        self.path, self._file = path, path.open("r+b", buffering=0)
        self._last_line = history.rfind(b"\n", 0, -1) + 1
        self._row: Values = json.loads(history[self._last_line :]) if history else {"step": step}

    def log_step(self, step: int, values: Values) -> None:
        self._last_line, self._row = self._file.seek(0, 2), {"step": step, **values}
        self._write()

    def amend_step(self, values: Values) -> None:
        self._row |= values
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
