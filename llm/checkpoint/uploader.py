"""Uploading checkpoints from the nodes' disks to the object store, in the background and through outages."""

import logging
import threading
import time

from llm.checkpoint.folder import RunFolder, Superseded
from llm.checkpoint.manifest import CheckpointId, Manifest
from llm.checkpoint.retention import CheckpointHistory
from llm.errors import RunError
from llm.parallel.ranks import Ranks

log = logging.getLogger("dalsegno")
MAX_QUEUED = 2  # checkpoints that may wait on local disk


class Uploader:
    """A thread on each rank that uploads the files which the rank wrote.

    The threads work in lockstep. Rank 0 alone keeps the queue and chooses the next checkpoint.
    """

    def __init__(self, folder: RunFolder, history: CheckpointHistory) -> None:
        self.folder = folder
        self.history = history
        self.ranks = Ranks()  # a process group for the upload thread
        self.error: BaseException | None = None  # a failure that ends the run
        self.outage: RunError | None = None  # the last failure that is retried, until an upload succeeds
        self._queue: list[Manifest] = []  # from old to new; a checkpoint stays in it until it is committed
        self._uploading: Manifest | None = None
        self._deadline: float | None = None  # set by `finish`
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        self._thread.start()

    def make_room(self, incoming: Manifest, last: bool) -> CheckpointId | None:
        """On rank 0, before a save: if the queue is full, remove a checkpoint from it and return its id.

        `last` says that the incoming checkpoint is the job's last.
        """
        with self._changed:
            while True:
                if len(self._queue) < MAX_QUEUED or self.error:
                    return None
                dropped = self._choose_to_drop(incoming)
                if dropped is not None:
                    break
                if last:
                    return None  # a stop cannot wait, and no further save follows it
                self._changed.wait(0.2)
            self._queue.remove(dropped)
        log.warning(f"The store is behind, so the checkpoint of step {dropped.step} is dropped for a newer one.")
        return dropped.id

    def add(self, manifest: Manifest) -> None:
        """On rank 0: queue a checkpoint that is complete on the nodes' disks."""
        with self._changed:
            self._queue.append(manifest)
            self._changed.notify_all()

    def finish(self, timeout: float) -> None:
        """Return when the queue is empty, or when an upload fails after `timeout` seconds."""
        with self._changed:
            self._deadline = time.monotonic() + timeout
            self._changed.notify_all()
        self._thread.join()

    def _choose_to_drop(self, incoming: Manifest) -> Manifest | None:
        """The oldest queued checkpoint that can be spared, or None if the save should wait for an upload."""
        pinned = self.history.retention.pinned([*self.history.manifests, *self._queue, incoming])
        if self.outage is not None:
            # Pinned checkpoints go last. A failing upload may lose its files, which only fails it once more.
            return min(self._queue, key=lambda manifest: (manifest.id in pinned, manifest.id))
        # The store is only slow, which must cost no pinned checkpoint. The running upload must finish too,
        # or the store would never receive anything.
        spare = [manifest for manifest in self._queue if manifest is not self._uploading and manifest.id not in pinned]
        return min(spare, key=lambda manifest: manifest.id, default=None)

    def _run(self) -> None:
        try:
            while manifest := self.ranks.on_rank_zero(self._wait_for_next):
                self._try_upload(manifest)
        except BaseException as error:
            self.error = error

    def _wait_for_next(self) -> Manifest | None:
        """On rank 0: the next checkpoint to upload, or None when the threads should end."""
        with self._changed:
            self._uploading = None
            if self.outage is not None:
                if self._deadline is not None and time.monotonic() >= self._deadline:
                    return None
                self._changed.wait(1.0)
            self._changed.wait_for(lambda: self._queue or self._deadline is not None)
            if not self._queue:
                return None
            # When the job is ending, time may be short, so the newest goes first.
            ending = self._deadline is not None
            self._uploading = self._queue[-1] if ending else self._queue[0]
            return self._uploading

    def _try_upload(self, manifest: Manifest) -> None:
        """Upload and commit a checkpoint. After a failure it stays in the queue."""
        try:
            self.ranks.on_rank_zero(self.folder.check_newest)
            self.ranks.on_every_rank(lambda: self._upload_rank_files(manifest))
            self.ranks.on_rank_zero(lambda: self._commit(manifest))
        except Superseded:
            raise
        except RunError as error:
            if self.outage is None:
                log.warning(f"{error} Checkpoints wait on local disk until it takes them.")
            self.outage = error
            return
        self.folder.delete_from_disk(manifest.id)
        if self.outage is not None:
            log.info(f"The store is back, and has the checkpoint of step {manifest.step}.")
        self.outage = None

    def _upload_rank_files(self, manifest: Manifest) -> None:
        for file, record in manifest.files.items():
            if record.rank == self.ranks.rank:
                key = f"{manifest.id.folder}/{file}"
                self.folder.store.upload(key, self.folder.disk.local_path(key))

    def _commit(self, manifest: Manifest) -> None:
        """On rank 0: write the manifest."""
        self.history.commit(manifest)
        with self._changed:
            self._queue = [queued for queued in self._queue if queued.id != manifest.id]
