"""Trains our model with stock Composer's Trainer, checkpoints and autoresume, for `benchmarks.goodput`.

Its arguments are the benchmark's folder and the mean seconds between kills.
"""

import math
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from composer import Callback, ComposerModel, Event, Logger, State, Trainer
from composer.algorithms import GradientClipping
from torch import Tensor

from benchmarks.workers.step_log import StepLog
from dalsegno.config.run import RunConfig
from llm.model.transformer import Transformer
from llm.objectives.build import build_objective
from llm.optim.build import build_optimizer
from llm.parallel.parallelize import init_weights

_STEPS_BEFORE_FIRST_SAVE = 10


class Model(ComposerModel):
    """The recipe's network and loss, on a batch of token ids."""

    def __init__(self, config: RunConfig) -> None:
        super().__init__()
        self.objective = build_objective(config.objective, config.model, config.seed)
        self.net = Transformer(config.model, config.max_seq_len, self.objective.head_spec)
        with torch.no_grad():
            init_weights(self.net, config.seed)

    def forward(self, input_ids: Tensor) -> Tensor:
        batch_size, seq_len = input_ids.shape
        batch: Any = {
            "input_ids": input_ids,
            "labels": input_ids,
            "lengths": torch.full((batch_size,), seq_len),
            "places": torch.arange(batch_size),
            "counts": {"tokens": input_ids.numel()},
        }
        batch = self.objective.prepare(batch)
        batch["totals"] = batch["counts"]  # there is one rank
        return self.objective(self.net, batch).loss

    def loss(self, outputs: Tensor, batch: Tensor) -> Tensor:
        return outputs


class Batches(Callback):
    """The batches in a memory-mapped file, from the Trainer's step on. So a resume replays none."""

    def __init__(self, path: Path) -> None:
        self.batches = np.load(path, mmap_mode="r")
        self.step = 0

    def fit_start(self, state: State, logger: Logger) -> None:
        self.step = int(state.timestamp.batch)

    def __iter__(self) -> Iterator[Tensor]:
        while True:
            yield torch.from_numpy(self.batches[self.step % len(self.batches)].astype(np.int64))
            self.step += 1


class YoungInterval(Callback):
    """Saves at Young's interval, from the measured cost of Composer's saves and the true time between kills."""

    def __init__(self, seconds_between_kills: float) -> None:
        self.seconds_between_kills = seconds_between_kills
        self.costs: list[float] = []
        self.steps = 0
        self.last_save = 0.0
        self.is_saving = False

    def is_due(self, state: State, event: Event) -> bool:
        if event != Event.BATCH_CHECKPOINT:
            return False
        self.steps += 1
        now = time.monotonic()
        if self.costs:
            interval = math.sqrt(2 * statistics.median(self.costs) * self.seconds_between_kills)
            self.is_saving = now - self.last_save >= interval
        else:
            self.is_saving = self.steps >= _STEPS_BEFORE_FIRST_SAVE
        if self.is_saving:
            self.last_save = now
        return self.is_saving

    def before_dataloader(self, state: State, logger: Logger) -> None:
        if self.is_saving:
            self.costs.append(time.monotonic() - self.last_save)
            self.is_saving = False


def main() -> None:
    folder = Path(sys.argv[1])
    config = RunConfig.model_validate_json((folder / "config.json").read_text())
    model = Model(config)
    batches = Batches(folder / "batches.npy")
    interval = YoungInterval(float(sys.argv[2]))
    trainer = Trainer(
        run_name="composer",
        model=model,
        optimizers=build_optimizer(config.optimizer, model.net),
        algorithms=[GradientClipping("norm", 1.0)],
        train_dataloader=batches,
        device_train_microbatch_size=config.global_train_batch_size,
        spin_dataloaders=False,
        max_duration=config.max_duration,
        device="cpu",
        precision="fp32",
        autoresume=True,
        save_folder=str(folder / "composer"),
        save_interval=interval.is_due,
        save_overwrite=True,
        save_num_checkpoints_to_keep=config.save_num_checkpoints_to_keep,
        callbacks=[batches, interval, StepLog(str(folder / "composer.steps"))],
        progress_bar=False,
    )
    trainer.fit()


if __name__ == "__main__":
    main()
