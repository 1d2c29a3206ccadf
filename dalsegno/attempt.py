"""One attempt at a run: from claiming its folder to an unstarted Trainer, and what its checkpoints hold."""

import gzip
import json
import logging
from collections.abc import Callable, Sequence

import yaml
from composer import Callback, State

from callbacks.checkpointer import Checkpointer
from callbacks.console import Console
from callbacks.metrics_file import MetricsFile
from callbacks.samples import Samples
from dalsegno import __version__
from dalsegno.loggers import build_loggers
from dalsegno.resume import Start, check_launch, restore
from dalsegno.setup import Setup
from dalsegno.tasks import task_callbacks
from dalsegno.trainer import assemble, core_callbacks, timestamp_from_json, timestamp_to_json, validation_is_due
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.retention import Ledger, Retention
from llm.checkpoint.saver import Saver, SmallFiles
from llm.checkpoint.state import training_tensors
from llm.config.base import parse_time, seconds
from llm.credentials import redact
from llm.eval.writer import Writer
from llm.optim.averages import Weights
from llm.optim.build import build_optimizer
from llm.step import StepStatus

log = logging.getLogger("dalsegno")


class Attempt:
    def __init__(self, setup: Setup, location: str, extra_callbacks: Sequence[Callback] = ()) -> None:
        config, ranks = setup.config, setup.layout.ranks
        self.setup, self.status = setup, StepStatus()
        self.folder = RunFolder(location, ranks, seconds(config.store_timeout))
        check_launch(setup, self.folder)
        self.folder.claim(check_access=config.save_folder is not None)  # if not, it is a temporary one on rank 0

        self.model = setup.build_model()
        self.optimizer = build_optimizer(config.optimizer, self.model.net, setup.layout)
        self.weights = Weights(self.model.net, self.optimizer, setup.new_averages())
        self.start = start = restore(setup, self.folder, self.model.net, self.weights)
        self.folder.note_start(
            start.step, yaml.safe_dump(redact(config.model_dump(mode="json")), sort_keys=False), start.metrics
        )
        setup.data.train.seek(start.state["position"] if start.state else 0, [r.skip for r in self.folder.rollbacks])

        retention = Retention(config.save_num_checkpoints_to_keep, config.save_keep_best)
        self.saver = Saver(self.folder, Ledger(self.folder, retention, start.history))
        self.checkpointer = self._build_checkpointer()
        self.callbacks = [
            *core_callbacks(setup, self.model, self.weights, self.status),
            *task_callbacks(setup, self.model, self.weights),
            *self._build_sampler(),
            *extra_callbacks,
        ]
        self.callbacks += [self.checkpointer] if config.save_folder else []
        loggers = []
        if ranks.rank == 0:
            self.metrics = MetricsFile(self.folder.disk.local_path("metrics.jsonl"), start.metrics, start.step)
            loggers = [self.metrics, Console(setup.clock.steps(config.console_log_interval))]
            loggers += build_loggers(setup, self.folder, start)
        self.trainer = assemble(setup, self.model, self.weights, self.callbacks, loggers, start.step)
        self._restore_progress(start)

    @property
    def step(self) -> int:
        return int(self.trainer.state.timestamp.batch)

    @property
    def validation_is_owed(self) -> bool:
        return validation_is_due(self.setup, self.step) and self.status.validated_step != self.step

    def fit(self) -> None:
        if self.validation_is_owed:
            self.trainer.eval()
            if self.setup.config.save_folder and self.step < self.setup.clock.total:
                self.checkpointer.save_if_due(self.trainer.state, self.trainer.logger)
        if self.step < self.setup.clock.total:
            self.trainer.fit()

    def save_last(self) -> None:
        if self.setup.config.save_folder:
            self.checkpointer.save_last(self.trainer.state)

    def close(self) -> None:
        """Involves no other rank, so it is safe after a failure."""
        self.trainer.engine.close()
        self.setup.data.train.close()
        self.folder.release()

    def _build_checkpointer(self) -> Checkpointer:
        interval = self.setup.config.save_interval
        timed = interval is not None and parse_time(interval)[1] == "s"
        return Checkpointer(
            self.saver,
            self.status,
            lambda: training_tensors(self.weights),
            self._small_files,
            every_steps=self.setup.clock.steps(interval) if interval and not timed else None,
            every_seconds=seconds(interval) if interval and timed else None,
            keep_every=self.setup.config.save_keep_every,
        )

    def _build_sampler(self) -> list[Callback]:
        config, ranks = self.setup.config, self.folder.ranks
        if (chosen := config.callbacks.sampling) is None:
            return []
        writer = Writer(self.model.net, config.objective, self.setup.data.tokenizer)
        every = self.setup.clock.steps(chosen.interval)
        return [Samples(chosen, every, writer, self.model, self.weights, self.folder.store, ranks, config.seed)]

    def _named_callbacks(self) -> dict[str, Callback]:
        """By class, with a count where one class occurs more than once."""
        names = [type(callback).__name__ for callback in self.callbacks]
        numbers = [names[:index].count(name) for index, name in enumerate(names)]
        return {f"{name}-{n}" if n else name: c for name, n, c in zip(names, numbers, self.callbacks, strict=True)}

    def _small_files(self, state: State) -> SmallFiles:
        if self.folder.ranks.rank:
            return dict
        data = self.setup.data
        progress = {
            "dalsegno": __version__,
            "step": self.step,
            "position": data.train.position,
            "timestamp": timestamp_to_json(state.timestamp),
            "validated_step": self.status.validated_step,
            "callbacks": {name: own for name, c in self._named_callbacks().items() if (own := c.state_dict())},
            "config": redact(self.setup.config.model_dump(mode="json")),
            "data": data.identity(),
            "tokenizer": data.tokenizer.describe(),
        }
        text = json.dumps(progress).encode()
        metrics: Callable[[], bytes] = self.metrics.snapshot()
        return lambda: {
            "state.json": text,
            "tokenizer.json": data.tokenizer.serialized,
            "metrics.jsonl.gz": gzip.compress(metrics(), compresslevel=1),
        }

    def _restore_progress(self, start: Start) -> None:
        if start.state is None:
            return
        self.trainer.state.timestamp = timestamp_from_json(start.state["timestamp"], self.setup)
        self.status.validated_step = start.state["validated_step"]
        if start.saved:
            self.checkpointer.saved = start.step, self.status.validated_step
        callbacks = self._named_callbacks()
        for name, state in start.state["callbacks"].items():
            if name in callbacks:
                callbacks[name].load_state_dict(state)
            else:
                log.info(f"The callback {name} is no longer in use, so its state is left behind.")
