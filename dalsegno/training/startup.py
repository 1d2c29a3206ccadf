"""Start an attempt: build the model, restore it, build the Trainer, and only then claim the run folder."""

import functools
import json
import logging
from collections.abc import Sequence

import yaml
from composer import Algorithm, Callback, Trainer
from composer.loggers import LoggerDestination

from callbacks.console_logger import ConsoleLogger
from callbacks.metrics_file import MetricsFile
from callbacks.replica_check import ReplicaCheck
from dalsegno.training.attempt import Attempt, free_closed_attempts
from dalsegno.training.callback_list import build_callbacks, build_checkpointer
from dalsegno.training.callback_state import CallbackStates
from dalsegno.training.extensions import UserHooks, build_user_hooks
from dalsegno.training.loggers import build_loggers
from dalsegno.training.progress import Progress
from dalsegno.training.resume import StartingPoint, check_launch, restore, restore_stream
from dalsegno.training.setup import Setup
from dalsegno.training.train_state import TrainState, build_train_state, rebuild_custom_optimizer
from dalsegno.training.trainer import build_composer_trainer, build_evaluators, build_lr_scheduler
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.metric_log import MetricLog
from llm.checkpoint.records import STAGES_FILE, STAGES_VERSION
from llm.checkpoint.retention import CheckpointHistory, Retention
from llm.checkpoint.saver import Saver
from llm.checkpoint.streams import STREAM_FILE
from llm.config.base import seconds
from llm.errors import Corrupt, Unavailable
from llm.stores.credentials import redact
from llm.training.step import StepStatus

log = logging.getLogger("dalsegno")

_MAX_LOADS = 5  # tries to load a checkpoint that a running job may delete meanwhile


def start_attempt(
    setup: Setup,
    location: str,
    callbacks: Sequence[Callback] = (),
    algorithms: Sequence[Algorithm] = (),
    follows: int | None = None,
) -> Attempt:
    """Take over the run in `location`, at its newest checkpoint. Call on all ranks.

    The whole attempt is built and restored before the folder is claimed. So a launch that is refused, for whatever
    reason, does not disturb a job that is running there. Neither does one that has nothing to do.

    `callbacks` and `algorithms` run in addition to those that the config names. After a rollback, `follows` is the
    number of the attempt that diverged.
    """
    config = setup.config
    folder = RunFolder(location, setup.parallel_dims.ranks, seconds(config.store_timeout), follows)
    prepare = functools.partial(_prepare_from_newest, setup, folder, callbacks, algorithms)
    try:
        attempt = prepare()
        # A running job may have saved again while the checkpoint was loaded. Its newer checkpoint may not fit.
        if not attempt.has_nothing_to_do and folder.has_changed():
            attempt.discard()
            del attempt
            attempt = prepare(again=True)
        if attempt.has_nothing_to_do:
            return attempt

        # Without a save_folder, the folder is a temporary one that only rank 0 sees.
        folder.claim(check_access=config.save_folder is not None)
        # It may also have saved just before the claim. After the claim it cannot.
        if folder.has_changed():
            attempt.discard()
            del attempt
            attempt = prepare(again=True)
        if attempt.has_nothing_to_do:
            folder.withdraw()
            return attempt
    except BaseException:
        folder.withdraw()
        folder.release()
        raise

    try:
        folder.record_start(attempt.step, attempt.launch_files)
        folder.ranks.on_every_rank(attempt.start_loggers)
    except BaseException:
        attempt.close()
        raise
    return attempt


def _launch_files(setup: Setup) -> dict[str, bytes]:
    """The files that describe the newest launch, by their names in the run folder."""
    config_yaml = yaml.safe_dump(redact(setup.config.model_dump(mode="json")), sort_keys=False)
    stages_json = json.dumps({"version": STAGES_VERSION, **setup.stage_table()})
    return {
        STREAM_FILE: setup.data.stream_record().to_bytes(),
        STAGES_FILE: stages_json.encode(),
        "config.yaml": config_yaml.encode(),
    }


def _prepare_from_newest(
    setup: Setup,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    algorithms: Sequence[Algorithm],
    again: bool = False,
) -> Attempt:
    """Read the folder and prepare an attempt. Start over if a running job deletes the checkpoint during the load."""
    for _ in range(_MAX_LOADS):
        if again:
            log.info(f"{folder.store.url} has changed meanwhile, so it is read again.")
            free_closed_attempts()
        folder.read()
        try:
            return _prepare_attempt(setup, folder, callbacks, algorithms)
        except Corrupt:
            if not folder.has_changed():
                raise
        again = True
    raise Unavailable(
        f"The job that is running in {folder.store.url} deletes its checkpoints before they can be read. Stop it first."
    )


def _prepare_attempt(
    setup: Setup, folder: RunFolder, callbacks: Sequence[Callback], algorithms: Sequence[Algorithm]
) -> Attempt:
    """Build and restore everything that training needs. This writes nothing, and may be called more than once."""
    config = setup.config

    # 1. Make the quick checks first.
    hooks = build_user_hooks(config.callbacks.custom, config.algorithms, callbacks, algorithms)
    check_launch(setup, folder)

    # 2. Build the model and the optimizer.
    train_state = build_train_state(
        setup.build_model(), config.optimizer, config.callbacks.averaging, setup.schedule, setup.parallel_dims
    )

    # 3. Restore them, and the data loader's position.
    start = restore(setup, folder, train_state)
    if start.state is None:
        train_state = rebuild_custom_optimizer(train_state, config.optimizer)
    else:
        setup = setup.resumed_from(start.state, is_branch=not start.saved)
    setup.enter_stage(train_state.model.net, setup.schedule.index_at(start.step - 1))
    setup.data.train.microbatch_sizes = setup.microbatch_sizes
    restore_stream(setup, folder, start)

    # 4. Build the callbacks and the Trainer, and restore their state.
    return _build_attempt(setup, folder, train_state, start, hooks)


def _build_attempt(
    setup: Setup, folder: RunFolder, train_state: TrainState, start: StartingPoint, hooks: UserHooks
) -> Attempt:
    """Build the callbacks, loggers and Trainer around a restored model. `hooks` are the user's additions to them."""
    config = setup.config
    status = StepStatus()
    built_in = build_callbacks(setup, train_state, status, folder.outputs)
    callbacks = [*built_in, *hooks.callbacks]
    callback_states = CallbackStates()
    callback_states.add_built_in(built_in)
    callback_states.add_by_class_name(hooks.program_callbacks)

    metric_log = None
    loggers: list[LoggerDestination] = []
    if folder.ranks.rank == 0:
        metric_log = MetricLog(folder, start.metrics, is_branch=not start.saved)
        console = ConsoleLogger(setup.schedule.every(config.console_log_interval), setup.schedule)
        trackers = build_loggers(
            config.loggers,
            folder,
            start,
            run_name=config.run_name,
            folder_is_temporary=not config.save_folder,
            hyperparameters=config.model_dump(mode="json"),
        )
        loggers = [MetricsFile(metric_log, start.step), console, *trackers]

    progress = Progress(setup, status, callback_states, train_state.optimizer_state, metric_log)
    retention = Retention(config.save_num_checkpoints_to_keep, config.save_keep_best, tuple(setup.schedule.boundaries))
    archive_metrics = metric_log.archive if metric_log else None
    saver = Saver(folder, CheckpointHistory(folder, retention, start.history, after_commit=archive_metrics))
    checkpointer = None
    if config.save_folder:
        checkpointer = build_checkpointer(
            saver, status, train_state, progress, setup.schedule, config.save_interval, config.save_keep_every
        )
        checkpointer.checks += [callback.check_now for callback in built_in if isinstance(callback, ReplicaCheck)]
        callbacks.append(checkpointer)  # last, so that it saves the other callbacks' state as the step leaves it
        callback_states.add_built_in([checkpointer])
    callback_states.add_by_class_name(hooks.program_algorithms)
    callback_states.add_by_key(hooks.config_callbacks | hooks.config_algorithms)

    trainer = _build_trainer(setup, train_state, start.step, callbacks, loggers, hooks.algorithms)
    if start.state is not None:
        progress.restore(start.state, trainer.state)
    if checkpointer is not None and start.saved:
        checkpointer.saved = (start.step, status.validated_step)
    launch_files = _launch_files(setup)
    return Attempt(
        setup, folder, start, train_state.model, trainer, status, saver, checkpointer, metric_log, launch_files
    )


def _build_trainer(
    setup: Setup,
    train_state: TrainState,
    start_step: int,
    callbacks: Sequence[Callback],
    loggers: Sequence[LoggerDestination],
    algorithms: Sequence[Algorithm],
) -> Trainer:
    config = setup.config
    microbatch_size = setup.microbatch_size_after(start_step)
    evaluators = build_evaluators(
        setup.data.validation,
        train_state.eval_weights.averages,
        setup.eval_schedule,
        microbatch_size,
        setup.parallel_dims,
    )
    return build_composer_trainer(
        run_name=config.run_name,
        seed=config.seed,
        model=train_state.model,
        optimizer=train_state.optimizer,
        lr_scheduler=build_lr_scheduler(setup.lr_curve, train_state.optimizer, start_step),
        train_loader=setup.data.train,
        evaluators=evaluators,
        total_steps=setup.schedule.total_steps,
        microbatch_size=microbatch_size,
        precision=setup.machine.precision,
        parallel_dims=setup.parallel_dims,
        callbacks=callbacks,
        loggers=loggers,
        algorithms=algorithms,
    )
