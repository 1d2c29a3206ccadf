"""A run's `save_folder`, as one attempt uses it.

An attempt is one launch of the run, or one rollback within a launch. Attempts are numbered, and only the newest may
commit or delete checkpoints, because a job that was thought dead may still be running.
"""

import contextlib
import datetime
import json
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llm.checkpoint.lock import FolderLock
from llm.checkpoint.manifest import CheckpointId, Manifest, group_by_checkpoint
from llm.checkpoint.reader import CheckpointListing, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, Rollback, read_rollbacks, record_key, record_numbers
from llm.checkpoint.staging import UploadRecovery, staging_root
from llm.errors import RunError, UserError, check_version
from llm.parallel.ranks import Ranks
from llm.stores import open_store, retry
from llm.stores.local import LocalStore

T = TypeVar("T")
LOCK_WAIT = 10.0  # seconds; long enough for a job that was just killed to be gone
SHARING_WAIT = 65.0  # seconds; a network file system may remember for a minute that a file was absent


class Superseded(RunError):
    """A newer attempt has taken over the run."""


class RunFolder:
    """The place where a run is stored. All ranks call its methods together, unless a method says otherwise.

    `store` is the `save_folder`. `disk` is where this node writes: the same folder, or a local staging folder if
    the store is remote. `store_timeout` is how many seconds an unavailable store is retried for.
    """

    # Set by `claim`.
    run_id: str
    attempt: int
    rollbacks: list[Rollback]
    disk: LocalStore

    def __init__(self, location: str, ranks: Ranks, store_timeout: float) -> None:
        self.ranks = ranks
        self.store_timeout = store_timeout
        self.store = open_store(location)
        self.remote = self.store.local_path() is None
        self._locks = contextlib.ExitStack()

    def listing(self) -> CheckpointListing:
        return self._request(lambda: list_checkpoints(self.store.list("checkpoints"), read_rollbacks(self.store)))

    def claim(self, check_access: bool = True) -> None:
        """Become the newest attempt. From here on, older attempts commit and delete nothing."""
        if not self.remote:
            self.ranks.on_rank_zero(self._lock_run_folder)
        self.run_id = self._request(self._read_or_create_run_id)
        self._attempt_record = self.ranks.on_rank_zero(lambda: _new_attempt_record(self.ranks.world_size))
        self.attempt = self._request(self._take_attempt_number)
        if check_access:
            self.ranks.on_every_rank(self._check_access)
        self.rollbacks = self._request(lambda: read_rollbacks(self.store))
        if self.remote:
            self.disk = LocalStore(staging_root(self.store) / f"attempt-{self.attempt}")
            recovery = UploadRecovery(self.store, self.ranks, self.store_timeout, self.run_id, self.rollbacks)
            recovery.run(self.listing(), commit=lambda manifest: self._request(lambda: self.write_manifest(manifest)))
            self.ranks.on_every_rank(self._lock_staging_folder)
        else:
            self.disk = LocalStore(Path(self.store.url))

    def release(self) -> None:
        """Release this process's locks. Involves no other rank."""
        self._locks.close()

    def record_start(self, step: int, config: str, metrics: bytes) -> None:
        """Store this attempt's config and first step, and reset `metrics.jsonl` to the metrics up to that step."""

        def write() -> None:
            self.check_newest()
            self.store.write("metrics.jsonl", metrics)
            self.store.write("config.yaml", config.encode())
            self.store.write_json(record_key("attempts", self.attempt), self._attempt_record | {"start_step": step})

        self._request(write)

    def record_rollback(self, rollback: Rollback) -> None:
        def write() -> None:
            self.check_newest()
            self.store.write_json(record_key("rollbacks", self.attempt), rollback._asdict())

        self._request(write)

    def check_newest(self) -> None:
        """Raise `Superseded` if a newer attempt has started. Involves no other rank."""
        newest = max(record_numbers(self.store, "attempts"), default=0)
        if newest > self.attempt:
            raise Superseded(f"Attempt {newest} has taken over {self.store.url}, so attempt {self.attempt} stops.")

    def write_manifest(self, manifest: Manifest) -> None:
        """Commit a checkpoint whose other files are all in the store. Involves no other rank."""
        self.check_newest()
        self.store.write(manifest.key, manifest.to_bytes())

    def delete_from_disk(self, checkpoint_id: CheckpointId) -> None:
        """Delete a checkpoint's files from each node's disk, the manifest first."""
        if self.ranks.local_rank == 0:
            keys = group_by_checkpoint(self.disk.list(checkpoint_id.folder)).get(checkpoint_id, [])
            self.disk.delete(sorted(keys, key=lambda key: "/manifest." not in key))

    def _request(self, request: Callable[[], T]) -> T:
        """Call `request` on rank 0, retrying through an outage, and give every rank the result."""
        return self.ranks.on_rank_zero(lambda: retry(request, self.store_timeout))

    def _try_lock(self, folder: Path, wait: float) -> bool:
        lock = FolderLock(folder)
        self._locks.callback(lock.release)
        return lock.acquire(wait)

    def _lock_run_folder(self) -> None:
        if not self._try_lock(Path(self.store.url), LOCK_WAIT):
            raise UserError(f"Another job is running in {self.store.url}. Stop it, or choose another save_folder.")

    def _lock_staging_folder(self) -> None:
        """The lock tells a later attempt on this node that the folder is still in use."""
        if self.ranks.local_rank == 0:
            self._try_lock(self.disk.root, wait=0.0)

    def _read_or_create_run_id(self) -> str:
        if self.store.read_json(RUN_FILE) is None:
            identity = {"format": "dalsegno-run", "version": RUN_VERSION, "id": uuid.uuid4().hex}
            self.store.create(RUN_FILE, json.dumps(identity).encode())
        identity = self.store.read_json(RUN_FILE)  # another job may have created it first
        check_version(f"The run folder {self.store.url}", identity.get("version"), RUN_VERSION)
        return identity["id"]

    def _take_attempt_number(self) -> int:
        # Checkpoints count too, in case they were copied here without their attempts' records.
        used = [checkpoint_id.attempt for checkpoint_id in group_by_checkpoint(self.store.list("checkpoints"))]
        used += record_numbers(self.store, "attempts")
        number = max(used, default=0) + 1
        while not self.store.create(record_key("attempts", number), json.dumps(self._attempt_record).encode()):
            number += 1
        return number

    def _check_access(self) -> None:
        """Check that this node sees the attempt's record, and is allowed to write and to delete."""
        if self.ranks.local_rank != 0:
            return
        deadline = time.monotonic() + min(SHARING_WAIT, self.store_timeout)
        key = record_key("attempts", self.attempt)
        while retry(lambda: self.store.read_json(key), self.store_timeout) != self._attempt_record:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.ranks.rank} does not see the {self.store.url} of rank 0. "
                    "Put save_folder on a shared file system or an object store."
                )
            time.sleep(0.5)
        probe = f"attempts/probe-{self._attempt_record['token']}-{self.ranks.rank}"
        retry(lambda: self.store.write(probe, b""), self.store_timeout)
        retry(lambda: self.store.delete([probe]), self.store_timeout)


def _new_attempt_record(world_size: int) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"token": uuid.uuid4().hex, "started": now, "host": socket.gethostname(), "ranks": world_size}
