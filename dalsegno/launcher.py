"""Start this node's ranks, pass signals on, and end them together."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

from dalsegno.signals import GRACE_VARIABLE, STOP_SIGNALS
from llm.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_UNAVAILABLE, UserError

_AFTER_FAILURE = 8.0  # seconds for the other ranks to report and exit by themselves


@dataclass(frozen=True)
class LaunchConfig:
    ranks: int  # on this node
    nodes: int = 1
    node_rank: int = 0
    address: str | None = None
    port: int | None = None

    def environments(self) -> list[dict[str, str]]:
        if self.nodes > 1 and not (self.address and self.port):
            raise UserError("Several nodes need --master-addr and --master-port, the same on each.")
        if self.node_rank >= self.nodes:
            raise UserError(f"--node-rank counts from 0, so {self.node_rank} is too high for --nodes {self.nodes}.")
        shared = {"MASTER_ADDR": self.address or "127.0.0.1", "MASTER_PORT": self.port or free_port()}
        shared |= {"WORLD_SIZE": self.nodes * self.ranks, "LOCAL_WORLD_SIZE": self.ranks, "NODE_RANK": self.node_rank}
        own = [{"RANK": self.node_rank * self.ranks + local, "LOCAL_RANK": local} for local in range(self.ranks)]
        return [{key: str(value) for key, value in (shared | rank).items()} for rank in own]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def visible_gpus() -> int:
    """Without importing torch, which takes seconds."""
    if (listed := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    if shutil.which("nvidia-smi") is None:
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def launch(arguments: Sequence[str], placement: LaunchConfig, grace: float, module: str = "dalsegno.rank") -> int:
    signals: list[float] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: signals.append(time.monotonic()))
    with contextlib.ExitStack() as stack:
        logs = [None, *(stack.enter_context(tempfile.TemporaryFile("w+")) for _ in range(1, placement.ranks))]
        # The ranks inherit the blocked signals, so that none arrives before they listen.
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        ranks = [
            subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                env=os.environ | environment | {GRACE_VARIABLE: str(grace)},
                stdout=log,
                stderr=log,
            )
            for environment, log in zip(placement.environments(), logs, strict=True)
        ]
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        return _supervise(ranks, logs, signals, grace, placement.node_rank * placement.ranks)


def _supervise(
    ranks: list[subprocess.Popen], logs: Sequence[IO[str] | None], signals: list[float], grace: float, first_rank: int
) -> int:
    ended: dict[int, int] = {}  # in the order of their ending
    deadline, asked = float("inf"), False
    while len(ended) < len(ranks) and time.monotonic() < deadline:
        time.sleep(0.05)
        for index, rank in enumerate(ranks):
            if index not in ended and (code := rank.poll()) is not None:
                ended[index] = code
                if code not in (0, EXIT_STOPPED):
                    deadline = min(deadline, time.monotonic() + _AFTER_FAILURE)
        if not asked and (signals or EXIT_STOPPED in ended.values()):
            asked, deadline = True, min(deadline, time.monotonic() + grace)
            for rank in ranks:
                rank.terminate()
    for rank in ranks:
        rank.kill()
        rank.wait()

    failures = [(index, code) for index, code in ended.items() if code not in (0, EXIT_STOPPED)]
    if not failures:
        if len(ended) < len(ranks):
            print(f"The grace of {grace:g} s ran out. The run resumes from its last whole checkpoint.", file=sys.stderr)
        return EXIT_STOPPED if len(ended) < len(ranks) or EXIT_STOPPED in ended.values() else 0
    # The cause is a rank that was killed, or else one that failed by itself and not by losing touch with another.
    index, code = min(failures, key=lambda failure: (failure[1] > 0, failure[1] == EXIT_UNAVAILABLE))
    if code < 0:
        hint = " (often for lack of memory)" if -code == signal.SIGKILL else ""
        print(f"Error: rank {first_rank + index} was killed by {signal.Signals(-code).name}{hint}.", file=sys.stderr)
    if (log := logs[index]) is not None:
        log.seek(0)
        output = log.read()[-6000:].strip()
        # An error that the ranks agreed on has been shown by the first of them.
        if output and (code != ended.get(0) or "Traceback" in output):
            print(f"Rank {first_rank + index} said:\n{output}", file=sys.stderr)
    return code if code > 0 else EXIT_FAILED
