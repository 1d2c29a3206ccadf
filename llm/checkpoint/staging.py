"""The local folders where checkpoints wait for upload, and recovery of those that an earlier job left there."""

import contextlib
import functools
import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llm.checkpoint.lock import FolderLock
from llm.checkpoint.manifest import CheckpointId, Manifest
from llm.checkpoint.reader import Checkpoint, CheckpointListing, list_checkpoints
from llm.checkpoint.records import Rollback
from llm.errors import Corrupt
from llm.parallel.ranks import Ranks
from llm.stores import Store, cache_root, retry
from llm.stores.base import checksum
from llm.stores.local import LocalStore

log = logging.getLogger("dalsegno")


def staging_root(store: Store) -> Path:
    """The local folder for a remote run. Each attempt stages its checkpoints in `attempt-N` within it."""
    run_name = store.url.rpartition("/")[2]
    url_hash = checksum(store.url.encode())[:12]
    return cache_root() / "runs" / f"{run_name}-{url_hash}"


class _NodeUpload(NamedTuple):
    """The files of a checkpoint that one node had intact and has uploaded."""

    manifest: Manifest
    files: list[str]


@dataclass(frozen=True)
class UploadRecovery:
    """Finishes the uploads of dead attempts, each node with the files it has, and deletes their staging folders."""

    store: Store
    ranks: Ranks
    store_timeout: float
    run_id: str
    rollbacks: list[Rollback]

    def run(self, listing: CheckpointListing, commit: Callable[[Manifest], None]) -> None:
        """Call on all ranks. `listing` is what the store has; `commit` is called for each completed checkpoint."""
        with contextlib.ExitStack() as locks:
            folders = self._lock_abandoned_folders(locks)
            uploads_by_rank = self.ranks.on_every_rank(lambda: self._upload_folders(folders, listing))
            _commit_complete([upload for uploads in uploads_by_rank for upload in uploads], commit)
            for folder in folders:
                shutil.rmtree(folder, ignore_errors=True)
        self.ranks.all_gather(None)  # a barrier, so that no rank locks its new staging folder while this goes on

    def _lock_abandoned_folders(self, locks: contextlib.ExitStack) -> list[Path]:
        """On each node's first rank: lock and return the staging folders that no running job has locked."""
        if self.ranks.local_rank != 0:
            return []
        abandoned = []
        for folder in sorted(staging_root(self.store).glob("attempt-*")):
            lock = FolderLock(folder)
            locks.callback(lock.release)
            if lock.acquire():
                abandoned.append(folder)
        return abandoned

    def _upload_folders(self, folders: list[Path], listing: CheckpointListing) -> list[_NodeUpload]:
        stored = listing.usable + listing.rolled_back
        newest_attempt = max((checkpoint_id.attempt for checkpoint_id in stored), default=0)
        uploads = []
        for folder in folders:
            disk = LocalStore(folder)
            for checkpoint_id in list_checkpoints(disk.list("checkpoints"), self.rollbacks).usable:
                overtaken = checkpoint_id.attempt < newest_attempt  # a later attempt has gone on without it
                if checkpoint_id in stored or overtaken:
                    continue
                upload = self._upload_checkpoint(Checkpoint(disk, checkpoint_id))
                if upload is not None:
                    uploads.append(upload)
        return uploads

    def _upload_checkpoint(self, checkpoint: Checkpoint) -> _NodeUpload | None:
        try:
            manifest = checkpoint.manifest
        except Corrupt as error:
            log.warning(f"Skipping the checkpoint of {checkpoint.id} on local disk: {error}.")
            return None
        if manifest.run_id != self.run_id:
            log.warning(
                f"Skipping the checkpoint of {checkpoint.id} on local disk: its run was deleted from the store."
            )
            return None
        uploaded = []
        for file in manifest.files:
            # A file that is missing here may be on another node.
            with contextlib.suppress(Corrupt), checkpoint.fetch(file) as path:
                retry(functools.partial(self.store.upload, checkpoint.prefix + file, path), self.store_timeout)
                uploaded.append(file)
        return _NodeUpload(manifest, uploaded)


def _commit_complete(uploads: list[_NodeUpload], commit: Callable[[Manifest], None]) -> None:
    """Commit each checkpoint whose files the nodes have uploaded between them."""
    manifests: dict[CheckpointId, Manifest] = {}
    uploaded: dict[CheckpointId, set[str]] = {}
    for upload in uploads:
        manifests[upload.manifest.id] = upload.manifest
        uploaded.setdefault(upload.manifest.id, set()).update(upload.files)
    for checkpoint_id, manifest in sorted(manifests.items()):
        missing = set(manifest.files) - uploaded[checkpoint_id]
        if missing:
            log.warning(f"Skipping the checkpoint of {checkpoint_id}: no disk here has {min(missing)} intact.")
        else:
            commit(manifest)
            log.info(f"Uploaded the checkpoint of {checkpoint_id}, which was waiting on local disk.")
