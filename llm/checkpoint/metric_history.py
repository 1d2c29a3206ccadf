"""The lines of `metrics.jsonl` as a checkpoint has them, at a cost that does not grow with the run.

Older lines are stored once, in *segments* under `metrics/` in the run folder. A checkpoint holds only the lines after
those, in `metrics.jsonl.gz`, and names the segments that come before them, in `metrics.json`. A checkpoint of format
version 1 has no `metrics.json`, and holds all the lines itself.
"""

import collections
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

from llm.checkpoint.reader import Checkpoint, list_checkpoints
from llm.checkpoint.records import read_rollbacks
from llm.errors import Corrupt
from llm.stores import Store, open_store
from llm.stores.local import atomic_write

log = logging.getLogger("dalsegno")

METRICS_FILE = "metrics.jsonl"
CHUNK_BYTES = 2**21  # how many bytes of lines are held at once, and so the size of the largest segment
_RECENT_FILE = "metrics.jsonl.gz"
_ARCHIVE_FILE = "metrics.json"
_SEGMENT_KEY = re.compile(r"metrics/(?P<first>\d+)-(?P<last>\d+)\.a(?P<attempt>\d+)\.jsonl\.gz")
_PARALLEL_READS = 8


class Segment(NamedTuple):
    """A gzipped file with the lines of the steps from `first_step` to `last_step`. It never changes."""

    attempt: int
    first_step: int
    last_step: int

    @property
    def key(self) -> str:
        return f"metrics/{self.first_step:09}-{self.last_step:09}.a{self.attempt}.jsonl.gz"


@dataclass(frozen=True)
class Archive:
    """Says which segments make up the start of a history. The field names are part of the stored format."""

    # Pairs of an attempt and the last step that is taken from its segments, from old to new. The attempt's later
    # segments, if it has any, hold steps that were lost or rolled back.
    spans: tuple[tuple[int, int], ...] = ()
    size: int = 0  # of the lines in those segments, in bytes
    # The size and checksum of the last segment's lines. They show whether a `metrics.jsonl` starts with this archive.
    last_size: int = 0
    last_checksum: str = ""

    @property
    def last_step(self) -> int:
        return self.spans[-1][1] if self.spans else -1


@dataclass(frozen=True)
class MetricHistory:
    """The lines of `metrics.jsonl` up to some step. The default is the empty history of a new run."""

    store: Store | None = None  # the run folder that has the segments
    archive: Archive = Archive()
    recent_gzip: bytes = b""  # the lines after the archive

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "MetricHistory":
        """Read the checkpoint's own files. The segments are read only when their lines are asked for."""
        archive = Archive()
        if checkpoint.has(_ARCHIVE_FILE):
            fields = json.loads(checkpoint.read(_ARCHIVE_FILE))
            archive = Archive(**fields | {"spans": tuple(map(tuple, fields["spans"]))})
        store = checkpoint.store
        if not checkpoint.prefix:  # the store is the step's folder
            store = open_store(store.url.removesuffix(checkpoint.id.folder))
        return cls(store, archive, checkpoint.read(_RECENT_FILE))

    def checkpoint_files(self) -> dict[str, bytes]:
        return {_RECENT_FILE: self.recent_gzip, _ARCHIVE_FILE: json.dumps(asdict(self.archive)).encode()}

    def chunks(self, from_step: int = 0) -> Iterator[bytes]:
        """Yield the history in pieces of whole lines. Segments that end before `from_step` are left out."""
        if self.store is not None and from_step <= self.archive.last_step:
            segments = _find_segments(self.store, self.archive, from_step)
            yield from _read_segments(self.store, segments)
        yield from self.recent_chunks()

    def recent_chunks(self) -> Iterator[bytes]:
        """Yield the lines after the archive, in pieces of whole lines."""
        with gzip.open(io.BytesIO(self.recent_gzip)) as file:
            while chunk := file.read(CHUNK_BYTES) + file.readline():
                yield chunk

    def records_from(self, first_step: int) -> Iterator[dict[str, Any]]:
        for chunk in self.chunks(first_step):
            if last_record(chunk)["step"] < first_step:
                continue
            lines = chunk.splitlines()
            start = len(lines)
            while start > 0 and json.loads(lines[start - 1])["step"] >= first_step:  # usually only the last few
                start -= 1
            yield from map(json.loads, lines[start:])

    def last_lines(self) -> list[bytes]:
        """The last few megabytes of the lines after the archive."""
        return b"".join(collections.deque(self.recent_chunks(), maxlen=2)).splitlines()

    def write_to(self, path: Path) -> None:
        with atomic_write(path) as file:
            file.writelines(self.chunks())


def last_line(lines: bytes) -> bytes:
    return lines[lines.rfind(b"\n", 0, -1) + 1 :]


def last_record(lines: bytes) -> dict[str, Any]:
    return json.loads(last_line(lines))


def newest_history(store: Store, after_step: int = 0) -> MetricHistory | None:
    """The history in a run's newest checkpoint whose metrics are intact, if that is of a step after `after_step`."""
    for checkpoint_id in list_checkpoints(store.list("checkpoints"), read_rollbacks(store)).usable:
        if checkpoint_id.step <= after_step:
            break
        try:
            return MetricHistory.from_checkpoint(Checkpoint(store, checkpoint_id))
        except Corrupt as error:
            log.warning(f"Skipping the metrics in the checkpoint of {checkpoint_id}: {error}.")
    return None


def read_last_lines(store: Store) -> list[bytes]:
    """The whole lines among the last few megabytes of a run's `metrics.jsonl`, or none if there is no such file."""
    try:
        with store.open(METRICS_FILE) as file:
            start = file.seek(max(0, file.seek(0, io.SEEK_END) - CHUNK_BYTES))
            lines = file.read().split(b"\n")[:-1]  # a killed job may leave half a line
    except FileNotFoundError:
        return []
    return lines[1:] if start else lines


def _find_segments(store: Store, archive: Archive, from_step: int) -> list[Segment]:
    """The archive's segments, from old to new. A gap among them is logged."""
    stored = []
    for key in store.list("metrics"):
        if match := _SEGMENT_KEY.fullmatch(key):
            stored.append(Segment(int(match["attempt"]), int(match["first"]), int(match["last"])))
    last_steps = dict(archive.spans)
    candidates = [segment for segment in stored if segment.last_step <= last_steps.get(segment.attempt, -1)]

    # Go backwards. A write that was taken for failed, and made again with more lines, leaves segments that overlap.
    segments = []
    wanted_step = archive.last_step
    for segment in sorted(candidates, key=lambda segment: (segment.last_step, segment.attempt), reverse=True):
        if segment.last_step > wanted_step or segment.last_step < from_step:
            continue
        if segment.last_step < wanted_step:
            _warn_of_loss(store, segment.last_step + 1, wanted_step, "missing")
        segments.append(segment)
        wanted_step = segment.first_step - 1
    if wanted_step >= from_step:
        _warn_of_loss(store, from_step, wanted_step, "missing")
    return segments[::-1]


def _read_segments(store: Store, segments: list[Segment]) -> Iterator[bytes]:
    """Yield each segment's lines. A damaged one is logged and left out: lost metrics must not stop a run."""
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        for first in range(0, len(segments), _PARALLEL_READS):
            group = segments[first : first + _PARALLEL_READS]
            for segment, data in zip(group, pool.map(store.read, [segment.key for segment in group]), strict=True):
                lines = _decompress(data)
                if lines:
                    yield lines
                else:
                    _warn_of_loss(store, segment.first_step, segment.last_step, "damaged")


def _decompress(data: bytes) -> bytes | None:
    try:
        return gzip.decompress(data)  # which verifies a checksum
    except (OSError, EOFError, zlib.error):
        return None


def _warn_of_loss(store: Store, first_step: int, last_step: int, fault: str) -> None:
    log.warning(f"The metrics of steps {first_step} to {last_step} are {fault} in {store.url}/metrics, and left out.")
