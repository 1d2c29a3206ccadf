"""From the nodes' disks to the object store, in the background and through outages.

One thread on each rank works in step with the others. Rank 0 alone keeps the backlog and picks what to do next.
"""

import gzip
import logging
import threading
import time

from llm.checkpoint.folder import RunFolder, Superseded
from llm.checkpoint.manifest import CheckpointId, Manifest, by_checkpoint
from llm.checkpoint.retention import CheckpointHistory
from llm.errors import RunError
from llm.parallel.ranks import Ranks

log = logging.getLogger("dalsegno")
MAX_WAITING = 2


class Uploader:
    def __init__(self, folder: RunFolder, history: CheckpointHistory) -> None:
        self.folder, self.history, self.ranks = folder, history, Ranks()
        self.error: BaseException | None = None  # ends the run
        self.outage: RunError | None = None  # the last failure, until an upload succeeds
        self._waiting: list[Manifest] = []
        self._in_hand: Manifest | None = None
        self._deadline: float | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        self._thread.start()

    def make_room(self, coming: Manifest, last: bool) -> CheckpointId | None:
        """On rank 0: take off the backlog the checkpoint that must go before another is written, if one must."""
        with self._changed:
            while True:
                if len(self._waiting) < MAX_WAITING or self.error:
                    return None
                pinned = self.history.retention.pinned([*self.history.manifests, *self._waiting, coming])
                # An upload that is getting through must finish, or a slow store would never receive anything.
                # One that is failing may lose its files, which only fails it once more.
                free = [m for m in self._waiting if m is not self._in_hand or self.outage is not None]
                dropped = min(free, key=lambda manifest: (manifest.id in pinned, manifest.id))
                if dropped.id not in pinned or self.outage is not None:
                    break
                if last:
                    return None  # a stop cannot wait, and no further save follows it
                self._changed.wait(0.2)  # a store that is merely slow costs no checkpoint that is to be kept
            self._waiting.remove(dropped)
        log.warning(f"The store is behind, so the checkpoint of step {dropped.step} is dropped for a newer one.")
        return dropped.id

    def add(self, manifest: Manifest) -> None:
        with self._changed:
            self._waiting.append(manifest)
            self._changed.notify_all()

    def finish(self, patience: float) -> None:
        """Return when the backlog is stored, or when an upload fails after `patience` seconds."""
        with self._changed:
            self._deadline = time.monotonic() + patience
            self._changed.notify_all()
        self._thread.join()

    def _run(self) -> None:
        try:
            while manifest := self.ranks.first(self._next):
                try:
                    self._upload(manifest)
                except Superseded:
                    raise
                except RunError as error:
                    if self.outage is None:
                        log.warning(f"{error} Checkpoints wait on local disk until it takes them.")
                    self.outage = error
                else:
                    if self.outage is not None:
                        log.info(f"The store is back, and has the checkpoint of step {manifest.step}.")
                    self.outage = None
        except BaseException as error:
            self.error = error

    def _next(self) -> Manifest | None:
        with self._changed:
            self._in_hand = None
            if self.outage is not None:
                if self._deadline is not None and time.monotonic() >= self._deadline:
                    return None
                self._changed.wait(1.0)
            self._changed.wait_for(lambda: self._waiting or self._deadline is not None)
            if not self._waiting:
                return None
            # When time may be short the newest goes first; otherwise they go in order.
            self._in_hand = self._waiting[-1 if self._deadline is not None else 0]
            return self._in_hand

    def _upload(self, manifest: Manifest) -> None:
        disk, store = self.folder.disk, self.folder.store

        def send() -> None:
            for file, record in manifest.files.items():
                if record.rank == self.ranks.rank:
                    store.upload(f"{manifest.id.folder}/{file}", disk.local_path(f"{manifest.id.folder}/{file}"))

        def commit() -> None:
            if manifest.id > max((m.id for m in self.history.manifests), default=CheckpointId(0, 0)):
                store.write("metrics.jsonl", gzip.decompress(disk.read(manifest.id.key("metrics.jsonl.gz"))))
            self.history.commit(manifest)
            with self._changed:
                self._waiting = [other for other in self._waiting if other.id != manifest.id]

        self.ranks.first(self.folder.check_newest)
        self.ranks.each(send)
        self.ranks.first(commit)
        discard(self.folder, manifest.id)


def discard(folder: RunFolder, id: CheckpointId) -> None:
    """Remove a checkpoint's files from this node's disk, the manifest first."""
    if folder.ranks.local_rank == 0:
        keys = by_checkpoint(folder.disk.list(id.folder)).get(id, [])
        folder.disk.delete(sorted(keys, key=lambda key: "/manifest." not in key))
