"""The `metrics.jsonl` that a running attempt appends to, and from which its checkpoints take their metrics."""

import contextlib
import gzip
import os
from collections.abc import Callable
from typing import BinaryIO, NamedTuple

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.metric_history import (
    CHUNK_BYTES,
    METRICS_FILE,
    Archive,
    MetricHistory,
    Segment,
    last_line,
    last_record,
)
from llm.stores.base import checksum

SEGMENT_BYTES = 2**18  # lines stay in the checkpoints until there are this many bytes of them


class _Archived(NamedTuple):
    """An archive, and the offset in the local file at which the lines after it start."""

    archive: Archive
    offset: int


class MetricLog:
    """The lines on rank 0's disk. Only the last one can still change.

    In a local run folder this is the run's whole `metrics.jsonl`. In a staging folder it starts where the archive
    ended when the attempt began. `history` is that of the checkpoint which the attempt starts from. `is_branch` says
    that this checkpoint belongs to another run.
    """

    def __init__(self, folder: RunFolder, history: MetricHistory, is_branch: bool) -> None:
        self.folder = folder
        self.path = folder.disk.local_path(METRICS_FILE)
        self.last_line = b""
        self._history = history
        self._is_branch = is_branch
        self._file: BinaryIO | None = None
        self._archived = _Archived(Archive(), 0)  # replaced whole, because one thread writes it and another reads it
        self._last_line_offset = 0

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def open(self) -> None:
        """Reset the file to the history. Any later lines in it belong to lost steps."""
        history = self._history
        if self._is_branch:
            self.folder.disk.write(METRICS_FILE, b"")
            chunks = history.chunks()  # the branch archives a copy, so that it can outlive the other run
        else:
            self._reset_to_archive()
            self._archived = _Archived(history.archive, self.path.stat().st_size)
            chunks = history.recent_chunks()

        self._file = self.path.open("r+b")
        self._file.seek(0, os.SEEK_END)
        for chunk in chunks:
            self._file.write(chunk)
            self.last_line = last_line(chunk)
        self._file.flush()
        self._last_line_offset = self._file.tell() - len(self.last_line)
        self.archive()

    def close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):  # it tries again to write a line whose failure has been reported
                self._file.close()

    def append(self, line: bytes) -> None:
        self._last_line_offset += len(self.last_line)
        self.replace_last_line(line)

    def replace_last_line(self, line: bytes) -> None:
        assert self._file is not None
        self.last_line = line
        try:
            self._file.seek(self._last_line_offset)
            self._file.write(line)
            self._file.truncate()  # which also flushes
        except OSError as error:
            error.filename = str(self.path)  # for the message
            raise

    def snapshot(self) -> Callable[[], MetricHistory]:
        """Return a function that gives the history as it is now. Another thread may call it later."""
        archive, start = self._archived
        end = self._last_line_offset
        line = self.last_line

        def history() -> MetricHistory:
            with self.path.open("rb") as file:
                file.seek(start)
                lines = file.read(end - start) + line  # the earlier lines never change
            return MetricHistory(self.folder.store, archive, gzip.compress(lines, compresslevel=1))

        return history

    def archive(self) -> None:
        """Store the finished lines as segments, if there are enough. Later checkpoints then leave them out.

        It is called after each commit, in the background. So a checkpoint names only segments that are in the store.
        """
        end = self._last_line_offset
        with self.path.open("rb") as file:
            while end - self._archived.offset >= SEGMENT_BYTES:
                file.seek(self._archived.offset)
                lines = file.read(min(end - self._archived.offset, CHUNK_BYTES))
                if not lines.endswith(b"\n"):
                    lines += file.readline()
                os.fsync(file.fileno())  # the next attempt keeps these lines of the file without reading them all
                self._store_segment(lines)

    def _store_segment(self, lines: bytes) -> None:
        archive, offset = self._archived
        attempt = self.folder.attempt
        segment = Segment(attempt, archive.last_step + 1, last_record(lines)["step"])
        self.folder.store.write(segment.key, gzip.compress(lines, compresslevel=1))
        spans = dict(archive.spans) | {attempt: segment.last_step}
        extended = Archive(tuple(spans.items()), archive.size + len(lines), len(lines), checksum(lines))
        self._archived = _Archived(extended, offset + len(lines))

    def _reset_to_archive(self) -> None:
        archive = self._history.archive
        if self.folder.remote:
            self.folder.disk.write(METRICS_FILE, b"")
        elif self._starts_with(archive):
            os.truncate(self.path, archive.size)
        else:
            MetricHistory(self._history.store, archive).write_to(self.path)

    def _starts_with(self, archive: Archive) -> bool:
        """Whether the file starts with the archive's lines. Its last segment tells, since each line holds timings."""
        if not archive.spans or not self.path.is_file():
            return False
        with self.path.open("rb") as file:
            file.seek(archive.size - archive.last_size)
            return checksum(file.read(archive.last_size)) == archive.last_checksum
