"""What is left to do after a run's last save: the whole `metrics.jsonl`, the report, and the loggers' last uploads."""

import json
import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path

from callbacks.background_logger import BackgroundLogger
from dalsegno.report.page import REPORT, render
from dalsegno.report.runs import describe_run
from dalsegno.training.attempt import Attempt
from dalsegno.training.signals import StopRequest
from llm.checkpoint.folder import RunFolder, Superseded
from llm.checkpoint.metric_history import METRICS_FILE, MetricHistory, newest_history, read_last_lines
from llm.checkpoint.superseded import copy_until_current
from llm.stores import Store, retry

log = logging.getLogger("dalsegno")

# In seconds. Both count from the same moment, since the loggers work while the report is written.
REPORT_WAIT = 300.0
LOGGER_WAIT = 60.0
_EXIT_MARGIN = 2.0  # seconds before the end of the grace period at which the upload of metrics.jsonl is given up


def finish_outputs(attempt: Attempt, stop: StopRequest, store_is_up: bool = True) -> str | None:
    """Complete `metrics.jsonl`, write the report, and wait for the loggers. None outlasts a stop's grace period.

    Call on all ranks. Returns the reason if `metrics.jsonl` could not be completed.
    """
    return attempt.folder.ranks.on_rank_zero(lambda: _finish_outputs(attempt, stop, store_is_up))


def _finish_outputs(attempt: Attempt, stop: StopRequest, store_is_up: bool) -> str | None:
    folder = attempt.folder
    trainer = attempt.trainer
    loggers = [logger for logger in trainer.logger.destinations if isinstance(logger, BackgroundLogger)]
    for logger in loggers:
        logger.close(trainer.state, trainer.logger)

    def may_upload() -> bool:
        return stop.requested_at is None or stop.grace_left() > _EXIT_MARGIN

    may_write = store_is_up and attempt.setup.config.save_folder is not None
    metrics_failure = None
    if may_write and folder.remote:
        metrics_failure = _try_in_thread(lambda: upload_metrics(attempt), may_upload)
    started = time.monotonic()

    def may_wait(timeout: float) -> bool:
        if time.monotonic() - started >= timeout:
            return False
        return stop.requested_at is None or stop.time_left() > 0

    if may_write:
        failure = metrics_failure or _try_in_thread(lambda: _write_report(folder), lambda: may_wait(REPORT_WAIT))
        if failure is not None:
            log.warning(f"{REPORT} is not written ({failure}). `dalsegno report {folder.store.url}` writes it.")
    for logger in loggers:
        logger.wait(lambda: may_wait(LOGGER_WAIT))
    return metrics_failure


def upload_metrics(attempt: Attempt) -> None:
    """On rank 0, after the last save: put the whole `metrics.jsonl` in an object store, which cannot append to it."""
    folder = attempt.folder
    assert attempt.metric_log is not None
    history = attempt.metric_log.snapshot()()

    def upload() -> None:
        folder.publish(lambda: _upload_history(folder, history), repair=lambda: _upload_newest_history(folder))

    retry(upload, folder.store_timeout)


def complete_finished_run(attempt: Attempt) -> None:
    """Write `metrics.jsonl` and the report of a finished run whose last job did not get that far. Call on all ranks."""
    folder = attempt.folder

    def write_both() -> None:
        _upload_newest_history(folder)
        _rewrite_report(folder.store)

    def complete() -> None:
        if not _ends_as(folder.store, attempt.start.metrics):
            copy_until_current(folder.store, write_both)

    if attempt.starts_at_planned_end:
        folder.ranks.on_rank_zero(lambda: retry(complete, folder.store_timeout))


def _ends_as(store: Store, history: MetricHistory) -> bool:
    """Whether the last line of `metrics.jsonl` has all that the history's last line has."""
    lines = read_last_lines(store)
    try:
        stored = json.loads(lines[-1]) if lines else {}
    except ValueError:
        return False
    expected = json.loads(history.last_lines()[-1])
    return all(key in stored and stored[key] == value for key, value in expected.items())


def _whole_metrics_path(folder: RunFolder) -> Path:
    """Where this node has the run's whole `metrics.jsonl`, once `_upload_history` has put it together."""
    return folder.disk.local_path(f"whole-{METRICS_FILE}" if folder.remote else METRICS_FILE)


def _upload_history(folder: RunFolder, history: MetricHistory) -> None:
    path = _whole_metrics_path(folder)
    history.write_to(path)
    if folder.remote:
        folder.store.upload(METRICS_FILE, path)


def _upload_newest_history(folder: RunFolder) -> None:
    history = newest_history(folder.store)
    if history is not None:
        _upload_history(folder, history)


def _write_report(folder: RunFolder) -> None:
    page = render([describe_run(folder.store, _whole_metrics_path(folder))])
    folder.publish(lambda: folder.store.write(REPORT, page), repair=lambda: _rewrite_report(folder.store))


def _rewrite_report(store: Store) -> None:
    store.write(REPORT, render([describe_run(store)]))


def _try_in_thread(work: Callable[[], None], may_wait: Callable[[], bool]) -> str | None:
    """Call `work` in a thread that can be abandoned. Returns the reason if it fails or does not finish."""
    failure: str | None = "there was no time"
    superseded: Superseded | None = None

    def run() -> None:
        nonlocal failure, superseded
        try:
            work()
            failure = None
        except Superseded as error:
            superseded = error
        except Exception as error:
            failure = str(error).rstrip(".") or type(error).__name__

    if may_wait():
        thread = threading.Thread(target=run, name="shutdown", daemon=True)
        thread.start()
        while thread.is_alive() and may_wait():
            thread.join(0.05)
    if superseded is not None:
        raise superseded
    return failure
