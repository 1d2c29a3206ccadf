"""Which checkpoint files a rank has uploaded, and how long the others will take."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from llm.checkpoint.manifest import CheckpointId, Manifest


class _Transfer(NamedTuple):
    """The file that is being uploaded."""

    checkpoint_id: CheckpointId
    bytes: int
    started: float


class UploadProgress:
    """One rank's record of its uploads. The upload thread writes it, and any thread may ask for an estimate."""

    def __init__(self, rank: int) -> None:
        self.files_uploaded = 0
        self._rank = rank
        self._lock = threading.Lock()
        self._stored: dict[CheckpointId, set[str]] = {}
        self._transfer: _Transfer | None = None
        # The bytes and seconds of the finished files, for the last two checkpoints.
        self._measurements: dict[CheckpointId, tuple[int, float]] = {}

    def files_left(self, manifest: Manifest) -> dict[str, int]:
        """The sizes of this rank's files that are not in the store yet."""
        with self._lock:
            stored = self._stored.get(manifest.id, set())
            own_files = {file: record.bytes for file, record in manifest.files.items() if record.rank == self._rank}
            return {file: size for file, size in own_files.items() if file not in stored}

    @contextlib.contextmanager
    def uploading(self, checkpoint_id: CheckpointId, file: str, size: int) -> Iterator[None]:
        """Time one file's upload, and record the file as stored unless the block raises."""
        transfer = _Transfer(checkpoint_id, size, time.monotonic())
        self._transfer = transfer
        try:
            yield
        finally:
            self._transfer = None
        with self._lock:
            self.files_uploaded += 1
            self._stored.setdefault(checkpoint_id, set()).add(file)
            total_bytes, seconds = self._measurements.pop(checkpoint_id, (0, 0.0))
            self._measurements[checkpoint_id] = (total_bytes + size, seconds + time.monotonic() - transfer.started)
            self._measurements = dict(list(self._measurements.items())[-2:])

    def forget_all_but(self, checkpoint_id: CheckpointId) -> None:
        """Call before a commit, which may delete the files of unfinished checkpoints from the store."""
        with self._lock:
            self._stored = {checkpoint_id: self._stored.get(checkpoint_id, set())}

    def seconds_left(self, manifest: Manifest) -> float:
        """An estimate of the time that this rank needs for its remaining files. It is 0 until something is measured."""
        transfer = self._transfer
        bytes_left = sum(self.files_left(manifest).values())
        with self._lock:
            measured_bytes = sum(size for size, _ in self._measurements.values())
            measured_seconds = sum(seconds for _, seconds in self._measurements.values())
        seconds_per_byte = measured_seconds / max(measured_bytes, 1)
        if transfer is None:
            return bytes_left * seconds_per_byte

        # The file under way shows that the link is at best as fast as if it finished now.
        elapsed = time.monotonic() - transfer.started
        at_best = (measured_seconds + elapsed) / max(measured_bytes + transfer.bytes, 1)
        seconds_per_byte = max(seconds_per_byte, at_best)
        if transfer.checkpoint_id != manifest.id:
            return bytes_left * seconds_per_byte
        return bytes_left * seconds_per_byte - min(elapsed, transfer.bytes * seconds_per_byte)
