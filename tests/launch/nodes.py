"""Simulated nodes: each is a launcher, forked from the tests' fork server, in a process group with its ranks."""

import contextlib
import json
import math
import os
import signal
import socket
import time

from dalsegno.launch.launcher import RANK_MODULE, LaunchConfig, free_port
from dalsegno.launch.supervisor import Supervision, supervise
from tests.harness import FORKS, ROOT, _run_in_child


def _run_node(arguments, config, supervision, module, last_call):
    from dalsegno.launch import rendezvous, supervisor

    os.setsid()
    rendezvous.LAST_CALL = last_call
    supervisor.SPARES_AFTER = math.inf  # or a slow machine would take another path than a fast one
    supervise(arguments, config, 60, supervision, module)


class Cluster:
    """The nodes of one job, by name. The first that is started becomes the rendezvous's host."""

    def __init__(self, folder, min_nodes, max_nodes, max_restarts, train_arguments=None):
        self.folder = folder
        self.port = free_port()
        self.max_nodes = max_nodes
        self.supervision = Supervision(max_restarts, min_nodes, join_timeout=300, step_timeout=1)
        self.train_arguments = train_arguments  # without them, the ranks are scripted ones
        self.nodes = {}
        self.logs = []

    def start(self, name, last_call=300, node_rank=0):
        """`last_call` counts if this node is the one with which there are enough."""
        config = LaunchConfig(1, self.max_nodes, node_rank, "127.0.0.1", self.port)
        module = RANK_MODULE if self.train_arguments else "tests.launch.scripted_rank"
        arguments = (self.train_arguments or [str(self.folder), name], config, self.supervision, module, last_call)
        self.logs.append(self.folder / f"{name}-{len(self.logs)}.log")
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        is_first = not self.nodes
        self.nodes[name] = FORKS.Process(target=_run_in_child, args=(environment, self.logs[-1], _run_node, arguments))
        self.nodes[name].start()
        if is_first and self.max_nodes > 1:
            self.wait_until(self._host_listens)

    def _host_listens(self):
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False

    @property
    def output(self):
        return "".join(f"--- {log.name}\n{log.read_text()}" for log in self.logs if log.exists())

    def wait_until(self, condition):
        deadline = time.monotonic() + 300
        while not condition():
            alive = any(node.is_alive() for node in self.nodes.values())
            assert (alive and time.monotonic() < deadline) or condition(), self.output
            time.sleep(0.02)

    def signal(self, name, number):
        """Send a signal to a node's launcher and to its ranks."""
        os.killpg(self.nodes[name].pid, number)

    def code(self, name):
        self.nodes[name].join(300)
        assert self.nodes[name].exitcode is not None and "Traceback" not in self.output, self.output
        return self.nodes[name].exitcode

    def close(self):
        for name, node in self.nodes.items():
            with contextlib.suppress(ProcessLookupError):
                self.signal(name, signal.SIGKILL)
            node.kill()
            node.join()

    # For scripted ranks.

    def started(self, name, start):
        """Wait for a start of a node's rank, counted from 0, and return its environment."""
        path = self.folder / f"{name}.{start}.started"
        self.wait_until(path.exists)
        return json.loads(path.read_text())

    def num_starts(self, name):
        return len(list(self.folder.glob(f"{name}.*.started")))

    def end(self, name, start, **ending):
        (self.folder / "ending").write_text(json.dumps(ending))
        (self.folder / "ending").rename(self.folder / f"{name}.{start}.do")
