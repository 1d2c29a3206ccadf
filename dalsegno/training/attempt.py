"""One attempt at a run: from claiming its folder to an unstarted Trainer, and what its checkpoints hold."""

import functools
import gzip
import json
import logging
from collections.abc import Callable, Iterator, Sequence

import yaml
from composer import Algorithm, Callback, State

from callbacks.checkpointer import Checkpointer
from callbacks.compile_cache import CompileCache
from callbacks.console_logger import ConsoleLogger
from callbacks.metrics_file import MetricsFile
from callbacks.profiler import Profiler
from callbacks.sample_generator import SampleGenerator
from dalsegno import __version__
from dalsegno.training.extensions import build_custom, stored_state
from dalsegno.training.loggers import build_loggers
from dalsegno.training.resume import StartingPoint, check_launch, restore
from dalsegno.training.setup import Setup
from dalsegno.training.tasks import task_callbacks
from dalsegno.training.trainer import (
    assemble,
    core_callbacks,
    timestamp_from_json,
    timestamp_to_json,
    validation_is_due,
)
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.optimizer_check import check_optimizer_state
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.saver import Saver, SmallFiles
from llm.checkpoint.state import training_tensors
from llm.config.base import parse_time, seconds
from llm.errors import UserError
from llm.eval.text_generator import TextGenerator
from llm.optim.averages import EvalWeights
from llm.optim.build import build_optimizer
from llm.stores import open_store
from llm.stores.credentials import redact
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")


class Attempt:
    def __init__(
        self,
        setup: Setup,
        location: str,
        extra_callbacks: Sequence[Callback] = (),
        algorithms: Sequence[Algorithm] = (),
    ) -> None:
        config, ranks = setup.config, setup.parallel_dims.ranks
        self.status = StepStatus()
        own_callbacks = build_custom("callbacks.custom", config.callbacks.custom, Callback)
        own_algorithms = build_custom("algorithms", config.algorithms, Algorithm)
        for name, owner in (own_callbacks | own_algorithms | _by_class([*extra_callbacks, *algorithms])).items():
            stored_state(name, owner)
        self.folder = RunFolder(location, ranks, seconds(config.store_timeout))
        check_launch(setup, self.folder)
        self.folder.claim(check_access=config.save_folder is not None)  # if not, it is a temporary one on rank 0

        self.model = setup.build_model()
        new_optimizer = functools.partial(build_optimizer, config.optimizer, self.model.net, setup.parallel_dims)
        self.optimizer = new_optimizer()
        self.optimizer_state = check_optimizer_state(self.model.net, self.optimizer, new_optimizer, ranks)
        self.weights = EvalWeights(self.model.net, self.optimizer, setup.new_averages())
        self.start = start = restore(setup, self.folder, self.model.net, self.weights, self.optimizer_state)
        self.setup = setup = setup.as_recorded(start.state)
        self.folder.record_start(
            start.step, yaml.safe_dump(redact(config.model_dump(mode="json")), sort_keys=False), start.metrics
        )
        setup.data.train.seek(start.state["position"] if start.state else 0, [r.skip for r in self.folder.rollbacks])

        retention = Retention(config.save_num_checkpoints_to_keep, config.save_keep_best)
        self.saver = Saver(self.folder, CheckpointHistory(self.folder, retention, start.history))
        self.checkpointer = self._build_checkpointer()
        built_in = [
            *core_callbacks(setup, self.model, self.weights, self.status),
            *task_callbacks(setup, self.model, self.weights),
            *self._build_optional(),
        ]
        last = [*extra_callbacks, *[self.checkpointer] * bool(config.save_folder)]
        self.stateful = _by_class([*built_in, *last, *algorithms]) | own_callbacks | own_algorithms
        loggers = []
        if ranks.rank == 0:
            self.metrics = MetricsFile(self.folder.disk.local_path("metrics.jsonl"), start.metrics, start.step)
            loggers = [self.metrics, ConsoleLogger(setup.schedule.to_steps(config.console_log_interval))]
            loggers += build_loggers(setup, self.folder, start)
        callbacks, parameters = [*built_in, *own_callbacks.values(), *last], set(self.model.parameters())
        algorithms = [*own_algorithms.values(), *algorithms]
        self.trainer = assemble(setup, self.model, self.weights, callbacks, loggers, algorithms, start.step)
        if set(self.model.parameters()) != parameters:
            raise UserError("An algorithm replaced parameters, which by then are sharded and known to checkpoints.")
        self._restore_progress(start)

    @property
    def step(self) -> int:
        return int(self.trainer.state.timestamp.batch)

    @property
    def validation_is_owed(self) -> bool:
        return validation_is_due(self.setup, self.step) and self.status.validated_step != self.step

    def catch_up(self) -> None:
        if self.validation_is_owed:
            self.trainer.eval()
            if self.setup.config.save_folder and self.step < self.setup.schedule.total_steps:
                self.checkpointer.save_if_due(self.trainer.state, self.trainer.logger)

    def fit(self) -> None:
        self.catch_up()
        if self.step < self.setup.schedule.total_steps:
            self.trainer.fit()

    def save_last(self) -> None:
        if self.setup.config.save_folder:
            self.checkpointer.save_last(self.trainer.state)

    def close(self) -> None:
        """Involves no other rank, so it is safe after a failure."""
        self.trainer.engine.close()
        self.release()

    def release(self) -> None:
        self.setup.data.train.close()
        self.folder.release()

    def _build_checkpointer(self) -> Checkpointer:
        interval = self.setup.config.save_interval
        timed = interval is not None and parse_time(interval)[1] == "s"
        return Checkpointer(
            self.saver,
            self.status,
            lambda: training_tensors(self.weights, self.optimizer_state),
            self._small_files,
            every_steps=self.setup.schedule.to_steps(interval) if interval and not timed else None,
            every_seconds=seconds(interval) if interval and timed else None,
            keep_every=self.setup.config.save_keep_every,
        )

    def _build_optional(self) -> Iterator[Callback]:
        setup, config, ranks, store = self.setup, self.setup.config, self.folder.ranks, self.folder.store
        if config.callbacks.profiler:
            yield Profiler(config.callbacks.profiler, store, ranks.rank)
        if config.compile_cache and setup.machine.compile:
            cache = open_store(config.compile_cache)
            yield CompileCache(
                cache, config.run_name, setup.parallel_dims.device, ranks.local_rank == 0, ranks.rank == 0
            )
        if chosen := config.callbacks.sampling:
            writer, every = (
                TextGenerator(self.model.net, config.objective, setup.data.tokenizer),
                setup.schedule.to_steps(chosen.interval),
            )
            yield SampleGenerator(chosen, every, writer, self.model, self.weights, store, ranks, config.seed)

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
            "callbacks": {name: own for name, c in self.stateful.items() if (own := stored_state(name, c))},
            "microbatch": self.setup.microbatch,
            "config": redact(self.setup.config.model_dump(mode="json")),
            "data": data.identity(),
            "tokenizer": data.tokenizer.describe(),
        }
        text = json.dumps(progress).encode()
        metrics: Callable[[], bytes] = self.metrics.snapshot()
        optimizer_files = self.optimizer_state.small_files()
        return lambda: {
            **optimizer_files,
            "state.json": text,
            "tokenizer.json": data.tokenizer.serialized,
            "metrics.jsonl.gz": gzip.compress(metrics(), compresslevel=1),
        }

    def _restore_progress(self, start: StartingPoint) -> None:
        if start.state is None:
            return
        self.trainer.state.timestamp = timestamp_from_json(start.state["timestamp"], self.setup)
        self.status.validated_step = start.state["validated_step"]
        if start.saved:
            self.checkpointer.saved = start.step, self.status.validated_step
        for name, state in start.state["callbacks"].items():
            if name in self.stateful:
                self.stateful[name].load_state_dict(state)
            else:
                log.info(f"The callback {name} is no longer in use, so its state is left behind.")


def _by_class(owners: Sequence[Callback | Algorithm]) -> dict[str, Callback | Algorithm]:
    """With a count where one class occurs more than once."""
    names = [type(owner).__name__ for owner in owners]
    numbers = [names[:index].count(name) for index, name in enumerate(names)]
    return {f"{name}-{n}" if n else name: owner for name, n, owner in zip(names, numbers, owners, strict=True)}
