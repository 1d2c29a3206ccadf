"""A run from launch to exit: train, stop when asked, and roll back when the loss goes wrong."""

import contextlib
import gc
import logging
import tempfile
import threading
import time
from collections.abc import Callable, Sequence

import psutil
from composer import Callback

from callbacks.background_logger import BackgroundLogger
from callbacks.nan_guard import Diverged
from callbacks.stop_coordinator import StopCoordinator, TrainingStopped
from callbacks.watchdog import Watchdog
from dalsegno.config.run import RunConfig
from dalsegno.report.page import REPORT, render
from dalsegno.report.runs import describe_run
from dalsegno.training.attempt import Attempt
from dalsegno.training.setup import Setup, build_setup, summarize
from dalsegno.training.signals import StopRequest
from llm.checkpoint.folder import RunFolder
from llm.checkpoint.records import Rollback
from llm.compat.composer import forget_closed_trainers
from llm.config.base import seconds
from llm.errors import EXIT_STOPPED, RunError, Unavailable

log = logging.getLogger("dalsegno")
SIGNAL, TIME_LIMIT, SAVE_FAILED = "a signal", "time_limit", "a failed save"
REPORT_WAIT, LOGGER_WAIT = 300.0, 60.0  # seconds, once all is saved


def train(config: RunConfig, stop: StopRequest, callbacks: Callable[[], Sequence[Callback]] = tuple) -> int:
    """Train on this rank, and return the exit code. `callbacks` makes further ones, anew for each attempt."""
    watchdog = Watchdog(seconds(config.step_timeout), seconds(config.startup_timeout))
    with contextlib.ExitStack() as stack:
        stack.callback(watchdog.stop)
        setup = build_setup(config)
        ranks = setup.parallel_dims.ranks
        location = config.save_folder or ranks.on_rank_zero(lambda: stack.enter_context(tempfile.TemporaryDirectory()))
        code, first = None, True
        while code is None:
            code = _run_attempt(setup, location, stop, watchdog, callbacks(), first)
            first = False
            if code is None:
                _free_last_attempt()
        ranks.all_gather(None)  # the first exit starts the launcher's countdown, so all leave together
        return code


def _free_last_attempt() -> None:
    """Free the model and optimizer of an attempt that was rolled back. The next attempt needs their memory."""
    forget_closed_trainers()
    # The last step's autograd graph holds FSDP's hooks, and through them the weights, by references that Python's
    # collector cannot see. So one pass frees the graph, and only a second can free the weights.
    gc.collect()
    gc.collect()


def _run_attempt(
    setup: Setup, location: str, stop: StopRequest, watchdog: Watchdog, callbacks: Sequence[Callback], first: bool
) -> int | None:
    """The exit code, or None after a roll-back."""
    config, patience = setup.config, seconds(setup.config.store_timeout)
    deadline = psutil.Process().create_time() + (seconds(config.time_limit) if config.time_limit else float("inf"))
    attempt: Attempt
    reasons = {
        SAVE_FAILED: lambda: attempt.saver.error is not None,
        SIGNAL: lambda: stop.requested_at is not None,
        TIME_LIMIT: lambda: time.time() >= deadline,
    }
    preemption = StopCoordinator(setup.parallel_dims.ranks, reasons, on_step=lambda: setattr(stop, "starting", False))
    attempt = Attempt(setup, location, [*callbacks, watchdog, preemption])
    with contextlib.closing(attempt):
        if attempt.step >= setup.schedule.total_steps and not attempt.validation_is_owed and attempt.start.saved:
            attempt.saver.finish(patience)
            log.info(
                f"The run in {location} has already finished, at step {attempt.step}. Raise max_duration to go on."
            )
            _wrap_up(attempt, stop)
            return 0
        if first:
            summarize(attempt.setup, attempt.model.net, config.save_folder or "nowhere")
        reason = None
        try:
            attempt.fit()
        except Diverged as error:
            watchdog.relax()
            _roll_back(attempt, error, stop)
            return None
        except TrainingStopped as stopped:
            reason = stopped.reason
        stop.starting = False
        watchdog.relax()
        if reason != SAVE_FAILED:
            attempt.save_last()
        outage = attempt.saver.finish(min(patience, stop.time_left()) if reason == SIGNAL else patience)
        if reason == SIGNAL:
            stop.request()  # the signal may have gone to another rank
        _wrap_up(attempt, stop, report=outage is None)
        return _conclude(attempt, reason, outage)


def _wrap_up(attempt: Attempt, stop: StopRequest, report: bool = True) -> None:
    """After the last save: write the report, and let the loggers finish. Neither may outlast a stop's grace."""
    began, folder, trainer = time.monotonic(), attempt.folder, attempt.trainer

    def may_wait(limit: float) -> bool:
        return time.monotonic() - began < limit and (stop.requested_at is None or stop.time_left() > 0)

    relays = [logger for logger in trainer.logger.destinations if isinstance(logger, BackgroundLogger)]
    for relay in relays:
        relay.close(trainer.state, trainer.logger)
    if report and folder.ranks.rank == 0 and attempt.setup.config.save_folder:
        failure = _write_report(folder, lambda: may_wait(REPORT_WAIT))
        if failure is not None:
            log.warning(f"{REPORT} is not written ({failure}). `dalsegno report {folder.store.url}` writes it.")
    for relay in relays:
        relay.wait(lambda: may_wait(LOGGER_WAIT))


def _write_report(folder: RunFolder, may_wait: Callable[[], bool]) -> str | None:
    """The reason, if it is not written."""
    outcome: list[str | None] = []

    def write() -> None:
        try:
            folder.store.write(REPORT, render([describe_run(folder.store, folder.disk)]))
            outcome.append(None)
        except Exception as error:
            outcome.append(str(error).rstrip(".") or type(error).__name__)

    if may_wait():
        (thread := threading.Thread(target=write, name="report", daemon=True)).start()
        while thread.is_alive() and may_wait():
            thread.join(0.05)
    return outcome[0] if outcome else "there was no time"


def _conclude(attempt: Attempt, reason: str | None, outage: RunError | None) -> int:
    folder, step = attempt.setup.config.save_folder, attempt.step
    if outage is not None:
        waiting = f"Step {step} is saved in {attempt.folder.disk.url}, but not in the store: {outage}"
        if reason is None:
            raise Unavailable(f"{waiting} Run the same command on the same machines to upload it.")
        log.warning(waiting)
    if reason is None:
        log.info(f"Finished at step {step}." + (f" The run is in {folder}." if folder else ""))
        return 0
    log.info(
        f"Stopped by {reason} after step {step}"
        + (", which is saved. Run the same command to go on." if folder else ".")
    )
    return EXIT_STOPPED


def _roll_back(attempt: Attempt, error: Diverged, stop: StopRequest) -> None:
    guard, folder = attempt.setup.config.callbacks.nan_guard, attempt.folder
    attempt.saver.finish(0)  # what the store has not taken stays on disk, where the next attempt finds it
    if guard is None or len(folder.rollbacks) >= guard.max_rollbacks:
        _wrap_up(attempt, stop)
        raise RunError(
            f"Giving up at step {error.noticed}, after {len(folder.rollbacks)} roll-backs: {error.reason}. Lower "
            "optimizer.lr, check the data, or raise callbacks.nan_guard.max_rollbacks or extra_batches, and run again."
        )
    folder.record_rollback(Rollback(folder.attempt, error.onset, error.noticed, error.skip, error.reason))
    batches = (error.skip[1] - error.skip[0]) // attempt.setup.config.global_train_batch_size
    log.warning(f"Rolling back to before step {error.onset}, and leaving out {batches} batches: {error.reason}.")
