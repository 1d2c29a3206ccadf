"""Choosing what a run starts from, and loading it: its newest checkpoint, else `load_path`, else new weights."""

import contextlib
import logging
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from dalsegno.models.weights import load_weights
from dalsegno.training.continuity import check_resume, check_warm_start
from dalsegno.training.setup import Setup
from dalsegno.training.train_state import TrainState
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import Manifest
from llm.checkpoint.metric_history import MetricHistory
from llm.checkpoint.reader import Checkpoint, FileOrigins, load_newest_intact
from llm.checkpoint.state import load_averages
from llm.checkpoint.stored import CheckpointModel, StoredModel
from llm.checkpoint.streams import RecordedSkips, read_inherited_skips, read_skips
from llm.errors import Corrupt, UserError
from llm.locate import read_stored_model
from llm.parallel.parallelize import init_weights
from llm.stores import retry

log = logging.getLogger("dalsegno")


@dataclass(frozen=True)
class StartingPoint:
    """The progress that an attempt starts with. The defaults are those of a run at step 0."""

    state: dict[str, Any] | None = None  # the checkpoint's state.json
    metrics: MetricHistory = field(default_factory=MetricHistory)  # up to this step, on rank 0
    history: list[Manifest] = field(default_factory=list)  # the run's own checkpoints up to this step
    saved: bool = False  # whether the run's own folder already has this step

    @property
    def step(self) -> int:
        return self.state["step"] if self.state else 0


def check_launch(setup: Setup, folder: RunFolder) -> None:
    """Refuse a launch that does not fit the run's newest checkpoint, without waiting for the model to be built."""
    usable = folder.listing().usable
    if not usable:
        return
    if not setup.config.autoresume:
        raise UserError(f"{folder.store.url} has checkpoints, and autoresume is off. Choose another save_folder.")
    newest = folder.checkpoint(usable[0])
    with contextlib.suppress(Corrupt):  # damage is reported when the checkpoint is loaded
        folder.ranks.on_rank_zero(lambda: check_resume(setup, newest))


def restore(setup: Setup, folder: RunFolder, train_state: TrainState) -> StartingPoint:
    """Give the model, the optimizer and the weight averages their starting values. Call on all ranks."""
    config = setup.config
    net = train_state.model.net
    loader = _StateLoader(setup, folder, train_state)
    checkpoints = _usable_checkpoints(folder)
    if checkpoints:
        return loader.resume(checkpoints)
    if config.load_path:
        return read_stored_model(config.load_path, loader.start_from, config.load_average, folder.store_timeout)
    init_weights(net, config.seed)
    for buffer in net.buffers():
        dist.broadcast(buffer, src=0)  # spectral filters come from an eigensolver, which machines may round differently
    return StartingPoint()


def restore_stream(setup: Setup, folder: RunFolder, start: StartingPoint) -> None:
    """Put the training loader at the starting point, and keep out the batches that rollbacks have ruled out."""

    def read() -> list[RecordedSkips]:
        recorded = [read_skips(folder.store, folder.rollbacks)]
        if setup.config.load_path and start.state is not None and not start.saved:
            recorded.insert(0, read_inherited_skips(setup.config.load_path, setup.schedule.total_steps))
        return recorded

    recorded = folder.ranks.on_rank_zero(lambda: retry(read, folder.store_timeout))
    setup.data.restore(start.state, recorded)


def _usable_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """The run's checkpoints that are complete and not undone by a rollback, newest first.

    Newest means saved last: by attempt, then by step. A newer save that was interrupted is logged.
    """
    listing = folder.listing()
    for checkpoint_id in listing.unfinished:
        if not listing.usable or checkpoint_id > listing.usable[0]:
            log.info(f"Skipping the checkpoint of {checkpoint_id}: its save did not finish.")
    return [folder.checkpoint(checkpoint_id) for checkpoint_id in listing.usable]


@dataclass(frozen=True)
class _StateLoader:
    """Loads stored state into the run's model and optimizer. An error on one rank is raised on all."""

    setup: Setup
    folder: RunFolder
    train_state: TrainState

    def resume(self, checkpoints: list[Checkpoint]) -> StartingPoint:
        """Load the newest intact one of the run's own checkpoints."""
        checkpoint, metrics = load_newest_intact(checkpoints, self._load_training_state)
        log.info(f"Resuming from the checkpoint of {checkpoint.id}.")
        if self.folder.remote:
            _log_origins(self.folder.ranks.gather_to_rank_zero(checkpoint.origins))
        up_to_here = checkpoints[checkpoints.index(checkpoint) :]
        history = self.folder.ranks.on_rank_zero(lambda: _read_history(up_to_here))
        return StartingPoint(checkpoint.state, metrics, history, saved=True)

    def start_from(self, stored: StoredModel) -> StartingPoint:
        """Load the model at `load_path`: its whole training state if it has one and that is wanted, or its weights."""
        config = self.setup.config
        ranks = self.folder.ranks
        if isinstance(stored, CheckpointModel):
            checkpoint = stored.checkpoint
            if len(set(ranks.all_gather(checkpoint.id))) > 1:
                raise UserError(
                    f"The ranks find different checkpoints in {config.load_path}. Name one checkpoints/step-N."
                )
            if not config.load_weights_only:
                total_steps = self.setup.schedule.total_steps
                if total_steps < checkpoint.id.step:
                    raise UserError(
                        f"max_duration ends the run at step {total_steps}, and {config.load_path} is at step "
                        f"{checkpoint.id.step}. Raise it: it counts the steps before the branch too."
                    )
                metrics = self._load_training_state(checkpoint)
                log.info(f"Starting from step {checkpoint.id.step} of {config.load_path}.")
                return StartingPoint(checkpoint.state, metrics)
            self._download_to_staging(checkpoint)
            for sentence in ranks.on_rank_zero(lambda: self.setup.data.describe_rereads(checkpoint.state)):
                log.warning(sentence)
        changes = ranks.on_rank_zero(lambda: check_warm_start(self.setup, stored))
        # Rank 0 stores the tokenizer. A chat model keeps its template, even if the data was prepared without one.
        ranks.on_rank_zero(lambda: self.setup.data.tokenizer.fill_in_from(stored.tokenizer()))
        ranks.on_every_rank(lambda: load_weights(self.train_state.model.net, stored))
        with_changes = "".join(f", with {change}" for change in changes)
        log.info(f"Starting from the weights of {stored.name}{with_changes}.")
        return StartingPoint()

    def _load_training_state(self, checkpoint: Checkpoint) -> MetricHistory:
        """Load the weights, optimizer state and averages. Returns the checkpoint's metrics on rank 0."""
        ranks = self.folder.ranks
        metrics = MetricHistory()

        def load_on_this_rank() -> list[str]:
            nonlocal metrics  # not returned, because results are sent to every rank
            changes = check_resume(self.setup, checkpoint)
            load_weights(self.train_state.model.net, CheckpointModel(checkpoint))
            self.train_state.optimizer_state.load(checkpoint)
            load_averages(self.train_state.eval_weights, checkpoint)
            if ranks.rank == 0:
                metrics = MetricHistory.from_checkpoint(checkpoint)
                self.setup.data.tokenizer.fill_in_from(checkpoint.tokenizer())
            return changes

        self._download_to_staging(checkpoint)
        changes_by_rank = ranks.on_every_rank(load_on_this_rank)
        for change in changes_by_rank[0]:
            log.info(f"Changed since the checkpoint, and applied: {change}")
        return metrics

    def _download_to_staging(self, checkpoint: Checkpoint) -> None:
        """Have downloads go to the staging folder, which the next launch deletes if this one is killed."""
        if self.folder.remote:
            checkpoint.download_folder = self.folder.disk.root


def _log_origins(origins_by_rank: list[FileOrigins]) -> None:
    """Say how much of a checkpoint came from the nodes' disks. A file counts once for each rank that read it."""
    if not origins_by_rank:
        return
    for rank, origins in enumerate(origins_by_rank):
        if origins.damaged_on_disk:
            files = ", ".join(sorted(origins.damaged_on_disk))
            log.warning(f"Rank {rank} could not use its local copy of {files}, and took the store's.")
    disk_bytes = sum(sum(origins.disk.values()) for origins in origins_by_rank)
    store_bytes = sum(sum(origins.store.values()) for origins in origins_by_rank)
    log.info(f"Read {disk_bytes / 1e6:,.2f} MB of it from local disk, and {store_bytes / 1e6:,.2f} MB from the store.")


def _read_history(checkpoints: list[Checkpoint]) -> list[Manifest]:
    """The manifests of the first checkpoint and of those that led to it, from old to new.

    `checkpoints` has the newest first. Steps that a later attempt trained again are left out.
    """
    history: list[Manifest] = []
    for checkpoint in checkpoints:
        if history and checkpoint.id.step >= history[0].step:
            continue
        try:
            history.insert(0, checkpoint.read_manifest().without_files())
        except Corrupt as error:
            log.warning(f"The checkpoint of {checkpoint.id} can no longer be used: {error}.")
    return history
