"""Each attempt's `stream.json`: its plan of the data, and where it found each source."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from llm.checkpoint.records import Rollback, config_folder, read_rollbacks
from llm.data.stream.plan import Skip, StreamPlan
from llm.stores import Store, open_store
from llm.stores.credentials import redact

STREAM_FILE = "stream.json"


class StreamRecord(NamedTuple):
    """The content of a `stream.json`."""

    plan: StreamPlan
    locations: Mapping[str, str]  # each source's prepared training split; for raw files, it is in the cache

    def to_bytes(self) -> bytes:
        return json.dumps(self.plan.to_json() | {"locations": redact(dict(self.locations))}).encode()


def read_stream_record(store: Store, attempt: int) -> StreamRecord | None:
    """Returns None for an attempt of release 1, and for one that was ended before its first step."""
    record = store.read_json(f"{config_folder(attempt)}/{STREAM_FILE}")
    if record is None:
        return None
    return StreamRecord(StreamPlan.from_json(record), record.get("locations", {}))


class RecordedSkips(NamedTuple):
    """What a run's rollbacks have ruled out."""

    skips: list[Skip]
    release_1_ranges: list[tuple[int, int]]  # positions in the one segment that such a run has


def read_skips(store: Store, rollbacks: Sequence[Rollback]) -> RecordedSkips:
    """Give each rollback's positions the meaning that they had in the attempt that diverged."""
    recorded = RecordedSkips(skips=[], release_1_ranges=[])
    for rollback in rollbacks:
        record = read_stream_record(store, rollback.attempt)
        if record is None:
            recorded.release_1_ranges.append(rollback.skip)
        else:
            recorded.skips.append(record.plan.skip(*rollback.skip))
    return recorded


def read_inherited_skips(load_path: str, total_steps: int) -> RecordedSkips:
    """Read the skips of the run that a branch starts from, which may be newer than the checkpoint at `load_path`.

    Those beyond the branch's end are left out, so that a cool-down does not depend on what its parent met later.
    """
    location = str(open_store(load_path).local_path() or load_path)
    store = open_store(re.sub(r"/checkpoints(/step-\d+)?/?$", "", location))
    return read_skips(store, [rollback for rollback in read_rollbacks(store) if rollback.onset <= total_steps])
