"""Weights & Biases. Composer's own logger gives W&B the step, and W&B drops a step that it has seen before."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from llm.config.loggers import WandBConfig
from llm.credentials import redact
from llm.trackers.base import Tracker

log = logging.getLogger("dalsegno")
_MAX_BINS = 512  # of W&B's histograms
# Left on, these would send the command line, the console and the git remote, any of which may hold a credential.
_PRIVATE: dict[str, Any] = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}


class WandB(Tracker):
    name = "Weights & Biases"

    def __init__(self, config: WandBConfig, run_id: str, attempt: int, folder: Path, settings: dict[str, Any]) -> None:
        """`settings` is the whole config of the run. W&B keeps its files under `folder`."""
        self.config, self.run_id, self.attempt, self.folder, self.settings = config, run_id, attempt, folder, settings
        os.environ.setdefault("WANDB_SILENT", "true")  # which also keeps it from asking for a key on the terminal
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def open(self, step: int) -> int:
        import wandb

        config = WandBConfig.model_validate(redact(self.config.model_dump()))
        self.folder.mkdir(parents=True, exist_ok=True)
        self._run = run = wandb.init(
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            project=config.project or os.environ.get("WANDB_PROJECT") or "dalsegno",
            entity=config.entity,
            name=config.name or os.environ.get("WANDB_NAME") or redact(self.settings["run_name"]),
            group=config.group,
            tags=config.tags or None,
            mode=config.mode,
            dir=self.folder,
            config=redact(self.settings),
            allow_val_change=True,
            settings=wandb.Settings(**_PRIVATE),
        )
        # W&B's own step only rises, so ours is a column, and the axis of every chart.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        if not run.disabled:
            log.info(f"{self.name}: {f'offline, in {Path(run.dir).parent}' if run.offline else run.url}")
        received = run.summary.get("step") if run.resumed else None
        return 1 + (step if received is None else min(step, int(received)))

    def write(self, step: int, scalars: dict[str, float], counts: dict[str, list[float]]) -> None:
        import wandb

        histograms = {
            key: wandb.Histogram(np_histogram=(np.array(bars), np.arange(len(bars) + 1)))
            for key, bars in counts.items()
            if len(bars) <= _MAX_BINS
        }
        self._run.log({**scalars, **histograms, "step": step, "attempt": self.attempt})

    def flush(self) -> None:
        """W&B sends at its own pace."""

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)
