"""The loggers that a config asks for."""

import os
from pathlib import Path

from composer.loggers import LoggerDestination

from callbacks.relay import Relay
from dalsegno.resume import StartingPoint
from dalsegno.setup import Setup
from llm.checkpoint.folder import RunFolder
from llm.config.base import seconds
from llm.stores import cache_root, open_store
from llm.trackers.base import Tracker
from llm.trackers.tensorboard import TensorBoard
from llm.trackers.wandb import WandB


def build_loggers(setup: Setup, folder: RunFolder, start: StartingPoint) -> list[LoggerDestination]:
    """Called on rank 0, for each attempt."""
    config = setup.config
    trackers: list[Tracker] = []
    if board := config.loggers.tensorboard:
        # Runs may share a log_dir and a name, so the id keeps their curves apart.
        own = f"{config.run_name}-{folder.run_id[:8]}"
        store, inside = (open_store(board.log_dir), own) if board.log_dir else (folder.store, "tensorboard")
        trackers.append(TensorBoard(store, inside, folder.run_id, folder.attempt, seconds(board.flush_interval)))
    if config.loggers.wandb:
        lasting = folder.disk.root if config.save_folder and not folder.remote else cache_root()
        files = Path(os.environ.get("WANDB_DIR") or lasting).expanduser()
        settings = config.model_dump(mode="json")
        trackers.append(WandB(config.loggers.wandb, folder.run_id, folder.attempt, files, settings))
    return [Relay(tracker, start.metrics, start.step) for tracker in trackers]
