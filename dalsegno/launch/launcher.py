"""The launcher behind `dalsegno train`: it starts this node's ranks, forwards stop signals, and ends them together."""

import contextlib
import enum
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

from dalsegno.launch.notes import NOTES_VARIABLE, read_note
from dalsegno.launch.restarts import Outcome, blame_order
from dalsegno.launch.spare import Spare
from dalsegno.training.signals import GRACE_VARIABLE, RANK_START_TIME_VARIABLE, STOP_SIGNALS
from llm.errors import EXIT_STOPPED, EXIT_UNAVAILABLE, Unavailable, UserError

RANK_MODULE = "dalsegno.launch.rank"
DEFAULT_GRACE = 300.0  # seconds
_WAIT_AFTER_FAILURE = 8.0  # seconds for the other ranks to report and exit by themselves
_WAIT_AFTER_LOSS = 1.0  # the same, where the cause is known and they have nothing to add
_WAIT_AFTER_KILL = 120.0  # seconds; freeing a large rank's memory takes a while
_POLL_INTERVAL = 0.05  # seconds
_OUTPUT_TAIL = 6000  # characters of a failed rank's output that are shown


@dataclass(frozen=True)
class LaunchConfig:
    """The size of the job, this node's place in it, and the address at which the ranks meet."""

    ranks: int  # on each node
    nodes: int = 1
    node_rank: int = 0
    address: str | None = None
    port: int | None = None

    def check(self) -> None:
        if self.nodes > 1 and not (self.address and self.port):
            raise UserError("Several nodes need --master-addr and --master-port, the same on each.")
        if self.node_rank >= self.nodes:
            raise UserError(f"--node-rank counts from 0, so {self.node_rank} is too high for --nodes {self.nodes}.")

    def environments(self) -> list[dict[str, str]]:
        """For each rank of this node, the environment variables that torch.distributed and Composer read."""
        self.check()
        shared = {
            "MASTER_ADDR": self.address or "127.0.0.1",
            "MASTER_PORT": str(self.port or free_port()),
            "WORLD_SIZE": str(self.nodes * self.ranks),
            "LOCAL_WORLD_SIZE": str(self.ranks),
            "NODE_RANK": str(self.node_rank),
        }
        first_rank = self.node_rank * self.ranks
        return [
            shared | {"RANK": str(first_rank + local_rank), "LOCAL_RANK": str(local_rank)}
            for local_rank in range(self.ranks)
        ]


@dataclass(frozen=True)
class _RankProcess:
    """A rank that the launcher has started."""

    rank: int
    process: subprocess.Popen
    log: IO[str] | None  # its captured output; None for the node's first rank, which prints to the terminal


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Order(enum.Enum):
    """What to do with this node's ranks because of another node."""

    STOP = enum.auto()  # let them save and exit
    STOP_FOR_NEW_NODE = enum.auto()
    ABORT = enum.auto()  # kill them: they cannot save without the others


def launch(arguments: Sequence[str], config: LaunchConfig, grace: float, module: str = RANK_MODULE) -> int:
    """Run `module` once for each rank of this node, and return the job's exit code."""
    return Launcher(module, arguments, grace).run(config).exit_code


class Launcher:
    """Runs `python -m module` for each rank of this node. It listens for stop signals from the moment it is made.

    After a stop signal, the ranks have `grace` seconds to save and exit before they are killed. A rank that has been
    frozen by SIGSTOP for `frozen_timeout` seconds is killed, since its own watchdog is frozen with it.

    Once the ranks have trained for `spares_after` seconds, a spare process is started for each, which the next call of
    `run` uses. Call `close` to end them.
    """

    def __init__(
        self,
        module: str,
        arguments: Sequence[str],
        grace: float,
        frozen_timeout: float = math.inf,
        spares_after: float = math.inf,
    ) -> None:
        self.command = [sys.executable, "-P", "-m", module, *arguments]
        self.spares_after = spares_after
        self._program = [module, *arguments]
        self._spares: dict[int, Spare] = {}  # by local rank
        self.grace = grace
        self.frozen_timeout = frozen_timeout
        self.stop_deadline = math.inf  # by time.monotonic()
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)

    @property
    def was_signalled(self) -> bool:
        return self.stop_deadline < math.inf

    def _on_signal(self, _number: int, _frame: object) -> None:
        self.stop_deadline = min(self.stop_deadline, time.monotonic() + self.grace)

    def run(self, config: LaunchConfig, next_order: Callable[[], Order | None] = lambda: None) -> Outcome:
        """Start the ranks, and return when all have ended. `next_order` is polled meanwhile."""
        with contextlib.ExitStack() as stack:
            notes_folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dalsegno-")))
            ranks = self._start(config, notes_folder)
            for rank in ranks:
                if rank.log is not None:
                    stack.callback(rank.log.close)
            exit_codes, orders = self._wait(ranks, next_order, self._spare_starter(config, notes_folder))
            _kill(ranks)

            cause, code = _report_ending(ranks, exit_codes, Order.ABORT in orders, self.grace)
            notes = [read_note(notes_folder, local_rank) for local_rank in range(len(ranks))]
            cause_note = notes[ranks.index(cause)]
            return Outcome(
                code,
                step=cause_note.step,
                is_final=cause_note.is_final and cause_note.code == code,
                node_is_leaving=self.was_signalled or any(note.node_is_leaving for note in notes),
                stopped_for_new_node=Order.STOP_FOR_NEW_NODE in orders,
            )

    def close(self) -> None:
        """End the spare processes."""
        while self._spares:
            _, spare = self._spares.popitem()
            spare.close()

    def _start(self, config: LaunchConfig, notes_folder: Path) -> list[_RankProcess]:
        ranks = []
        shared_variables = {GRACE_VARIABLE: str(self.grace), NOTES_VARIABLE: str(notes_folder)}
        for local_rank, own_variables in enumerate(config.environments()):
            variables = own_variables | shared_variables
            rank = int(variables["RANK"])
            spare = self._spares.pop(local_rank, None)
            if spare is not None and spare.activate(variables | {RANK_START_TIME_VARIABLE: str(time.time())}):
                ranks.append(_RankProcess(rank, spare.process, spare.log))
                continue
            log = _new_log(local_rank)
            with _stop_signals_blocked():
                process = subprocess.Popen(self.command, env=os.environ | variables, stdout=log, stderr=log)
            ranks.append(_RankProcess(rank, process, log))
        return ranks

    def _spare_starter(self, config: LaunchConfig, notes_folder: Path) -> Callable[[], None]:
        """A function to poll, which starts the spares when it is time. Any earlier, they would slow the start-up."""
        training_since = None

        def start_if_due() -> None:
            nonlocal training_since
            if self._spares or self.spares_after == math.inf:
                return
            if training_since is None and _has_begun_a_step(notes_folder):
                training_since = time.monotonic()
            if training_since is None or time.monotonic() - training_since < self.spares_after:
                return
            with _stop_signals_blocked():
                for local_rank, variables in enumerate(config.environments()):
                    self._spares[local_rank] = Spare(self._program, variables, _new_log(local_rank))

        return start_if_due

    def _wait(
        self, ranks: list[_RankProcess], next_order: Callable[[], Order | None], while_training: Callable[[], None]
    ) -> tuple[dict[_RankProcess, int], set[Order]]:
        """Wait until all ranks have exited or their time is up.

        Returns the exit codes so far, in order of exit, and the orders that came.
        """
        exit_codes: dict[_RankProcess, int] = {}
        orders: set[Order] = set()
        seconds_frozen = dict.fromkeys(ranks, 0.0)
        deadline = math.inf
        stop_forwarded = False
        while len(exit_codes) < len(ranks) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL)
            for rank in ranks:
                if rank in exit_codes:
                    continue
                code = rank.process.poll()
                if code is None:
                    seconds_frozen[rank] = seconds_frozen[rank] + _POLL_INTERVAL if _is_frozen(rank) else 0.0
                    if seconds_frozen[rank] <= self.frozen_timeout:
                        continue
                    print(f"Error: rank {rank.rank} has been frozen for longer than step_timeout.", file=sys.stderr)
                    code = EXIT_UNAVAILABLE
                exit_codes[rank] = code
                if _is_failure(code):
                    deadline = min(deadline, time.monotonic() + (_WAIT_AFTER_LOSS if code < 0 else _WAIT_AFTER_FAILURE))

            if (order := next_order()) is not None:
                orders.add(order)
            if order is Order.ABORT:
                deadline = min(deadline, time.monotonic() + _WAIT_AFTER_LOSS)
            elif not stop_forwarded and (self.was_signalled or order or EXIT_STOPPED in exit_codes.values()):
                stop_forwarded = True
                deadline = min(deadline, time.monotonic() + self.grace)
                for rank in ranks:
                    rank.process.terminate()
            if deadline == math.inf and not exit_codes:
                while_training()
        return exit_codes, orders


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """A process that is started meanwhile inherits the blocked signals, so that none arrives before it listens."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)


def _new_log(local_rank: int) -> IO[str] | None:
    return None if local_rank == 0 else tempfile.TemporaryFile("w+", errors="replace")


def _has_begun_a_step(notes_folder: Path) -> bool:
    try:
        return read_note(notes_folder, 0).step is not None
    except (ValueError, TypeError):  # read while the rank was rewriting it
        return False


def _is_failure(exit_code: int) -> bool:
    return exit_code not in (0, EXIT_STOPPED)


def _kill(ranks: list[_RankProcess]) -> None:
    """A rank that is stuck in a driver does not die. The launcher then exits, so that its node counts as lost."""
    for rank in ranks:
        rank.process.kill()
    for rank in ranks:
        try:
            rank.process.wait(_WAIT_AFTER_KILL)
        except subprocess.TimeoutExpired:
            raise Unavailable(
                f"Rank {rank.rank} is still there {_WAIT_AFTER_KILL:g} s after SIGKILL. It may be stuck in a GPU's "
                "driver or in a file system. Restart or replace this machine."
            ) from None


def _is_frozen(rank: _RankProcess) -> bool:
    return psutil.Process(rank.process.pid).status() == psutil.STATUS_STOPPED


def _report_ending(
    ranks: list[_RankProcess], exit_codes: dict[_RankProcess, int], aborted: bool, grace: float
) -> tuple[_RankProcess, int]:
    """Print what the user has not yet seen of why the ranks ended. Returns the rank that explains it, and its code."""
    failed = [rank for rank, code in exit_codes.items() if _is_failure(code)]
    if failed:
        cause = min(failed, key=lambda rank: blame_order(exit_codes[rank]))
        _print_failure(cause, exit_codes[cause], first_rank_code=exit_codes.get(ranks[0]))
        return cause, exit_codes[cause]
    if len(exit_codes) == len(ranks):
        return ranks[0], EXIT_STOPPED if EXIT_STOPPED in exit_codes.values() else 0
    if aborted:
        return ranks[0], EXIT_UNAVAILABLE
    print(
        f"The grace period of {grace:g} s ran out. The run resumes from its last complete checkpoint.", file=sys.stderr
    )
    return ranks[0], EXIT_STOPPED


def _print_failure(failed: _RankProcess, code: int, first_rank_code: int | None) -> None:
    if code < 0:
        killer = signal.Signals(-code)
        hint = " (often for lack of memory)" if killer == signal.SIGKILL else ""
        print(f"Error: rank {failed.rank} was killed by {killer.name}{hint}.", file=sys.stderr)
    if failed.log is None:
        return
    failed.log.seek(0)
    output = failed.log.read()[-_OUTPUT_TAIL:].strip()
    # An error that all ranks raised together has been printed by the first of them.
    already_shown = code == first_rank_code and "Traceback" not in output
    if output and not already_shown:
        print(f"Rank {failed.rank} said:\n{output}", file=sys.stderr)
