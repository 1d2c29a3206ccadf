"""Read a run's `stages.json`: its stages, with the planned tokens and passes for each source."""

from typing import Any

from pydantic import BaseModel, FiniteFloat, ValidationError

from llm.checkpoint.records import STAGES_FILE, STAGES_VERSION
from llm.errors import UserError, check_version
from llm.stores import Store


class _Reading(BaseModel):
    """How much is read of one source, in one stage or in all."""

    share: FiniteFloat | None = None
    tokens: int | None
    passes: FiniteFloat | None


class _Stage(BaseModel):
    """A stage has the steps after `start_step`, up to `end_step`."""

    name: str
    start_step: int
    end_step: int
    global_train_batch_size: int
    max_seq_len: int
    rope_theta: FiniteFloat | None
    rope_scaling: dict[str, str | bool | FiniteFloat | None] | None
    tokens: int
    sources: dict[str, _Reading]


class _StageTable(BaseModel):
    """The part of the file that the report shows."""

    stages: list[_Stage]
    sources: dict[str, _Reading]


def read_stage_table(store: Store) -> dict[str, Any]:
    """Return the `stages` and the totals of the `sources`. A run folder of format version 1 has none."""
    file_name = f"{store.url}/{STAGES_FILE}"
    stored = store.read_json(STAGES_FILE)
    if stored is None:
        return {"stages": [], "sources": {}}
    if isinstance(stored, dict):
        check_version(file_name, stored.get("version"), STAGES_VERSION)
    try:
        return _StageTable.model_validate(stored).model_dump()
    except ValidationError:
        raise UserError(f"{file_name} is damaged. Remove it, or launch the run again, which rewrites it.") from None
