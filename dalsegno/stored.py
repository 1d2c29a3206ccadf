"""From what a user gives as MODEL or `load_path` to the stored model that it names."""

from collections.abc import Callable
from typing import TypeVar

from llm.checkpoint.reader import Checkpoint, NoCheckpoint, find_checkpoints, load_newest_intact
from llm.checkpoint.stored import EXPORT_FILE, CheckpointModel, ExportedModel, FolderModel, StoredModel
from llm.errors import UserError
from llm.hf.folder import CONFIG, PREFIX, HuggingFaceModel
from llm.stores import open_store, retry

T = TypeVar("T")


def with_model(location: str, use: Callable[[StoredModel], T], average: str | None = None, patience: float = 0.0) -> T:
    """Call `use`, for a run folder on one checkpoint after another until one proves intact."""
    if folder := _folder_model(location, patience):
        if average is not None:
            raise UserError(f"{location} holds one set of weights, so no average {average!r}. Only checkpoints do.")
        return use(folder)
    try:
        return _with_newest(find_checkpoints(location, patience), use, average)
    except NoCheckpoint:
        kinds = "a run folder, one of its checkpoints/step-N, an exported folder, or hf:NAME"
        raise UserError(f"There is no checkpoint or model at {location}. Give {kinds}.") from None


def with_origin(save_folder: str | None, load_path: str, use: Callable[[StoredModel], T], patience: float = 0.0) -> T:
    """The run's own checkpoint once it has one, so that a relaunch does not depend on `load_path`."""
    try:
        own = find_checkpoints(save_folder, patience) if save_folder else []
    except NoCheckpoint:
        own = []
    return _with_newest(own, use, None) if own else with_model(load_path, use, patience=patience)


def _with_newest(checkpoints: list[Checkpoint], use: Callable[[StoredModel], T], average: str | None) -> T:
    return load_newest_intact(checkpoints, lambda checkpoint: use(CheckpointModel(checkpoint, average)))[1]


def _folder_model(location: str, patience: float) -> FolderModel | None:
    if location.startswith("hf://"):
        raise UserError(f"{location}: a model on the hub is written hf:NAME, as in hf:openai-community/gpt2.")
    if location.startswith(PREFIX):
        return HuggingFaceModel(location)
    store = open_store(location)
    if (record := retry(lambda: store.read_json(EXPORT_FILE), patience)) is not None:
        return ExportedModel(store, record, patience)
    if retry(lambda: store.read_json(CONFIG), patience) is not None:
        return HuggingFaceModel(location, patience)
    return None
