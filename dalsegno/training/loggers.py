"""Build the Composer loggers for the config's `loggers` section."""

import os
from pathlib import Path
from typing import Any

from composer.loggers import LoggerDestination

from callbacks.background_logger import BackgroundLogger
from dalsegno.training.resume import StartingPoint
from dalsegno.training.setup import Setup
from llm.checkpoint.folder import RunFolder
from llm.config.base import seconds
from llm.config.loggers import TensorBoardConfig, WandBConfig
from llm.stores import cache_root, open_store
from llm.trackers.base import Tracker
from llm.trackers.tensorboard import TensorBoard
from llm.trackers.wandb import WandB


def build_loggers(setup: Setup, folder: RunFolder, start: StartingPoint) -> list[LoggerDestination]:
    """Return a background logger for each configured tracker. Called on rank 0, once for each attempt."""
    config = setup.config
    trackers: list[Tracker] = []
    if config.loggers.tensorboard:
        trackers.append(_build_tensorboard(config.loggers.tensorboard, folder, config.run_name))
    if config.loggers.wandb:
        has_local_save_folder = bool(config.save_folder) and not folder.remote
        default_dir = folder.disk.root if has_local_save_folder else cache_root()  # either outlives the process
        trackers.append(_build_wandb(config.loggers.wandb, folder, default_dir, config.model_dump(mode="json")))
    return [BackgroundLogger(tracker, start.metrics, start.step) for tracker in trackers]


def _build_tensorboard(config: TensorBoardConfig, folder: RunFolder, run_name: str) -> TensorBoard:
    if config.log_dir:
        store = open_store(config.log_dir)
        subfolder = f"{run_name}-{folder.run_id[:8]}"  # runs may share a log_dir and a name, so the id keeps them apart
    else:
        store = folder.store
        subfolder = "tensorboard"
    return TensorBoard(store, subfolder, folder.run_id, folder.attempt, seconds(config.flush_interval))


def _build_wandb(config: WandBConfig, folder: RunFolder, default_dir: Path, run_config: dict[str, Any]) -> WandB:
    wandb_dir = Path(os.environ.get("WANDB_DIR") or default_dir).expanduser()
    return WandB(config, folder.run_id, folder.attempt, wandb_dir, run_config)
