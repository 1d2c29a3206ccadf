"""The launcher behind `dalsegno train`: it starts this node's ranks, forwards stop signals, and ends them together."""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from dalsegno.training.signals import GRACE_VARIABLE, STOP_SIGNALS
from llm.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_UNAVAILABLE, UserError

_WAIT_AFTER_FAILURE = 8.0  # seconds for the other ranks to report and exit by themselves
_OUTPUT_TAIL = 6000  # characters of a failed rank's output that are shown


@dataclass(frozen=True)
class LaunchConfig:
    """The size of the job, this node's place in it, and the address at which the ranks meet."""

    ranks: int  # on each node
    nodes: int = 1
    node_rank: int = 0
    address: str | None = None
    port: int | None = None

    def environments(self) -> list[dict[str, str]]:
        """For each rank of this node, the environment variables that torch.distributed and Composer read."""
        if self.nodes > 1 and not (self.address and self.port):
            raise UserError("Several nodes need --master-addr and --master-port, the same on each.")
        if self.node_rank >= self.nodes:
            raise UserError(f"--node-rank counts from 0, so {self.node_rank} is too high for --nodes {self.nodes}.")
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


def launch(arguments: Sequence[str], config: LaunchConfig, grace: float, module: str = "dalsegno.launch.rank") -> int:
    """Run `module` once for each rank of this node, and return the job's exit code.

    After a stop signal, the ranks have `grace` seconds to save and exit before they are killed.
    """
    received_signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _frame: received_signals.append(received))
    command = [sys.executable, "-P", "-m", module, *arguments]
    with contextlib.ExitStack() as stack:
        ranks: list[_RankProcess] = []
        # The ranks inherit the blocked signals, so that none arrives before they listen.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        for local_rank, variables in enumerate(config.environments()):
            log = None if local_rank == 0 else stack.enter_context(tempfile.TemporaryFile("w+"))
            environment = os.environ | variables | {GRACE_VARIABLE: str(grace)}
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            ranks.append(_RankProcess(int(variables["RANK"]), process, log))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

        exit_codes = _wait_for_ranks(ranks, received_signals, grace)
        for rank in ranks:
            rank.process.kill()
            rank.process.wait()
        return _report_outcome(ranks, exit_codes, grace)


def _is_failure(exit_code: int) -> bool:
    return exit_code not in (0, EXIT_STOPPED)


def _wait_for_ranks(ranks: list[_RankProcess], received_signals: list[int], grace: float) -> dict[_RankProcess, int]:
    """Wait until all ranks have exited or their time is up. Returns the exit codes so far, in order of exit."""
    exit_codes: dict[_RankProcess, int] = {}
    deadline = math.inf
    stop_forwarded = False
    while len(exit_codes) < len(ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
        for rank in ranks:
            code = rank.process.poll()
            if code is None or rank in exit_codes:
                continue
            exit_codes[rank] = code
            if _is_failure(code):
                deadline = min(deadline, time.monotonic() + _WAIT_AFTER_FAILURE)
        if not stop_forwarded and (received_signals or EXIT_STOPPED in exit_codes.values()):
            stop_forwarded = True
            deadline = min(deadline, time.monotonic() + grace)
            for rank in ranks:
                rank.process.terminate()
    return exit_codes


def _report_outcome(ranks: list[_RankProcess], exit_codes: dict[_RankProcess, int], grace: float) -> int:
    """Print what the user has not yet seen of why the job ended, and return its exit code."""
    failed = [rank for rank, code in exit_codes.items() if _is_failure(code)]
    if failed:
        cause = min(failed, key=lambda rank: _blame_order(exit_codes[rank]))
        code = exit_codes[cause]
        _print_failure(cause, code, first_rank_code=exit_codes.get(ranks[0]))
        return code if code > 0 else EXIT_FAILED
    if len(exit_codes) < len(ranks):
        print(
            f"The grace period of {grace:g} s ran out. The run resumes from its last complete checkpoint.",
            file=sys.stderr,
        )
        return EXIT_STOPPED
    return EXIT_STOPPED if EXIT_STOPPED in exit_codes.values() else 0


def _blame_order(exit_code: int) -> int:
    """Among failed ranks, the one with the lowest order is the likely cause."""
    if exit_code < 0:  # killed by a signal
        return 0
    if exit_code != EXIT_UNAVAILABLE:  # failed by itself
        return 1
    return 2  # may only have lost its connection to another rank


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
