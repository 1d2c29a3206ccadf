"""Checkpoints that reached a node's disk but not the store before their job ended."""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from llm.checkpoint.lock import FolderLock
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.reader import Checkpoint, list_checkpoints
from llm.errors import Corrupt
from llm.stores import Store, cache_root, retry
from llm.stores.base import checksum
from llm.stores.local import LocalStore

if TYPE_CHECKING:
    from llm.checkpoint.folder import RunFolder

log = logging.getLogger("dalsegno")


def area(store: Store) -> Path:
    return cache_root() / "runs" / f"{store.url.rpartition('/')[2]}-{checksum(store.url.encode())[:12]}"


def recover(folder: RunFolder) -> None:
    """Finish the uploads of dead attempts, each node with the files it has, and clear their staging areas."""
    ranks, listing = folder.ranks, folder.listing()
    stored = listing.usable + listing.rolled_back
    newest = max((id.attempt for id in stored), default=0)
    with contextlib.ExitStack() as locks:
        dead = []
        for path in sorted(area(folder.store).glob("attempt-*")) if ranks.local_rank == 0 else ():
            locks.callback((lock := FolderLock(path)).release)
            if lock.acquire():
                dead.append(path)

        def push() -> list[tuple[Manifest, list[str]]]:
            found = [
                Checkpoint(disk, id)
                for disk in map(LocalStore, dead)
                for id in list_checkpoints(disk.list("checkpoints"), folder.rollbacks).usable
                if id not in stored and id.attempt >= newest  # or a later attempt has gone on without it
            ]
            return [pushed for checkpoint in found if (pushed := _push(checkpoint, folder))]

        pushed = [item for node in ranks.each(push) for item in node]
        for id, manifest in sorted({manifest.id: manifest for manifest, _ in pushed}.items()):
            if missing := set(manifest.files) - {file for other, files in pushed if other.id == id for file in files}:
                log.warning(f"Passing over the checkpoint of {id}: no disk here has {min(missing)} intact.")
            else:
                folder.ask(functools.partial(_commit, folder, manifest))
                log.info(f"Uploaded the checkpoint of {id}, which was waiting on local disk.")
        for path in dead:
            shutil.rmtree(path, ignore_errors=True)
    ranks.gather(None)


def _push(checkpoint: Checkpoint, folder: RunFolder) -> tuple[Manifest, list[str]] | None:
    try:
        manifest = checkpoint.manifest
    except Corrupt as error:
        log.warning(f"Passing over the checkpoint of {checkpoint.id} on local disk: {error}.")
        return None
    if manifest.run_id != folder.run_id:
        log.warning(
            f"Passing over the checkpoint of {checkpoint.id} on local disk: its run was deleted from the store."
        )
        return None
    files = []
    for file in manifest.files:
        with contextlib.suppress(Corrupt), checkpoint.fetch(file) as path:
            retry(functools.partial(folder.store.upload, checkpoint.folder + file, path), folder.patience)
            files.append(file)
    return manifest, files


def _commit(folder: RunFolder, manifest: Manifest) -> None:
    folder.check_newest()
    folder.store.write(manifest.key, manifest.to_bytes())
