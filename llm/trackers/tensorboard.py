"""The TensorBoard tracker. Composer's own logger can neither rewind to an earlier step nor write to our stores."""

import io
import time
from typing import Any

from llm.stores import Store
from llm.trackers.base import Tracker

# An object store cannot append, so each flush uploads the whole event file. At this size a new file is started.
_MAX_FILE_BYTES = 2**21


class TensorBoard(Tracker):
    """Writes event files to a local folder or an object store, and beside them the last step that they contain."""

    name = "TensorBoard"

    def __init__(self, store: Store, folder: str, run_id: str, attempt: int, flush_interval: float) -> None:
        self.store = store
        self.folder = folder
        self.attempt = attempt
        self.flush_interval = flush_interval
        self._progress_key = f"{folder}/{run_id}.json"
        self._file_number = 0
        self._last_step = 0
        self._flushed_bytes = 0

    def open(self, step: int) -> int:
        """A killed job leaves the event files behind its checkpoint or ahead of it, so restart from the earlier."""
        progress = self.store.read_json(self._progress_key) or {"step": 0}
        self._last_step = min(step, progress["step"])
        self._start_file()
        # On reading this event, TensorBoard discards what it has for this step and all later ones.
        self._add_event(step=self._last_step, session_log={"status": "START"})
        return self._last_step

    def write(self, step: int, scalars: dict[str, float], histograms: dict[str, list[float]]) -> None:
        values: list[dict[str, Any]] = [{"tag": key, "simple_value": value} for key, value in scalars.items()]
        for key, counts in histograms.items():
            histogram = {
                "min": 0,
                "max": len(counts),
                "num": sum(counts),
                "bucket_limit": range(1, len(counts) + 1),
                "bucket": counts,
            }
            values.append({"tag": key, "histo": histogram})
        self._add_event(step=step, summary={"value": values})
        self._last_step = step

    def flush(self) -> None:
        contents = self._buffer.getvalue()
        if len(contents) == self._flushed_bytes:
            return
        path = self.store.local_path(self._file_key)
        if path is None:
            self.store.write(self._file_key, contents)
        else:
            # Append in place: a running TensorBoard keeps the file open, and would not notice a replacement.
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(contents[file.tell() :])
        self.store.write_json(self._progress_key, {"step": self._last_step})
        if len(contents) >= _MAX_FILE_BYTES:
            self._start_file()
        self._flushed_bytes = self._buffer.tell()

    def close(self, finished: bool) -> None:
        self.flush()

    def _start_file(self) -> None:
        self._file_number += 1
        self._buffer = io.BytesIO()
        # TensorBoard reads files in the order of their names. Timestamps will not do, as machines' clocks may differ.
        self._file_key = f"{self.folder}/events.out.tfevents.{self.attempt:05}-{self._file_number:05}"
        self._add_event(file_version="brain.Event:2")

    def _add_event(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        event = Event(wall_time=time.time(), **fields)
        RecordWriter(self._buffer).write(event.SerializeToString())
