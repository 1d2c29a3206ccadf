"""Committing a checkpoint, and deleting the earlier ones that need not be kept."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import CheckpointId, Manifest, group_by_checkpoint
from llm.errors import Unavailable

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Retention:
    """The policy for which checkpoints are kept. Its methods take manifests from old to new."""

    last: int  # how many of the newest to keep; -1 keeps all
    best: bool = False  # whether to keep the one with the lowest validation loss
    steps: tuple[int, ...] = ()  # kept for good, also if they were saved before a stage was added after them

    def pinned(self, manifests: list[Manifest]) -> set[CheckpointId]:
        """The checkpoints kept whatever their age: permanent ones, the best, and the one a rollback would return to."""
        pinned = {manifest.id for manifest in manifests if manifest.permanent or manifest.step in self.steps}
        healthy = [manifest.id for manifest in manifests if not manifest.suspect]
        if healthy:
            pinned.add(healthy[-1])
        losses = {manifest.id: manifest.val_loss for manifest in manifests if manifest.val_loss is not None}
        if self.best and losses:
            pinned.add(min(losses, key=lambda checkpoint_id: losses[checkpoint_id]))
        return pinned

    def kept(self, manifests: list[Manifest]) -> list[Manifest]:
        """All checkpoints to keep. Of two saves of one step, only the later counts."""
        latest_of_step = {manifest.step: manifest for manifest in manifests}
        manifests = list(latest_of_step.values())
        newest = manifests[-self.last :] if self.last > 0 else manifests
        kept_ids = self.pinned(manifests) | {manifest.id for manifest in newest}
        return [manifest for manifest in manifests if manifest.id in kept_ids]


class CheckpointHistory:
    """The stored checkpoints that lead up to the current step, from old to new. Only rank 0 updates it.

    It remembers what is to be deleted, so a commit never lists the checkpoints that are kept. `after_commit` is called
    after each commit.
    """

    def __init__(
        self,
        folder: RunFolder,
        retention: Retention,
        manifests: list[Manifest],
        after_commit: Callable[[], None] | None = None,
    ) -> None:
        self.folder = folder
        self.retention = retention
        self.manifests = manifests  # without their lists of files
        self._after_commit = after_commit
        self._obsolete: set[CheckpointId] = set()
        self._has_committed = False

    def commit(self, manifest: Manifest) -> None:
        """Add a checkpoint whose other files are all in the store, then apply the retention policy."""
        self.folder.write_manifest(manifest)
        in_order = sorted([*self.manifests, manifest.without_files()], key=lambda manifest: manifest.id)
        self.manifests = self.retention.kept(in_order)

        candidates = {manifest.id for manifest in in_order}
        if not self._has_committed:  # what earlier attempts left: old, damaged, rolled back or half written
            listing = self.folder.listing()
            candidates.update(listing.usable, listing.rolled_back, listing.unfinished)
        self._has_committed = True
        self._obsolete.update(candidates - {manifest.id for manifest in self.manifests})
        try:
            self._prune()
            if self._after_commit is not None:
                self._after_commit()
        except Unavailable as error:
            log.warning(f"Old checkpoints and metrics stay where they are until the next save: {error}")

    def abandon(self, checkpoint_id: CheckpointId) -> None:
        """Note a checkpoint that has left the upload queue. The next commit deletes what was uploaded of it.

        If its upload was under way, that may still end in a commit. It is then kept like any other checkpoint.
        """
        self._obsolete.add(checkpoint_id)

    def _prune(self) -> None:
        store = self.folder.store
        # A newer attempt that started before this point may be reading what is about to be deleted.
        self.folder.check_newest()
        kept_ids = {manifest.id for manifest in self.manifests}
        for checkpoint_id in sorted(self._obsolete - kept_ids):
            keys = group_by_checkpoint(store.list(checkpoint_id.folder)).get(checkpoint_id, [])
            # The manifest goes first, so that a half-deleted checkpoint is not taken for a damaged one.
            store.delete([key for key in keys if "/manifest." in key])
            store.delete([key for key in keys if "/manifest." not in key])
            self._obsolete.remove(checkpoint_id)
