"""What a job that a newer launch has superseded does to undo the uploads that it had under way."""

from collections.abc import Callable

from llm.checkpoint.manifest import group_by_checkpoint
from llm.checkpoint.records import config_folder, record_key, record_numbers
from llm.stores import Store


def copy_until_current(store: Store, copy: Callable[[], None]) -> None:
    """Call `copy`, which writes a shared file from the newest attempt's own files, until those stay the same."""
    while True:
        keys = _attempts_files(store)
        copy()
        if _attempts_files(store) == keys:
            return


def _attempts_files(store: Store) -> set[str]:
    manifests = {key for key in store.list("checkpoints") if "/manifest." in key}
    return manifests | set(store.list(config_folder()))


def copy_newest_config(store: Store) -> None:
    """Copy the newest attempt's `config.yaml`, and the files beside it, to the top of the run folder."""
    keys = sorted(store.list(config_folder()))
    newest_folder = keys[-1].rpartition("/")[0]
    for key in keys:
        folder, _, name = key.rpartition("/")
        if folder == newest_folder:
            store.write(name, store.read(key))


def delete_late_checkpoints(store: Store, attempt: int) -> None:
    """Delete what `attempt` uploaded after it was superseded, unless the newer attempt may resume from it."""
    newest = max(record_numbers(store, "attempts"))
    newer_record = store.read_json(record_key("attempts", newest)) or {}
    newer_start_step = newer_record.get("start_step") if newest > attempt else None
    for checkpoint_id, keys in group_by_checkpoint(store.list("checkpoints")).items():
        if checkpoint_id.attempt != attempt:
            continue
        manifest_key = checkpoint_id.key("manifest.json")
        came_too_late = newer_start_step is not None and checkpoint_id.step > newer_start_step
        if came_too_late or manifest_key not in keys:
            store.delete([manifest_key])
            store.delete(keys)
