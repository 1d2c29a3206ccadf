"""TensorBoard's event files, in any store. Composer's own logger can neither go back a step nor reach our stores."""

import io
import time
from typing import Any

from llm.stores import Store
from llm.trackers.base import Tracker

_FILE_BYTES = 2**21  # an object store cannot append, so each flush sends the file again, until it is this large


class TensorBoard(Tracker):
    name = "TensorBoard"

    def __init__(self, store: Store, folder: str, run_id: str, attempt: int, flush_interval: float) -> None:
        self.store, self.folder, self.attempt, self.flush_interval = store, folder, attempt, flush_interval
        self._progress = f"{folder}/{run_id}.json"
        self._files = self._step = self._sent = 0

    def open(self, step: int) -> int:
        """A killed job leaves the files behind its checkpoint, or ahead of it. Both are mended from here."""
        self._step = min(step, (self.store.read_json(self._progress) or {"step": 0})["step"])
        self._begin_file()
        self._add(step=self._step, session_log={"status": "START"})  # readers forget this step and all later ones
        return self._step

    def write(self, step: int, scalars: dict[str, float], counts: dict[str, list[float]]) -> None:
        values: list[dict[str, Any]] = [{"tag": key, "simple_value": value} for key, value in scalars.items()]
        for key, bars in counts.items():
            shape = {"min": 0, "max": len(bars), "num": sum(bars), "bucket_limit": range(1, len(bars) + 1)}
            values.append({"tag": key, "histo": {**shape, "bucket": bars}})
        self._add(step=step, summary={"value": values})
        self._step = step

    def flush(self) -> None:
        events = self._events.getvalue()
        if len(events) == self._sent:
            return
        if (path := self.store.local_path(self._key)) is None:
            self.store.write(self._key, events)
        else:  # in place, since a running TensorBoard holds the file open and would not notice a new one
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(events[file.tell() :])
        self.store.write_json(self._progress, {"step": self._step})
        if len(events) >= _FILE_BYTES:
            self._begin_file()
        self._sent = self._events.tell()

    def close(self, finished: bool) -> None:
        self.flush()

    def _begin_file(self) -> None:
        # Readers take the files in the order of their names, and the clocks of two machines may disagree.
        self._files, self._events = self._files + 1, io.BytesIO()
        self._key = f"{self.folder}/events.out.tfevents.{self.attempt:05}-{self._files:05}"
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        RecordWriter(self._events).write(Event(wall_time=time.time(), **fields).SerializeToString())
