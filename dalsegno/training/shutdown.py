"""What is left to do after a run's last save: the HTML report, and the loggers' last uploads."""

import logging
import threading
import time
from collections.abc import Callable

from callbacks.background_logger import BackgroundLogger
from dalsegno.report.page import REPORT, render
from dalsegno.report.runs import describe_run
from dalsegno.training.attempt import Attempt
from dalsegno.training.signals import StopRequest
from llm.checkpoint.folder import RunFolder

log = logging.getLogger("dalsegno")

# In seconds. Both count from the same moment, since the loggers work while the report is written.
REPORT_WAIT = 300.0
LOGGER_WAIT = 60.0


def finish_report_and_loggers(attempt: Attempt, stop: StopRequest, write_report: bool = True) -> None:
    """Write the report, and wait for the loggers. After a stop signal, neither outlasts the grace period."""
    started = time.monotonic()
    folder = attempt.folder
    trainer = attempt.trainer

    def may_wait(timeout: float) -> bool:
        if time.monotonic() - started >= timeout:
            return False
        return stop.requested_at is None or stop.time_left() > 0

    loggers = [logger for logger in trainer.logger.destinations if isinstance(logger, BackgroundLogger)]
    for logger in loggers:
        logger.close(trainer.state, trainer.logger)
    if write_report and folder.ranks.rank == 0 and attempt.setup.config.save_folder:
        failure = _write_report(folder, lambda: may_wait(REPORT_WAIT))
        if failure is not None:
            log.warning(f"{REPORT} is not written ({failure}). `dalsegno report {folder.store.url}` writes it.")
    for logger in loggers:
        logger.wait(lambda: may_wait(LOGGER_WAIT))


def _write_report(folder: RunFolder, may_wait: Callable[[], bool]) -> str | None:
    """Write the report in a thread that can be abandoned. Returns the reason if it is not written."""
    failure: str | None = "there was no time"

    def write() -> None:
        nonlocal failure
        try:
            page = render([describe_run(folder.store, folder.disk)])
            folder.publish(
                lambda: folder.store.write(REPORT, page),
                repair=lambda: folder.store.write(REPORT, render([describe_run(folder.store)])),
            )
            failure = None
        except Exception as error:
            failure = str(error).rstrip(".") or type(error).__name__

    if may_wait():
        thread = threading.Thread(target=write, name="report", daemon=True)
        thread.start()
        while thread.is_alive() and may_wait():
            thread.join(0.05)
    return failure
