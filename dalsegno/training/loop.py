"""A run from launch to exit: train, stop when asked, and roll back when the loss diverges."""

import contextlib
import logging
import math
import tempfile
import time
from collections.abc import Callable, Sequence

from composer import Callback

from callbacks.nan_guard import Diverged
from callbacks.stop_coordinator import StopCoordinator, TrainingStopped
from callbacks.watchdog import Watchdog
from dalsegno.config.run import RunConfig
from dalsegno.training.attempt import Attempt, free_closed_attempts
from dalsegno.training.setup import Setup, build_setup
from dalsegno.training.shutdown import complete_finished_run, finish_outputs
from dalsegno.training.signals import StopRequest, job_start_time
from dalsegno.training.startup import start_attempt
from dalsegno.training.summary import log_summary
from llm.checkpoint.records import Rollback
from llm.config.base import seconds
from llm.errors import EXIT_STOPPED, RunError, Unavailable

log = logging.getLogger("dalsegno")

# The reasons to stop early, worded to follow "Stopped by".
SIGNAL = "a signal"
TIME_LIMIT = "time_limit"
SAVE_FAILED = "a failed save"


def train(config: RunConfig, stop: StopRequest, make_callbacks: Callable[[], Sequence[Callback]] = tuple) -> int:
    """Train on this rank, and return the exit code.

    The launch is one attempt, and each rollback starts another. `make_callbacks` makes further callbacks, anew for
    each attempt; by default there are none.
    """
    watchdog = Watchdog(seconds(config.step_timeout), seconds(config.startup_timeout))
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(watchdog.stop)
        setup = build_setup(config)
        watchdog.stage_boundaries = setup.schedule.boundaries
        ranks = setup.parallel_dims.ranks
        location = config.save_folder
        if not location:
            location = ranks.on_rank_zero(lambda: cleanup.enter_context(tempfile.TemporaryDirectory()))

        outcome = _run_attempt(setup, location, stop, watchdog, make_callbacks(), follows=None)
        while isinstance(outcome, Rollback):
            free_closed_attempts()
            outcome = _run_attempt(setup, location, stop, watchdog, make_callbacks(), follows=outcome.attempt)
        ranks.all_gather(None)  # a barrier: the first rank to exit starts the launcher's countdown to killing the rest
        return outcome


def _run_attempt(
    setup: Setup,
    location: str,
    stop: StopRequest,
    watchdog: Watchdog,
    callbacks: Sequence[Callback],
    follows: int | None,
) -> int | Rollback:
    """Train until the run ends, is stopped or diverges. Returns the exit code, or the rollback that is to follow.

    After a rollback, `follows` is the number of the attempt that diverged.
    """
    deadline = math.inf
    if setup.config.time_limit:
        deadline = job_start_time() + seconds(setup.config.time_limit)

    def end_startup() -> None:
        stop.in_startup = False

    attempt: Attempt  # assigned below, before any of these conditions is called
    stop_conditions = {
        SAVE_FAILED: lambda: attempt.saver.error is not None,
        SIGNAL: lambda: stop.requested_at is not None,
        TIME_LIMIT: lambda: time.time() >= deadline,
    }
    stop_coordinator = StopCoordinator(setup.parallel_dims.ranks, stop_conditions, end_startup)
    attempt = start_attempt(setup, location, [*callbacks, watchdog, stop_coordinator], follows=follows)

    with contextlib.closing(attempt):
        if attempt.has_nothing_to_do:
            attempt.saver.finish(attempt.folder.store_timeout)
            complete_finished_run(attempt)
            log.info(
                f"The run in {location} has already finished, at step {attempt.step}. Raise max_duration to go on."
            )
            return 0

        if follows is None:
            log_summary(attempt.setup, attempt.model.net, attempt.trainer.state.optimizers[0])
        stop_reason = None
        try:
            attempt.fit()
        except Diverged as divergence:
            watchdog.relax()
            return _record_rollback(attempt, divergence, stop)
        except TrainingStopped as stopped:
            stop_reason = stopped.reason
        end_startup()
        watchdog.relax()  # the last save may take longer than a step
        return _save_and_finish(attempt, stop_reason, stop)


def _save_and_finish(attempt: Attempt, stop_reason: str | None, stop: StopRequest) -> int:
    """Store the last checkpoint and the report, and return the exit code. `stop_reason` is None at the run's end."""
    if stop_reason == SIGNAL:
        # The request may have gone to one rank only. The checkpoint needs them all, so all keep its deadline.
        stop.request(min(attempt.folder.ranks.all_gather(stop.grace_left())))
    if stop_reason != SAVE_FAILED:
        attempt.save_last()
    upload_timeout = attempt.folder.store_timeout
    grace_left = math.inf
    if stop_reason == SIGNAL:
        upload_timeout = min(upload_timeout, stop.time_left())
        grace_left = stop.grace_left()
    outage = attempt.saver.finish(upload_timeout, grace_left)
    metrics_failure = finish_outputs(attempt, stop, store_is_up=outage is None)

    if outage is not None:
        problem = f"Step {attempt.step} is saved in {attempt.folder.disk.url}, but not in the store: {outage}"
        if stop_reason is None:
            raise Unavailable(f"{problem} Run the same command on the same machines to upload it.")
        log.warning(problem)
    if metrics_failure is not None:
        problem = f"Step {attempt.step} is stored, but metrics.jsonl is not up to date ({metrics_failure})."
        if stop_reason is None:
            raise Unavailable(f"{problem} Run the same command to complete it.")
        log.warning(f"{problem} No metrics are lost, and the next job to end completes it.")

    save_folder = attempt.setup.config.save_folder
    if stop_reason is None:
        where = f" The run is in {save_folder}." if save_folder else ""
        log.info(f"Finished at step {attempt.step}.{where}")
        return 0
    ending = ", which is saved. Run the same command to go on." if save_folder else "."
    log.info(f"Stopped by {stop_reason} after step {attempt.step}{ending}")
    return EXIT_STOPPED


def _record_rollback(attempt: Attempt, divergence: Diverged, stop: StopRequest) -> Rollback:
    """Record which steps to undo and which batches to skip, for the next attempt. After too many, end the run."""
    nan_guard = attempt.setup.config.callbacks.nan_guard
    folder = attempt.folder
    attempt.saver.finish(0)  # what is not yet uploaded stays on disk, where the next attempt finds it
    if nan_guard is None or len(folder.rollbacks) >= nan_guard.max_rollbacks:
        finish_outputs(attempt, stop)
        raise RunError(
            f"Giving up at step {divergence.noticed_step}, after {len(folder.rollbacks)} rollbacks: "
            f"{divergence.reason}. Lower optimizer.lr, check the data, or raise callbacks.nan_guard.max_rollbacks or "
            "extra_batches, and run again."
        )
    onset_step = divergence.onset_step
    rollback = Rollback(
        folder.attempt, onset_step, divergence.noticed_step, divergence.skipped_range, divergence.reason
    )
    folder.record_rollback(rollback)
    num_batches = divergence.noticed_step - onset_step + 1 + nan_guard.extra_batches
    log.warning(
        f"Rolling back to before step {onset_step}, and leaving out {num_batches} batches: {divergence.reason}."
    )
    return rollback
