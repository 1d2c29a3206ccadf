"""Build the Composer loggers for the config's `loggers` section."""

import os
from pathlib import Path
from typing import Any

from composer.loggers import LoggerDestination

from callbacks.background_logger import BackgroundLogger
from dalsegno.training.resume import StartingPoint
from llm.checkpoint.folder import RunFolder
from llm.config.base import seconds
from llm.config.loggers import LoggersConfig, TensorBoardConfig, WandBConfig
from llm.stores import cache_root, open_store
from llm.trackers.base import Tracker
from llm.trackers.tensorboard import TensorBoard
from llm.trackers.wandb import WandB


def build_loggers(
    config: LoggersConfig,
    folder: RunFolder,
    start: StartingPoint,
    *,
    run_name: str,
    folder_is_temporary: bool,
    hyperparameters: dict[str, Any],
) -> list[LoggerDestination]:
    """Return a background logger for each configured tracker. Called on rank 0, once for each attempt."""
    trackers: list[Tracker] = []
    if config.tensorboard:
        trackers.append(_build_tensorboard(config.tensorboard, folder, run_name))
    if config.wandb:
        has_local_save_folder = not folder_is_temporary and not folder.remote
        default_dir = folder.disk.root if has_local_save_folder else cache_root()  # either outlives the process
        trackers.append(_build_wandb(config.wandb, folder, default_dir, hyperparameters))
    return [BackgroundLogger(tracker, start.metrics, start.step) for tracker in trackers]


def _build_tensorboard(config: TensorBoardConfig, folder: RunFolder, run_name: str) -> TensorBoard:
    if config.log_dir:
        store = open_store(config.log_dir)
        subfolder = f"{run_name}-{folder.run_id[:8]}"  # runs may share a log_dir and a name, so the id keeps them apart
    else:
        store = folder.outputs
        subfolder = "tensorboard"
    return TensorBoard(store, subfolder, folder.run_id, folder.attempt, seconds(config.flush_interval))


def _build_wandb(config: WandBConfig, folder: RunFolder, default_dir: Path, run_config: dict[str, Any]) -> WandB:
    wandb_dir = Path(os.environ.get("WANDB_DIR") or default_dir).expanduser()
    return WandB(config, folder.run_id, folder.attempt, wandb_dir, run_config)
