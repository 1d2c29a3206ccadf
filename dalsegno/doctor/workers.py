"""Run checks in child processes, so that one that hangs in a driver or crashes can be ended and reported."""

import contextlib
import multiprocessing
import os
import pkgutil
import re
import signal
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from dalsegno import messages
from dalsegno.config.run import RunConfig
from dalsegno.doctor.check import Check, Failure, Outcome, Skipped
from llm.errors import RunError, from_os_error

_IMPORT_TIMEOUT = 180.0  # seconds; torch can take minutes to import from a cold network file system
_PROCESSES: Any = multiprocessing.get_context("spawn")


class Worker:
    """Runs its checks in order, in one child process. After a crash or a time-out, a new process takes the rest."""

    def __init__(self, checks: Sequence[Check], config: RunConfig, environment: Mapping[str, str]) -> None:
        self.checks = checks
        self.config = config
        self.environment = environment
        self.outcomes: list[Outcome] = []
        self._process: Any = None

    @property
    def done(self) -> bool:
        return len(self.outcomes) == len(self.checks)

    def advance(self, log: Path) -> None:
        """Get the outcome of the next check. The child's output goes to `log`."""
        check = self.checks[len(self.outcomes)]
        failed = [outcome.name for outcome in self.outcomes if not outcome.ok and outcome.name in check.needs]
        if failed:
            detail = f"Not run, because the {failed[0]} check failed."
            self.outcomes.append(Outcome(check.name, ok=True, skipped=True, detail=detail))
            return
        if self._process is None:
            self._start(log)
        started = time.monotonic()
        imported = False
        try:
            self._pipe.send(check)
            self._receive(max(_IMPORT_TIMEOUT, check.timeout))
            imported = True
            started = time.monotonic()
            outcome = self._receive(check.timeout)
        except (TimeoutError, EOFError, ConnectionError) as error:
            seconds = time.monotonic() - started
            if not isinstance(error, TimeoutError):
                detail = self._describe_crash(log)
                cure = check.cure
            elif imported:
                detail = f"Timed out after {seconds:.0f} s."
                cure = f"{check.cure} If the machine is only slow, raise --timeout."
            else:
                detail = f"Its imports timed out after {seconds:.0f} s."
                cure = "The machine is overloaded, or the environment is on a slow disk. Run again, or raise --timeout."
            self.stop()
            outcome = Outcome(check.name, ok=False, skipped=False, detail=detail, cure=cure, seconds=seconds)
        self.outcomes.append(outcome)

    def stop(self) -> None:
        """Kill the child, and the compilers that it has started."""
        process = self._process
        self._process = None
        if process is None or not process.is_alive():
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.join(5)  # a process that is stuck inside a driver may never end

    def _start(self, log: Path) -> None:
        self._pipe, far_end = _PROCESSES.Pipe()
        environment = {**os.environ, **self.environment}
        process = _PROCESSES.Process(target=_serve, args=(far_end, self.config, environment, log))
        with _without_working_directory_on_path():
            process.start()
        far_end.close()
        self._process = process

    def _receive(self, timeout: float) -> Any:
        deadline = time.monotonic() + timeout
        # The child's own children may keep the pipe open after it has died.
        while not self._pipe.poll(0.1):
            if self._process is None or not self._process.is_alive():
                if not self._pipe.poll():
                    raise EOFError
            elif time.monotonic() > deadline:
                raise TimeoutError
        return self._pipe.recv()

    def _describe_crash(self, log: Path) -> str:
        self._process.join(5)
        code = self._process.exitcode
        ending = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"exited with code {code}"
        output = log.read_text(errors="replace").strip() if log.exists() else ""
        if not output:
            return f"Its process {ending}."
        return f"Its process {ending}, after printing: {output.splitlines()[-1][:300]}"


def run_workers(workers: Sequence[Worker]) -> None:
    """Run all the workers at once, until each has an outcome for each of its checks."""
    interrupted = threading.Event()

    def finish(worker: Worker, log: Path) -> None:
        while not worker.done and not interrupted.is_set():
            worker.advance(log)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(workers)) as threads:
        try:
            logs = [Path(folder, f"{index}.log") for index in range(len(workers))]
            list(threads.map(finish, workers, logs))
        finally:
            # Not before all are done: a rank that left early would break the others' collectives.
            interrupted.set()
            for worker in workers:
                worker.stop()


def run_check(check: Check, config: RunConfig) -> Outcome:
    """Run one check in this process."""
    started = time.monotonic()
    cure = None
    skipped = False
    try:
        detail = pkgutil.resolve_name(check.function)(config)
    except Skipped as reason:
        detail = str(reason)
        skipped = True
    except Exception as error:  # Drivers, compilers and libraries raise errors of every type.
        detail, cure = _cause_and_cure(error, check.cure)
    seconds = time.monotonic() - started
    return Outcome(check.name, ok=cure is None, skipped=skipped, detail=detail, cure=cure, seconds=seconds)


def _cause_and_cure(error: Exception, general_cure: str) -> tuple[str, str]:
    if isinstance(error, Failure):
        return error.cause, error.cure
    if isinstance(error, OSError):
        return str(from_os_error(error)), general_cure
    if isinstance(error, RunError):
        # The project's errors give the cause in their first sentence, and the cure after it.
        cause, *rest = re.split(r"(?<=\.) (?=[A-Z])", str(error), maxsplit=1)
        return cause, rest[0] if rest else general_cure
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A compiler's message begins with its long command line.
    error_lines = [line for line in lines if "error:" in line] or lines
    return f"{type(error).__name__}: {' '.join(error_lines[:3])[:500]}", general_cure


@contextlib.contextmanager
def _without_working_directory_on_path() -> Iterator[None]:
    """A spawned process starts as `python -c`, which would import a `pickle.py` from a folder that someone sent."""
    was_set = bool(os.environ.get("PYTHONSAFEPATH"))
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        yield
    finally:
        if not was_set:
            del os.environ["PYTHONSAFEPATH"]


def _serve(pipe: Connection, config: RunConfig, environment: Mapping[str, str], log: Path) -> None:
    """The child: for each check that arrives, report when its imports are done, and then its outcome."""
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends it
    # Back to the default, as in a run. Under "spawn", a lock that a library makes is reported as leaked on a kill.
    multiprocessing.set_start_method(None, force=True)
    messages.configure_logging(quiet=True)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    while True:
        check = pipe.recv()
        with contextlib.suppress(Exception):  # `run_check` meets the same error, and reports it
            pkgutil.resolve_name(check.function)
        pipe.send(None)
        pipe.send(run_check(check, config))


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
