"""The small records that lie beside a run's checkpoints, and outlive any one of them."""

import re
from typing import NamedTuple

from llm.checkpoint.manifest import CheckpointId
from llm.stores import Store

RUN_VERSION = 1
RUN_FILE = "run.json"


class Rollback(NamedTuple):
    attempt: int
    onset: int  # the first bad step
    noticed: int  # the step at which the guard acted
    skip: tuple[int, int]  # places in the stream of rows that are never trained on again
    reason: str

    def undoes(self, checkpoint: CheckpointId) -> bool:
        return checkpoint.attempt <= self.attempt and checkpoint.step >= self.onset


def record_key(kind: str, attempt: int) -> str:
    return f"{kind}/{attempt:05}.json"


def record_numbers(store: Store, kind: str) -> list[int]:
    return sorted(int(match[1]) for key in store.list(kind) if (match := re.fullmatch(rf"{kind}/(\d+)\.json", key)))


def read_records(store: Store, kind: str) -> list[dict]:
    return [store.read_json(record_key(kind, number)) for number in record_numbers(store, kind)]


def read_rollbacks(store: Store) -> list[Rollback]:
    return [Rollback(**record)._replace(skip=tuple(record["skip"])) for record in read_records(store, "rollbacks")]
