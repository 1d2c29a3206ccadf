"""Give the model its starting values: from the run's own checkpoint, from `load_path`, or from the seed."""

import contextlib
import gzip
import logging
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from dalsegno.continuity import check_continuity, check_new_phase
from dalsegno.setup import Setup
from dalsegno.stored import read_stored_model
from dalsegno.weights import load_weights
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.reader import Checkpoint, load_newest_intact
from llm.checkpoint.state import load_averages, load_optimizer
from llm.checkpoint.stored import CheckpointModel, StoredModel
from llm.errors import Corrupt, UserError
from llm.model.transformer import Transformer
from llm.optim.averages import Weights
from llm.parallel.plan import initialize

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class StartingPoint:
    state: dict[str, Any] | None = None  # the checkpoint's state.json, unless the run starts at step 0
    metrics: bytes = b""  # on rank 0
    history: list[Manifest] = field(default_factory=list)  # the run's own checkpoints up to here, on rank 0
    saved: bool = False  # whether the run's own folder already holds this state

    @property
    def step(self) -> int:
        return self.state["step"] if self.state else 0


def check_launch(setup: Setup, folder: RunFolder) -> None:
    """Refuse a mistaken launch before it takes the run from a job that may be alive."""
    if not (ids := folder.listing().usable):
        return
    if not setup.config.autoresume:
        raise UserError(f"{folder.store.url} has checkpoints, and autoresume is off. Choose another save_folder.")
    with contextlib.suppress(Corrupt):  # reported when its turn comes to be loaded
        folder.ranks.first(lambda: check_continuity(setup, Checkpoint(folder.store, ids[0], folder.patience)))


def restore(setup: Setup, folder: RunFolder, net: Transformer, weights: Weights) -> StartingPoint:
    config, ranks, listing = setup.config, folder.ranks, folder.listing()
    for id in listing.unfinished:
        if not listing.usable or id > listing.usable[0]:
            log.info(f"Passing over the checkpoint of {id}: its save did not finish.")
    own = [Checkpoint(folder.store, id, folder.patience) for id in listing.usable]

    def go_on(checkpoint: Checkpoint) -> bytes:
        metrics = [b""]

        def read() -> list[str]:
            changes = check_continuity(setup, checkpoint)
            load_weights(net, CheckpointModel(checkpoint))
            load_optimizer(net, weights.optimizer, checkpoint)
            load_averages(weights, checkpoint)
            if ranks.rank == 0:
                checkpoint.tokenizer()
                metrics[0] = gzip.decompress(checkpoint.read("metrics.jsonl.gz"))
            return changes

        if folder.remote:
            checkpoint.scratch = folder.disk.root  # which the next launch clears, should this one be killed
        for change in ranks.each(read)[0]:
            log.info(f"Changed since the checkpoint, and applied: {change}")
        return metrics[0]

    def begin(stored: StoredModel) -> StartingPoint:
        if isinstance(stored, CheckpointModel) and len(set(ranks.gather(stored.checkpoint.id))) > 1:
            raise UserError(f"The ranks find different checkpoints in {config.load_path}. Name one checkpoints/step-N.")
        if isinstance(stored, CheckpointModel) and not config.load_weights_only:
            metrics = go_on(stored.checkpoint)
            log.info(f"Starting from step {stored.checkpoint.id.step} of {config.load_path}.")
            return StartingPoint(stored.checkpoint.state, metrics)
        if isinstance(stored, CheckpointModel) and folder.remote:
            stored.checkpoint.scratch = folder.disk.root
        changes = ranks.first(lambda: check_new_phase(setup, stored))
        ranks.each(lambda: load_weights(net, stored))
        log.info(f"Starting from the weights of {stored.name}" + "".join(f", with {text}" for text in changes) + ".")
        return StartingPoint()

    if own:
        checkpoint, metrics = load_newest_intact(own, go_on)
        log.info(f"Resuming from the checkpoint of {checkpoint.id}.")
        history = ranks.first(lambda: _history(own[own.index(checkpoint) :]))
        return StartingPoint(checkpoint.state, metrics, history, saved=True)
    if config.load_path:
        return read_stored_model(config.load_path, begin, config.load_average, folder.patience)
    initialize(net, config.seed)
    for buffer in net.buffers():
        dist.broadcast(buffer, src=0)  # spectral filters come from an eigensolver, which machines may round differently
    return StartingPoint()


def _history(checkpoints: list[Checkpoint]) -> list[Manifest]:
    """The first checkpoint and its forebears, from old to new. Steps that a later attempt took again are left out."""
    history: list[Manifest] = []
    for checkpoint in checkpoints:
        if not history or checkpoint.id.step < history[0].step:
            try:
                history.insert(0, checkpoint.manifest)
            except Corrupt as error:
                log.warning(f"The checkpoint of {checkpoint.id} is of no more use: {error}.")
    return history
