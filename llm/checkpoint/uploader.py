"""Uploading checkpoints from the nodes' disks to the object store, in the background and through outages."""

import logging
import math
import threading
import time
from typing import NamedTuple

from llm.checkpoint.folder import RunFolder, Superseded
from llm.checkpoint.manifest import CheckpointId, Manifest
from llm.checkpoint.retention import CheckpointHistory
from llm.checkpoint.upload_progress import UploadProgress
from llm.errors import RunError
from llm.parallel.ranks import Ranks
from llm.stores.base import UploadCancelled
from llm.stores.retries import backoff, store_timeout

log = logging.getLogger("dalsegno")
MAX_QUEUED = 2  # checkpoints that may wait on local disk
_ESTIMATE_MARGIN = 1.1  # an upload counts as fitting into the grace period if this multiple of its estimate does
_LONGEST_PAUSE_IN_GRACE = 1.0  # seconds


class _Round(NamedTuple):
    """One try, by all ranks, to upload and commit a checkpoint."""

    number: int
    manifest: Manifest


class _Ending(NamedTuple):
    """The limits that `Uploader.finish` sets. The moments are by `time.monotonic`."""

    started: float
    timeout: float
    killed_at: float  # the end of the grace period, or infinity


class Uploader:
    """A thread on each rank that uploads the files which the rank wrote.

    The threads work in lockstep, in rounds. Rank 0 alone keeps the queue, chooses each round's checkpoint, and pauses
    after a round that failed. A file that is in the store is not sent again.
    """

    def __init__(self, folder: RunFolder, history: CheckpointHistory) -> None:
        self.folder = folder
        self.history = history
        self.ranks = Ranks()  # a process group for the upload thread
        self.progress = UploadProgress(self.ranks.rank)
        self.error: BaseException | None = None  # a failure that ends the run
        self.outage: RunError | None = None  # the last failure that is retried, until an upload succeeds
        self._queue: list[Manifest] = []  # from old to new; a checkpoint stays in it until it is committed
        self._uploading: Manifest | None = None
        self._round_number = 0
        self._cancelled_round: int | None = None
        self._is_failing = False  # from a failure until the store next answers
        self._failures = 0  # rounds that have failed since any rank last stored a file
        self._first_failure_at = 0.0
        self._ending: _Ending | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name="uploader", daemon=True)
        self._thread.start()

    @property
    def is_busy(self) -> bool:
        """On rank 0: whether any checkpoint is not yet in the store."""
        return bool(self._queue)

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

    def finish(self, timeout: float, grace_left: float = math.inf) -> None:
        """Upload what is queued, the newest first. Gives up once uploads have failed for `timeout` seconds.

        After a stop signal, `grace_left` is the seconds until the job is killed. All ranks call this together.
        """
        ranks = self.folder.ranks
        grace_left = min(ranks.all_gather(grace_left))  # the signal may have reached only one rank
        rivals = ranks.on_rank_zero(lambda: self._start_ending(timeout, grace_left))
        if rivals is not None:
            self._put_newest_first(*rivals, grace_left)
        self._thread.join()

    def _start_ending(self, timeout: float, grace_left: float) -> tuple[_Round, Manifest] | None:
        """On rank 0: set the limits. If an older checkpoint is being uploaded, return its round and the newest."""
        with self._changed:
            now = time.monotonic()
            self._ending = _Ending(now, timeout, now + grace_left)
            self._changed.notify_all()
            if self._uploading is None or not self._queue or self._uploading.id == self._queue[-1].id:
                return None
            return _Round(self._round_number, self._uploading), self._queue[-1]

    def _put_newest_first(self, older: _Round, newest: Manifest, grace_left: float) -> None:
        """Cancel the older upload, unless only it can finish in time. All ranks decide alike, by the slowest."""
        own_estimates = (self.progress.seconds_left(older.manifest), self.progress.seconds_left(newest))
        estimates = self.folder.ranks.all_gather(own_estimates)
        older_seconds = max(seconds for seconds, _ in estimates)
        newest_seconds = max(seconds for _, seconds in estimates)
        if _fits(older_seconds, grace_left) and not _fits(newest_seconds, grace_left):
            log.warning(
                f"Step {newest.step} needs about {newest_seconds:.0f} s to upload, and {grace_left:.0f} s are left. "
                f"So the upload of step {older.manifest.step}, which can finish, goes first."
            )
        else:
            self._cancelled_round = older.number

    def _choose_to_drop(self, incoming: Manifest) -> Manifest | None:
        """The oldest queued checkpoint that can be spared, or None if the save should wait for an upload."""
        pinned = self.history.retention.pinned([*self.history.manifests, *self._queue, incoming])
        if self._is_failing:
            # Pinned checkpoints go last. A failing upload may lose its files, which only fails it once more.
            return min(self._queue, key=lambda manifest: (manifest.id in pinned, manifest.id))
        # The store is only slow, which must cost no pinned checkpoint. The running upload must finish too,
        # or the store would never receive anything.
        spare = [manifest for manifest in self._queue if manifest is not self._uploading and manifest.id not in pinned]
        return min(spare, key=lambda manifest: manifest.id, default=None)

    def _run(self) -> None:
        try:
            with store_timeout(0):  # a failure ends the round at once, and `_wait_for_next` does the waiting
                while this_round := self.ranks.on_rank_zero(self._wait_for_next):
                    self._try_upload(this_round)
        except BaseException as error:
            self.error = error

    def _wait_for_next(self) -> _Round | None:
        """On rank 0: the next round, or None when the threads should end."""
        with self._changed:
            self._uploading = None
            if self._is_failing:
                time_left = self._time_left_for_retries()
                if time_left <= 0 and self._failures > 1:  # a single failure is always retried
                    return None
                self._changed.wait(min(self._pause(), max(time_left, 0)))
            self._changed.wait_for(lambda: self._queue or self._ending is not None)
            self._uploading = self._choose_next()
            if self._uploading is None:
                return None
            self._round_number += 1
            return _Round(self._round_number, self._uploading)

    def _time_left_for_retries(self) -> float:
        ending = self._ending
        if ending is None:
            return math.inf
        since = ending.started
        if ending.killed_at == math.inf:  # a long upload that fails near its end gets the whole time-out too
            since = max(since, self._first_failure_at)
        return since + ending.timeout - time.monotonic()

    def _pause(self) -> float:
        pause = backoff(self._failures)
        if self._ending is not None and self._ending.killed_at < math.inf:
            return min(pause, _LONGEST_PAUSE_IN_GRACE)
        return pause

    def _choose_next(self) -> Manifest | None:
        if self._ending is None:
            return self._queue[0]
        # The job is ending and time may be short, so the newest goes first.
        grace_left = self._ending.killed_at - time.monotonic()
        in_order = sorted([*self.history.manifests, *self._queue], key=lambda manifest: manifest.id)
        pinned = self.history.retention.pinned(in_order)
        for manifest in reversed(self._queue):
            is_newest = all(manifest.id > stored.id for stored in self.history.manifests)
            if is_newest or manifest.id in pinned or _fits(self.progress.seconds_left(manifest), grace_left):
                return manifest
            log.info(f"There is no time to upload the older checkpoint of step {manifest.step} too.")
        return None

    def _try_upload(self, this_round: _Round) -> None:
        """Upload and commit a checkpoint. After a failure or a cancellation it stays in the queue."""
        manifest = this_round.manifest
        files_before = self.progress.files_uploaded
        try:
            self.ranks.on_rank_zero(self.folder.check_newest)
            self._is_failing = False
            self.ranks.on_every_rank(lambda: self._upload_rank_files(this_round))
            self.progress.forget_all_but(manifest.id)
            self.ranks.on_rank_zero(lambda: self._commit(manifest))
        except Superseded:
            raise
        except UploadCancelled:
            log.info(f"The upload of step {manifest.step} makes way for the last checkpoint.")
            return
        except RunError as error:
            [files_uploaded] = self.ranks.sum([self.progress.files_uploaded - files_before])
            self._note_failure(error, made_progress=files_uploaded > 0)
            return
        self.folder.keep_local_copy(manifest.id)
        if self.outage is not None:
            log.info(f"The store is back, and has the checkpoint of step {manifest.step}.")
        self.outage = None

    def _note_failure(self, error: RunError, made_progress: bool) -> None:
        if self.outage is None:
            log.warning(f"{error} Checkpoints wait on local disk until it takes them.")
        if self.outage is None or made_progress:
            self._failures = 0
            self._first_failure_at = time.monotonic()
        self._failures += 1
        self._is_failing = True
        self.outage = error

    def _upload_rank_files(self, this_round: _Round) -> None:
        def is_cancelled() -> bool:
            return self._cancelled_round == this_round.number

        checkpoint_id = this_round.manifest.id
        for file, size in self.progress.files_left(this_round.manifest).items():
            key = f"{checkpoint_id.folder}/{file}"
            with self.progress.uploading(checkpoint_id, file, size):
                self.folder.store.upload(key, self.folder.disk.local_path(key), is_cancelled)

    def _commit(self, manifest: Manifest) -> None:
        """On rank 0: write the manifest."""
        self.history.commit(manifest)
        with self._changed:
            self._queue = [queued for queued in self._queue if queued.id != manifest.id]


def _fits(estimate: float, seconds_left: float) -> bool:
    return estimate * _ESTIMATE_MARGIN <= seconds_left
