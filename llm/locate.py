"""Resolve a MODEL argument or `load_path` to a checkpoint, an export or a Hugging Face model.

The functions take a callback rather than return the model. A checkpoint turns out to be corrupt only while it is being
read, and the callback is then called again with the one before it.
"""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from llm.checkpoint.reader import Checkpoint, NoCheckpoint, find_checkpoints, load_newest_intact
from llm.checkpoint.stored import EXPORT_FILE, CheckpointModel, ExportedModel, FolderModel, StoredModel
from llm.errors import Corrupt, UserError
from llm.hf.folder import CONFIG_FILE, HUB_PREFIX, HuggingFaceModel
from llm.small_files import MAX_SETTINGS_BYTES, parse_json, read_at_most, read_small_file
from llm.stores import Store, open_store, retry

T = TypeVar("T")


def read_stored_model(
    location: str, read: Callable[[StoredModel], T], average: str | None = None, store_timeout: float | None = None
) -> T:
    """Call `read` on the model at `location`. For a run folder, that is its newest intact checkpoint.

    `average` names one of a checkpoint's weight averages. A store is retried for `store_timeout` seconds.
    """
    folder_model = _open_folder_model(location, store_timeout)
    if folder_model is not None:
        if average is not None:
            raise UserError(
                f"{location} has one set of weights, so no average {average!r}. Only checkpoints have them."
            )
        return read(folder_model)
    try:
        return _read_newest_intact(find_checkpoints(location, store_timeout), read, average)
    except NoCheckpoint:
        raise UserError(
            f"There is no checkpoint or model at {location}. "
            "Give a run folder, one of its checkpoints/step-N, an exported folder, or hf:NAME."
        ) from None


def read_starting_model(
    save_folder: str | None, load_path: str, read: Callable[[StoredModel], T], store_timeout: float | None = None
) -> T:
    """Call `read` on the run's newest intact checkpoint, or on `load_path` if it has no checkpoint yet.

    This way a relaunch does not depend on `load_path` still being there.
    """
    try:
        checkpoints = find_checkpoints(save_folder, store_timeout) if save_folder else []
    except NoCheckpoint:
        checkpoints = []
    if checkpoints:
        return _read_newest_intact(checkpoints, read, average=None)
    return read_stored_model(load_path, read, store_timeout=store_timeout)


def read_training_state(save_folder: str | None, load_path: str | None, store_timeout: float) -> dict[str, Any] | None:
    """The `state.json` that a run will go on from: its own newest, or else that of the checkpoint at `load_path`.

    Whatever is missing or damaged is left for the loading of the checkpoint to report.
    """
    for location in (save_folder, load_path):
        if not location or location.startswith(HUB_PREFIX):
            continue
        with contextlib.suppress(NoCheckpoint):
            for checkpoint in find_checkpoints(location, store_timeout):
                with contextlib.suppress(Corrupt):
                    return checkpoint.state
    return None


def _read_newest_intact(checkpoints: list[Checkpoint], read: Callable[[StoredModel], T], average: str | None) -> T:
    _, result = load_newest_intact(checkpoints, lambda checkpoint: read(CheckpointModel(checkpoint, average)))
    return result


def _open_folder_model(location: str, store_timeout: float | None) -> FolderModel | None:
    """Return the export or Hugging Face model at `location`, or None if it is neither."""
    if location.startswith("hf://"):
        raise UserError(f"{location}: a model on the hub is written hf:NAME, as in hf:openai-community/gpt2.")
    if location.startswith(HUB_PREFIX):
        return HuggingFaceModel(location)

    store = open_store(location)
    export_record = retry(lambda: _read_json(store, EXPORT_FILE), store_timeout)
    if export_record is not None:
        return ExportedModel(store, export_record, store_timeout)
    hf_config = retry(lambda: _read_json(store, CONFIG_FILE), store_timeout)
    if hf_config is not None:
        return HuggingFaceModel(location, store_timeout)
    return None


def _read_json(store: Store, key: str) -> Any:
    """The parsed file, or None if there is none."""
    name = f"{store.url}/{key}"
    path = store.local_path(key)
    try:
        if path is not None:
            return parse_json(read_small_file(path, name), name)
        with store.open(key) as file:
            return parse_json(read_at_most(file, name, MAX_SETTINGS_BYTES), name)
    except (FileNotFoundError, NotADirectoryError):
        return None
