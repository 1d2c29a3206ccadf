"""The JSON records of a run's attempts and rollbacks. They are stored beside the checkpoints and never deleted."""

import re
from typing import Any, Literal, NamedTuple

from llm.checkpoint.manifest import CheckpointId
from llm.stores import Store

RUN_VERSION = 1
RUN_FILE = "run.json"
RecordKind = Literal["attempts", "rollbacks"]


class Rollback(NamedTuple):
    """A return to an earlier checkpoint after the loss diverged. The field names are part of the stored format."""

    attempt: int  # the attempt that diverged
    onset: int  # the first bad step
    noticed: int  # the step at which the NaN guard acted
    skip: tuple[int, int]  # the range of positions in the data that is never trained on again
    reason: str

    def undoes(self, checkpoint: CheckpointId) -> bool:
        """Whether the checkpoint was saved after the divergence began and before this rollback."""
        return checkpoint.attempt <= self.attempt and checkpoint.step >= self.onset


def record_key(kind: RecordKind, attempt: int) -> str:
    return f"{kind}/{attempt:05}.json"


def record_numbers(store: Store, kind: RecordKind) -> list[int]:
    """The attempts that have a record of this kind, in order."""
    numbers = []
    for key in store.list(kind):
        if match := re.fullmatch(rf"{kind}/(\d+)\.json", key):
            numbers.append(int(match[1]))
    return sorted(numbers)


def read_records(store: Store, kind: RecordKind) -> list[dict[str, Any]]:
    return [store.read_json(record_key(kind, number)) for number in record_numbers(store, kind)]


def read_rollbacks(store: Store) -> list[Rollback]:
    rollbacks = []
    for record in read_records(store, "rollbacks"):
        record["skip"] = tuple(record["skip"])
        rollbacks.append(Rollback(**record))
    return rollbacks
