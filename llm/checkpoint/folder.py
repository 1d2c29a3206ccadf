"""One attempt's hold on a run folder."""

import contextlib
import datetime
import json
import logging
import socket
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from llm.checkpoint import staging
from llm.checkpoint.lock import FolderLock
from llm.checkpoint.reader import Listing, list_checkpoints
from llm.checkpoint.records import RUN_FILE, RUN_VERSION, Rollback, read_rollbacks, record_key, record_numbers
from llm.errors import RunError, UserError, check_version
from llm.parallel.ranks import Ranks
from llm.stores import open_store, retry
from llm.stores.local import LocalStore

T = TypeVar("T")
log = logging.getLogger("dalsegno")
LOCK_WAIT = 10.0  # seconds; long enough for a job that was just killed to be gone
SHARING_WAIT = 65.0  # seconds; a network file system may remember for a minute that a file was absent


class Superseded(RunError):
    """A newer attempt has taken the run over."""


class RunFolder:
    """`store` is where the run lives. `disk` is where this node writes: the same folder, or a staging area."""

    def __init__(self, location: str, ranks: Ranks, patience: float) -> None:
        self.ranks, self.patience = ranks, patience
        self.store = open_store(location)
        self.remote = self.store.local_path() is None
        self._locks = contextlib.ExitStack()

    def ask(self, work: Callable[[], T]) -> T:
        """Do `work` on rank 0, through an outage, and give every rank the result."""
        return self.ranks.first(lambda: retry(work, self.patience))

    def listing(self) -> Listing:
        return self.ask(lambda: list_checkpoints(self.store.list("checkpoints"), read_rollbacks(self.store)))

    def claim(self, check_access: bool = True) -> None:
        """Become the newest attempt. From here on, older ones commit and prune nothing."""
        if not self.remote:
            self.ranks.first(self._lock)
        self.run_id = self.ask(self._identify)
        self._record = self.ranks.first(lambda: _attempt_record(self.ranks.world))
        self.attempt = self.ask(self._take_number)
        if check_access:
            self.ranks.each(self._check_access)
        self.rollbacks = self.ask(lambda: read_rollbacks(self.store))
        if self.remote:
            self.disk = LocalStore(staging.area(self.store) / f"attempt-{self.attempt}")
            staging.recover(self)
            self.ranks.each(lambda: self.ranks.local_rank or self._hold(self.disk.root, 0.0))
        else:
            self.disk = LocalStore(Path(self.store.url))

    def release(self) -> None:
        self._locks.close()

    def record_start(self, step: int, config: str, metrics: bytes) -> None:
        def write() -> None:
            self.check_newest()
            self.store.write("metrics.jsonl", metrics)
            self.store.write("config.yaml", config.encode())
            self.store.write_json(record_key("attempts", self.attempt), self._record | {"start_step": step})

        self.ask(write)

    def record_rollback(self, rollback: Rollback) -> None:
        def write() -> None:
            self.check_newest()
            self.store.write_json(record_key("rollbacks", self.attempt), rollback._asdict())

        self.ask(write)

    def check_newest(self) -> None:
        newest = max(record_numbers(self.store, "attempts"), default=0)
        if newest > self.attempt:
            raise Superseded(f"Attempt {newest} has taken over {self.store.url}, so attempt {self.attempt} stops.")

    def _hold(self, folder: Path, wait: float) -> bool:
        lock = FolderLock(folder)
        self._locks.callback(lock.release)
        return lock.acquire(wait)

    def _lock(self) -> None:
        if not self._hold(Path(self.store.url), LOCK_WAIT):
            raise UserError(f"Another job is running in {self.store.url}. Stop it, or choose another save_folder.")

    def _identify(self) -> str:
        if self.store.read_json(RUN_FILE) is None:
            identity = {"format": "dalsegno-run", "version": RUN_VERSION, "id": uuid.uuid4().hex}
            self.store.create(RUN_FILE, json.dumps(identity).encode())
        identity = self.store.read_json(RUN_FILE)
        check_version(f"The run folder {self.store.url}", identity.get("version"), RUN_VERSION)
        return identity["id"]

    def _take_number(self) -> int:
        # Checkpoints count too, in case they were copied here without their records.
        used = [id.attempt for ids in list_checkpoints(self.store.list("checkpoints"), []) for id in ids]
        number = max([0, *used, *record_numbers(self.store, "attempts")]) + 1
        while not self.store.create(record_key("attempts", number), json.dumps(self._record).encode()):
            number += 1
        return number

    def _check_access(self) -> None:
        """Each node must see this attempt's record, and be allowed to write and to delete."""
        if self.ranks.local_rank:
            return
        deadline = time.monotonic() + min(SHARING_WAIT, self.patience)
        key = record_key("attempts", self.attempt)
        while retry(lambda: self.store.read_json(key), self.patience) != self._record:
            if time.monotonic() > deadline:
                cure = "Put save_folder on a shared file system or an object store."
                raise UserError(f"Rank {self.ranks.rank} does not see the {self.store.url} of rank 0. {cure}")
            time.sleep(0.5)
        probe = f"attempts/probe-{self._record['token']}-{self.ranks.rank}"
        retry(lambda: self.store.write(probe, b""), self.patience)
        retry(lambda: self.store.delete([probe]), self.patience)


def _attempt_record(world: int) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return {"token": uuid.uuid4().hex, "started": now, "host": socket.gethostname(), "ranks": world}
