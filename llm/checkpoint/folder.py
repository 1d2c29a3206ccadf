"""A run's `save_folder`, as one attempt uses it.

An attempt is one launch of the run, or one rollback within a launch. Attempts are numbered, and only the newest may
write, because a job that was thought dead may still be running. An attempt first reads the folder. It claims the folder
only when it is ready to train, so that a mistaken launch does not stop the job that is running there.
"""

import contextlib
import datetime
import json
import logging
import shutil
import socket
import time
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from llm.checkpoint.local_copy import LocalCopy
from llm.checkpoint.lock import LOCK_FILE, FolderLock
from llm.checkpoint.manifest import CheckpointId, Manifest, group_by_checkpoint
from llm.checkpoint.outputs import Outputs
from llm.checkpoint.reader import Checkpoint, CheckpointListing, list_checkpoints
from llm.checkpoint.records import (
    RUN_FILE,
    RUN_VERSION,
    Rollback,
    config_folder,
    read_rollbacks,
    record_key,
    record_numbers,
)
from llm.checkpoint.staging import UploadRecovery, staging_folder, staging_root
from llm.checkpoint.superseded import copy_newest_config, copy_until_current, delete_late_checkpoints
from llm.errors import RunError, UserError, check_version
from llm.parallel.ranks import Ranks
from llm.stores import open_store, retry
from llm.stores.local import LocalStore

T = TypeVar("T")
log = logging.getLogger("dalsegno")

LOCK_WAIT = 10.0  # seconds; long enough for a job that was just killed to be gone
SHARING_WAIT = 65.0  # seconds; a network file system may remember for a minute that a file was absent
_CLEANUP_WAIT = 10.0  # seconds for which a superseded job waits for the store before it exits


class Superseded(RunError):
    """A newer attempt has taken over the run."""


class _Contents(NamedTuple):
    """The facts about a run folder that an attempt is built on."""

    run_id: str
    attempt: int  # the number that this attempt has claimed, or would get
    rollbacks: list[Rollback]
    listing: CheckpointListing


class RunFolder:
    """The place where a run is stored. All ranks call its methods together, unless a method says otherwise.

    `store` is the `save_folder`. `disk` is where this node writes: the same folder, or a local staging folder if
    the store is remote. `outputs` is the store as callbacks may write to it. `store_timeout` is how many seconds an
    unavailable store is retried for. `follows` is the attempt that this one rolls back, if any.
    """

    # Set by `read`.
    run_id: str
    attempt: int
    rollbacks: list[Rollback]

    def __init__(self, location: str, ranks: Ranks, store_timeout: float, follows: int | None = None) -> None:
        self.ranks = ranks
        self.store_timeout = store_timeout
        self.store = open_store(location)
        self.remote = self.store.local_path() is None
        self.outputs = Outputs(self.store, self.check_newest)
        self._follows = follows
        self._new_run_id = ranks.on_rank_zero(lambda: uuid.uuid4().hex)  # used if the folder has no run yet
        self._record = ranks.on_rank_zero(lambda: _new_attempt_record(ranks.world_size))
        disk_root = staging_folder(self.store, self._record["token"]) if self.remote else Path(self.store.url)
        self.disk = LocalStore(disk_root)
        self._local_copy = LocalCopy(staging_root(self.store) / "uploaded")  # used if the store is remote
        self._claimed_attempt: int | None = None
        self._superseded = False
        self._lock: FolderLock | None = None

    # Reading.

    def read(self) -> None:
        """Read the run's id, checkpoints and rollbacks. A job that is running in the folder is not affected."""
        if self.remote:
            self.ranks.on_every_rank(self._lock_staging_folder)
        else:
            self.ranks.on_rank_zero(lambda: self._lock_run_folder(create=False))
        self._adopt(self._request(self._read_contents))
        if self.remote and self._claimed_attempt is None and self._recover_uploads(self._contents):
            self._adopt(self._request(self._read_contents))

    def listing(self) -> CheckpointListing:
        """The checkpoints as of the last `read`. Involves no other rank."""
        return self._contents.listing

    def checkpoint(self, checkpoint_id: CheckpointId) -> Checkpoint:
        """One of the run's checkpoints, read from this node's disk as far as it is there. Involves no other rank."""
        checkpoint = Checkpoint(self.store, checkpoint_id, self.store_timeout)
        if self.remote:
            checkpoint.local_copy = self._local_copy
            checkpoint.download_folder = self.disk.root  # which the next launch deletes if this one is killed
        return checkpoint

    def has_changed(self) -> bool:
        """Whether a checkpoint, a rollback or another attempt has come or gone since the last `read`."""
        old = self._contents
        new = self._request(self._read_contents)
        if new.listing.usable != old.listing.usable:
            return True
        if (new.run_id, new.attempt, new.rollbacks) != (old.run_id, old.attempt, old.rollbacks):
            return True
        self._adopt(new)  # it may list other unfinished checkpoints
        return False

    def _adopt(self, contents: _Contents) -> None:
        self._contents = contents
        self.run_id = contents.run_id
        self.attempt = contents.attempt
        self.rollbacks = contents.rollbacks

    def _read_contents(self) -> _Contents:
        identity = self.store.read_json(RUN_FILE)
        if identity is not None:
            check_version(f"The run folder {self.store.url}", identity.get("version"), RUN_VERSION)
        keys = self.store.list("checkpoints")
        rollbacks = read_rollbacks(self.store)
        # Checkpoints count too, in case they were copied here without their attempts' records.
        used = [checkpoint_id.attempt for checkpoint_id in group_by_checkpoint(keys)]
        used += record_numbers(self.store, "attempts")
        attempt = self._claimed_attempt or max(used, default=0) + 1
        self._check_follows(attempt)
        run_id = self._new_run_id if identity is None else identity["id"]
        return _Contents(run_id, attempt, rollbacks, list_checkpoints(keys, rollbacks))

    def _recover_uploads(self, contents: _Contents) -> bool:
        """Store the checkpoints that dead jobs left on the nodes' disks, and return whether there were any.

        Before the claim, only those of the newest attempt are stored. It is dead, so no job is running in the folder.
        """
        only_attempt = contents.attempt - 1 if self._claimed_attempt is None else None
        recovery = UploadRecovery(
            self.store,
            self.disk.root,
            self._local_copy,
            self.ranks,
            self.store_timeout,
            contents.run_id,
            contents.rollbacks,
        )
        return recovery.run(contents.listing, only_attempt)

    # Claiming.

    def claim(self, check_access: bool = True) -> None:
        """Become the newest attempt. From here on, older attempts write nothing. Call `read` first."""
        if not self.remote:
            self.ranks.on_rank_zero(lambda: self._lock_run_folder(create=True))
        if check_access:
            self._check_access()
        self._request(lambda: self.store.create(RUN_FILE, _identity(self.run_id)))
        self._claimed_attempt = self._request(self._take_attempt_number)
        if self.remote:
            self._recover_uploads(self._request(self._read_contents))

    def withdraw(self) -> None:
        """Undo a claim under which nothing has been written, so that an older job can go on. Involves no other rank."""
        if self._claimed_attempt is not None and self.ranks.rank == 0:
            with contextlib.suppress(RunError, OSError):  # the error that led here is the one to report
                self.store.delete([record_key("attempts", self._claimed_attempt)])
        self._claimed_attempt = None

    def release(self) -> None:
        """Clean up, and release this process's lock. Involves no other rank."""
        if self._superseded and self.ranks.rank == 0:
            self._superseded = False
            try:
                retry(lambda: delete_late_checkpoints(self.store, self.attempt), min(self.store_timeout, _CLEANUP_WAIT))
            except RunError as error:
                log.warning(f"This job's last files stay in checkpoints/ until the next launch: {error}")
        if self._lock is None:
            return
        if self.remote and not self.disk.list("checkpoints"):
            shutil.rmtree(self.disk.root, ignore_errors=True)
        self._lock.release()
        self._lock = None

    def _take_attempt_number(self) -> int:
        number = max(self.attempt, max(record_numbers(self.store, "attempts"), default=0) + 1)
        self._check_follows(number)
        while not self.store.create(record_key("attempts", number), json.dumps(self._record).encode()):
            number += 1
            self._check_follows(number)
        return number

    def _check_follows(self, attempt: int) -> None:
        """A job that rolls back must not take the run back from a newer launch."""
        if self._follows is not None and attempt != self._follows + 1:
            raise Superseded(f"A newer launch has taken over {self.store.url}, so attempt {self._follows} stops.")

    def _check_access(self) -> None:
        """Check that every node sees what rank 0 writes, and is allowed to write and to delete."""
        probe = f"attempts/probe-{self._record['token']}"
        self._request(lambda: self.store.write_json(probe, self._record))
        try:
            self.ranks.on_every_rank(lambda: self._check_access_of_node(probe))
        finally:
            self._request(lambda: self.store.delete([probe]))

    def _check_access_of_node(self, probe: str) -> None:
        if self.ranks.local_rank != 0 or self.ranks.rank == 0:
            return
        deadline = time.monotonic() + min(SHARING_WAIT, self.store_timeout)
        while retry(lambda: self.store.read_json(probe), self.store_timeout) is None:
            if time.monotonic() > deadline:
                raise UserError(
                    f"Rank {self.ranks.rank} does not see the {self.store.url} of rank 0. "
                    "Put save_folder on a shared file system or an object store."
                )
            time.sleep(0.5)
        own_probe = f"{probe}-{self.ranks.rank}"
        retry(lambda: self.store.write(own_probe, b""), self.store_timeout)
        retry(lambda: self.store.delete([own_probe]), self.store_timeout)

    def _lock_run_folder(self, create: bool) -> None:
        """Without `create`, a folder that no job has ever locked is left as it is."""
        if self._lock is not None or not (create or self.disk.local_path(LOCK_FILE).exists()):
            return
        self._lock = FolderLock(self.disk.root)
        if not self._lock.acquire(LOCK_WAIT):
            raise UserError(f"Another job is running in {self.store.url}. Stop it, or choose another save_folder.")

    def _lock_staging_folder(self) -> None:
        """The lock tells a later launch on this node that the folder is still in use."""
        if self._lock is None and self.ranks.local_rank == 0:
            self._lock = FolderLock(self.disk.root)
            self._lock.acquire(LOCK_WAIT)

    # Writing.

    def check_newest(self) -> None:
        """Raise `Superseded` if a newer attempt has started. Involves no other rank."""
        assert self._claimed_attempt is not None, "nothing may be written to a run folder before it is claimed"
        newest = max(record_numbers(self.store, "attempts"), default=0)
        if newest > self.attempt:
            self._superseded = True
            raise Superseded(f"Attempt {newest} has taken over {self.store.url}, so attempt {self.attempt} stops.")

    def record_start(self, step: int, config_files: Mapping[str, bytes]) -> None:
        """Store this attempt's first step, and the files that describe it, such as `config.yaml`."""
        rollbacks = [rollback.attempt for rollback in self.rollbacks]
        record = self._record | {"start_step": step, "rollbacks": rollbacks}

        def write_shared_copies() -> None:
            for name, content in config_files.items():
                self.store.write(name, content)

        def write() -> None:
            self.check_newest()
            self.store.write(RUN_FILE, _identity(self.run_id))  # an older folder now has this release's version
            self.store.write_json(record_key("attempts", self.attempt), record)
            for name, content in config_files.items():
                self.store.write(f"{config_folder(self.attempt)}/{name}", content)
            self.publish(write_shared_copies, repair=lambda: copy_newest_config(self.store))

        self._request(write)

    def record_rollback(self, rollback: Rollback) -> None:
        def write() -> None:
            self.check_newest()
            self.store.write_json(record_key("rollbacks", self.attempt), rollback._asdict())

        self._request(write)

    def write_manifest(self, manifest: Manifest) -> None:
        """Commit a checkpoint whose other files are all in the store. Involves no other rank."""
        self.check_newest()
        self.store.write(manifest.key, manifest.to_bytes())

    def publish(self, write: Callable[[], None], repair: Callable[[], None]) -> None:
        """Call `write`, which replaces a file whose name all attempts share. Involves no other rank.

        Such a file is only a copy, for users, of what is in files that each attempt owns. An upload cannot be called
        back, so if a newer attempt took over during it, `repair` makes the copy again from that attempt's files.
        """
        self.check_newest()
        write()
        try:
            self.check_newest()
        except Superseded:
            copy_until_current(self.store, repair)
            raise

    def keep_local_copy(self, checkpoint_id: CheckpointId) -> None:
        """Take an uploaded checkpoint out of the staging folder. Each node keeps the newest, for a resume."""
        if self.ranks.local_rank == 0:
            self._local_copy.keep(checkpoint_id, self.disk)
        self.delete_from_disk(checkpoint_id)

    def delete_local_copy(self) -> None:
        """Free the nodes' disks once the run has finished. Involves no other rank."""
        if self.remote and self.ranks.local_rank == 0:
            self._local_copy.delete()

    def delete_from_disk(self, checkpoint_id: CheckpointId) -> None:
        """Delete a checkpoint's files from each node's disk, the manifest first."""
        if self.ranks.local_rank == 0:
            keys = group_by_checkpoint(self.disk.list(checkpoint_id.folder)).get(checkpoint_id, [])
            self.disk.delete(sorted(keys, key=lambda key: "/manifest." not in key))

    def _request(self, request: Callable[[], T]) -> T:
        """Call `request` on rank 0, retrying through an outage, and give every rank the result."""
        return self.ranks.on_rank_zero(lambda: retry(request, self.store_timeout))


def _identity(run_id: str) -> bytes:
    """The content of `run.json`."""
    return json.dumps({"format": "dalsegno-run", "version": RUN_VERSION, "id": run_id}).encode()


def _new_attempt_record(world_size: int) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"token": uuid.uuid4().hex, "started": now, "host": socket.gethostname(), "ranks": world_size}
