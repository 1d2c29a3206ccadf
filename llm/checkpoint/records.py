"""The JSON records of a run's attempts and rollbacks. They are stored beside the checkpoints and never deleted."""

import re
from typing import Any, Literal, NamedTuple

from llm.checkpoint.manifest import CheckpointId
from llm.stores import Store

RUN_VERSION = 2
RUN_FILE = "run.json"
STAGES_VERSION = 1
STAGES_FILE = "stages.json"  # the newest launch's stages, with tokens and passes for each source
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


def config_folder(attempt: int | None = None) -> str:
    """The folder with one attempt's `config.yaml`, or the folder of those of all attempts."""
    return "configs" if attempt is None else f"configs/{attempt:05}"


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
    """The run's rollbacks. One that a superseded job recorded after the next attempt had started does not count."""
    records = read_records(store, "rollbacks")
    if not records:
        return []
    newest_attempt, applied = _rollbacks_of_newest_attempt(store)
    rollbacks = []
    for record in records:
        if record["attempt"] >= newest_attempt or record["attempt"] in applied:
            record["skip"] = tuple(record["skip"])
            rollbacks.append(Rollback(**record))
    return rollbacks


def _rollbacks_of_newest_attempt(store: Store) -> tuple[int, list[int]]:
    """The newest attempt whose record lists the rollbacks that it applied, and that list. Version 1 has none."""
    for number in reversed(record_numbers(store, "attempts")):
        record = store.read_json(record_key("attempts", number)) or {}
        if "start_step" in record:
            return (number, record["rollbacks"]) if "rollbacks" in record else (0, [])
    return 0, []
