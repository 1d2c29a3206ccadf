"""The local folders where checkpoints wait for upload, and recovery of those that an earlier job left there."""

import contextlib
import functools
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from llm.checkpoint.local_copy import LocalCopy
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
    """The local folder for a remote run. Each attempt stages its checkpoints in a folder of its own within it."""
    run_name = store.url.rpartition("/")[2]
    url_hash = checksum(store.url.encode())[:12]
    return cache_root() / "runs" / f"{run_name}-{url_hash}"


def staging_folder(store: Store, token: str) -> Path:
    """An attempt's staging folder. It is named by the attempt's token, since it is in use before there is a number."""
    return staging_root(store) / f"attempt-{token}"


class _Waiting(NamedTuple):
    """A checkpoint in a staging folder, and those of its files that this node has intact."""

    folder: Path
    manifest: Manifest
    files: list[str]


@dataclass(frozen=True)
class UploadRecovery:
    """Finishes the uploads of dead attempts, each node with the files it has, and deletes their staging folders."""

    store: Store
    own_folder: Path
    local_copy: LocalCopy
    ranks: Ranks
    store_timeout: float
    run_id: str
    rollbacks: list[Rollback]

    def run(self, listing: CheckpointListing, only_attempt: int | None) -> bool:
        """Call on all ranks. `listing` is what the store has. Returns whether a checkpoint was added to it.

        With `only_attempt`, other attempts' checkpoints and those that cannot be completed stay on the disks.
        """
        with contextlib.ExitStack() as locks:
            folders = self._lock_abandoned_folders(locks)
            waiting_by_rank = self.ranks.on_every_rank(lambda: self._find_waiting(folders, listing, only_attempt))
            complete, missing = _split_by_completeness([found for waiting in waiting_by_rank for found in waiting])
            for manifest in complete:
                self._upload(manifest, waiting_by_rank[self.ranks.rank])
            if only_attempt is None:
                for checkpoint_id, file in missing.items():
                    log.warning(f"Skipping the checkpoint of {checkpoint_id}: no disk here has {file} intact.")
            usable = [*listing.usable, *(manifest.id for manifest in complete)]
            stored = {*usable, *listing.rolled_back}
            for folder in folders:
                if only_attempt is None or stored.issuperset(self._checkpoints_in(folder)):
                    if usable:
                        self.local_copy.keep(max(usable), LocalStore(folder))
                    shutil.rmtree(folder, ignore_errors=True)
        return bool(complete)

    def _lock_abandoned_folders(self, locks: contextlib.ExitStack) -> list[Path]:
        """On each node's first rank: lock and return the staging folders that no running job has locked."""
        if self.ranks.local_rank != 0:
            return []
        abandoned = []
        for folder in sorted(staging_root(self.store).glob("attempt-*")):
            if folder == self.own_folder:
                continue  # a process can take its own lock again
            lock = FolderLock(folder)
            locks.callback(lock.release)
            if lock.acquire():
                abandoned.append(folder)
        return abandoned

    def _checkpoints_in(self, folder: Path) -> list[CheckpointId]:
        return list_checkpoints(LocalStore(folder).list("checkpoints"), self.rollbacks).usable

    def _find_waiting(
        self, folders: list[Path], listing: CheckpointListing, only_attempt: int | None
    ) -> list[_Waiting]:
        stored = listing.usable + listing.rolled_back
        newest_attempt = max((checkpoint_id.attempt for checkpoint_id in stored), default=0)
        waiting = []
        for folder in folders:
            for checkpoint_id in self._checkpoints_in(folder):
                overtaken = checkpoint_id.attempt < newest_attempt  # a later attempt has gone on without it
                if checkpoint_id in stored or overtaken or only_attempt not in (None, checkpoint_id.attempt):
                    continue
                try:
                    waiting.append(self._verify(folder, checkpoint_id))
                except Corrupt as error:
                    if only_attempt is None:
                        log.warning(f"Skipping the checkpoint of {checkpoint_id} on local disk: {error}.")
        return waiting

    def _verify(self, folder: Path, checkpoint_id: CheckpointId) -> _Waiting:
        checkpoint = Checkpoint(LocalStore(folder), checkpoint_id)
        if checkpoint.manifest.run_id != self.run_id:
            raise Corrupt("its run was deleted from the store")
        intact = []
        for file in checkpoint.manifest.files:
            # A file that is missing here may be on another node.
            with contextlib.suppress(Corrupt), checkpoint.fetch(file):
                intact.append(file)
        return _Waiting(folder, checkpoint.manifest, intact)

    def _upload(self, manifest: Manifest, waiting_here: list[_Waiting]) -> None:
        """Upload each node's files of one checkpoint, and commit it."""

        def upload_files() -> None:
            for waiting in waiting_here:
                if waiting.manifest.id != manifest.id:
                    continue
                for file in waiting.files:
                    key = f"{manifest.id.folder}/{file}"
                    retry(functools.partial(self.store.upload, key, waiting.folder / key), self.store_timeout)

        def commit() -> None:
            retry(lambda: self.store.write(manifest.key, manifest.to_bytes()), self.store_timeout)

        self.ranks.on_every_rank(upload_files)
        self.ranks.on_rank_zero(commit)
        log.info(f"Uploaded the checkpoint of {manifest.id}, which was waiting on local disk.")


def _split_by_completeness(found: list[_Waiting]) -> tuple[list[Manifest], dict[CheckpointId, str]]:
    """The checkpoints whose files the nodes have between them, from old to new, and a missing file of each other."""
    manifests = {waiting.manifest.id: waiting.manifest for waiting in found}
    complete = []
    missing = {}
    for checkpoint_id, manifest in sorted(manifests.items()):
        present = {file for waiting in found if waiting.manifest.id == checkpoint_id for file in waiting.files}
        if present.issuperset(manifest.files):
            complete.append(manifest)
        else:
            missing[checkpoint_id] = min(manifest.files.keys() - present)
    return complete, missing
