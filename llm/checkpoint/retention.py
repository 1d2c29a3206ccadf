"""Committing a checkpoint, and choosing which of the earlier ones stay."""

import logging
import math
from dataclasses import dataclass

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import CheckpointId, Manifest, by_checkpoint
from llm.errors import Unavailable

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class Retention:
    last: int  # -1 keeps all
    best: bool = False

    def pinned(self, history: list[Manifest]) -> set[CheckpointId]:
        """Those kept whatever their age: for good, as the best, or as the place that a roll-back would return to."""
        kept = [manifest for manifest in history if manifest.permanent]
        kept += [manifest for manifest in history if not manifest.suspect][-1:]
        scored = [manifest for manifest in history if manifest.val_loss is not None]
        if self.best and scored:
            kept.append(min(scored, key=lambda manifest: manifest.val_loss or -math.inf))
        return {manifest.id for manifest in kept}

    def kept(self, history: list[Manifest]) -> list[Manifest]:
        """`history` runs from old to new. Of two saves of one step, the later stands for both."""
        history = list({manifest.step: manifest for manifest in history}.values())
        ids = self.pinned(history) | {manifest.id for manifest in history[-self.last if self.last > 0 else 0 :]}
        return [manifest for manifest in history if manifest.id in ids]


class CheckpointHistory:
    """Rank 0's account of the stored checkpoints that lead up to the present step."""

    def __init__(self, folder: RunFolder, retention: Retention, history: list[Manifest]) -> None:
        self.folder, self.retention, self.manifests = folder, retention, history

    def commit(self, manifest: Manifest) -> None:
        """Call once every file is stored."""
        self.folder.check_newest()
        self.folder.store.write(manifest.key, manifest.to_bytes())
        self.manifests = self.retention.kept(sorted([*self.manifests, manifest], key=lambda manifest: manifest.id))
        try:
            self.prune()
        except Unavailable as error:
            log.warning(f"Old checkpoints stay until the next save: {error}")

    def prune(self) -> None:
        """Remove all else: old, damaged, rolled-back and half-written checkpoints, of any attempt so far."""
        store, kept = self.folder.store, {manifest.id for manifest in self.manifests}
        groups = by_checkpoint(store.list("checkpoints"))
        # A newer attempt that started before this point may be reading what is about to go.
        self.folder.check_newest()
        keys = [
            key for id, files in groups.items() if id not in kept and id.attempt <= self.folder.attempt for key in files
        ]
        store.delete([key for key in keys if "/manifest." in key])
        store.delete([key for key in keys if "/manifest." not in key])
