"""The Weights & Biases tracker.

Composer's own logger uses the training step as W&B's step, and W&B drops any step that it has seen before. That would
lose the steps that are repeated after a resume or a rollback.
"""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np

from llm.config.loggers import WandBConfig
from llm.stores.credentials import redact
from llm.trackers.base import Tracker

log = logging.getLogger("dalsegno")

_MAX_HISTOGRAM_BINS = 512  # W&B's limit
# By default W&B uploads the command line, the console output and the git remote. Any of them may contain a credential.
_PRIVACY_SETTINGS: dict[str, Any] = {"x_disable_meta": True, "console": "off", "disable_git": True, "save_code": False}


class WandB(Tracker):
    """Logs all attempts of a run to one W&B run."""

    name = "Weights & Biases"

    def __init__(
        self, config: WandBConfig, run_id: str, attempt: int, folder: Path, run_config: dict[str, Any]
    ) -> None:
        """W&B keeps its local files under `folder`, and records `run_config` with credentials redacted."""
        self.config = config
        self.run_id = run_id
        self.attempt = attempt
        self.folder = folder
        self.run_config = run_config
        os.environ.setdefault("WANDB_SILENT", "true")  # which also keeps it from prompting for an API key
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

    def open(self, step: int) -> int:
        import wandb

        config = WandBConfig.model_validate(redact(self.config.model_dump()))
        self.folder.mkdir(parents=True, exist_ok=True)
        run = wandb.init(
            id=self.run_id,
            resume="allow",
            reinit="create_new",
            project=config.project or os.environ.get("WANDB_PROJECT") or "dalsegno",
            entity=config.entity,
            name=config.name or os.environ.get("WANDB_NAME") or redact(self.run_config["run_name"]),
            group=config.group,
            tags=config.tags or None,
            mode=config.mode,
            dir=self.folder,
            config=redact(self.run_config),
            allow_val_change=True,
            settings=wandb.Settings(**_PRIVACY_SETTINGS),
        )
        self._run = run
        # W&B's own step can only increase, so the training step is logged as a metric, and is every chart's x-axis.
        run.define_metric("step", hidden=True)
        run.define_metric("*", step_metric="step")
        if not run.disabled:
            location = f"offline, in {Path(run.dir).parent}" if run.offline else run.url
            log.info(f"{self.name}: {location}")

        last_received = run.summary.get("step") if run.resumed else None
        if last_received is None:
            return step + 1
        return min(step, int(last_received)) + 1

    def write(self, step: int, scalars: dict[str, float], histograms: dict[str, list[float]]) -> None:
        import wandb

        row: dict[str, Any] = dict(scalars)
        for key, counts in histograms.items():
            if len(counts) <= _MAX_HISTOGRAM_BINS:
                bin_edges = np.arange(len(counts) + 1)
                row[key] = wandb.Histogram(np_histogram=(np.array(counts), bin_edges))
        row["step"] = step
        row["attempt"] = self.attempt
        self._run.log(row)

    def flush(self) -> None:
        """Do nothing: W&B uploads on its own schedule."""

    def close(self, finished: bool) -> None:
        self._run.finish(exit_code=0 if finished else 1)
