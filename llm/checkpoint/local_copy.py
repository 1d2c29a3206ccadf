"""A node's files of the newest checkpoint in an object store, kept so that a resume need not download them."""

import contextlib
import logging
import os
import shutil
from pathlib import Path

from llm.checkpoint.manifest import CheckpointId, group_by_checkpoint
from llm.stores.local import LocalStore

log = logging.getLogger("dalsegno")


class LocalCopy:
    """The folder `root`, with the files that this node wrote of one checkpoint.

    It is only a cache. The store says which checkpoints exist, and a file is used only if it matches the store's
    manifest. So any of it may be stale, damaged or deleted.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._newest: CheckpointId | None = None

    def path(self, checkpoint_id: CheckpointId, file: str) -> Path:
        """Where the file is, if this node has it. `file` is its name as stored."""
        return self._folder(checkpoint_id) / file

    def keep(self, checkpoint_id: CheckpointId, staging: LocalStore) -> None:
        """Move a stored checkpoint's files here from a staging folder, in place of any other checkpoint's."""
        if self._newest is not None and checkpoint_id < self._newest:  # a job that stops uploads its newest first
            return
        keys = group_by_checkpoint(staging.list(checkpoint_id.folder)).get(checkpoint_id, [])
        if not keys:
            return
        self._newest = checkpoint_id
        folder = self._folder(checkpoint_id)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for other in self.root.iterdir():
                if other != folder:
                    shutil.rmtree(other, ignore_errors=True)
            for key in keys:
                path = staging.local_path(key)
                if path.name.startswith("manifest."):
                    continue
                with contextlib.suppress(FileNotFoundError):  # a node that shares this disk has moved it
                    os.replace(path, folder / path.name)
        except OSError as error:
            log.warning(f"Step {checkpoint_id.step} is not kept on local disk, so a resume downloads it: {error}")

    def delete(self) -> None:
        shutil.rmtree(self.root, ignore_errors=True)

    def _folder(self, checkpoint_id: CheckpointId) -> Path:
        return self.root / f"step-{checkpoint_id.step}.a{checkpoint_id.attempt}"
