"""How the launchers of a job's nodes find one another, on torchelastic's c10d rendezvous.

A round lasts from one start of the ranks to their end. The rendezvous says which nodes take part in it, and notices
by heartbeats when one falls silent. Its key-value store is served by the launcher at --master-addr.

A call to a store whose host has vanished may never return. So every call is made in a thread that can be left behind.
"""

import contextlib
import datetime
import json
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.elastic.rendezvous import RendezvousClosedError, RendezvousError, RendezvousGracefulExitError
from torch.distributed.elastic.rendezvous.c10d_rendezvous_backend import C10dRendezvousBackend
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import DynamicRendezvousHandler, RendezvousTimeout

from llm.compat.torchelastic import live_node_ranks
from llm.parallel.network import is_loopback, is_this_machine, source_address

T = TypeVar("T")

# In seconds.
HEARTBEAT_INTERVAL = 2
SILENCE = 12  # after which a node counts as lost
LAST_CALL = 10  # for more nodes, once the fewest that will do are there
_POLL = 0.25
_LINGER = 2.5  # of the host at the job's end, for nodes that wait to join: they look once a second

_RUN_ID = "dalsegno"
_EXIT_CODE_KEY = "exit-code"
# A lost connection is a RuntimeError from the store, and a RendezvousError from the handler.
_CONNECTION_ERRORS = (RuntimeError, RendezvousError, OSError)


class JobEnded(Exception):
    """The job ended while this node waited to join it."""

    def __init__(self, exit_code: int) -> None:
        self.exit_code = exit_code


class GaveUp(Exception):
    """The caller stopped waiting."""


@dataclass(frozen=True)
class News:
    """What this node has last heard of the others during a round."""

    node_is_waiting: bool = False
    node_is_lost: bool = False  # or this node has lost the rendezvous's host
    farewells: tuple[Any, ...] = ()  # of the nodes whose ranks have ended


class Round:
    """One set of nodes, from the start of their ranks to the end."""

    def __init__(self, handler: DynamicRendezvousHandler, store: dist.Store, rank: int) -> None:
        self.rank = rank
        self.greetings: dict[int, Any] = {}  # by the nodes' ranks
        self._handler = handler
        self._store: Any = store  # torch's type stubs lack `append`
        self._news = News()
        self._heard_at = time.monotonic()
        self._is_over = threading.Event()

    @property
    def size(self) -> int:
        return len(self.greetings)

    def greet(self, greeting: Any) -> None:
        """Exchange a JSON value with the nodes that still answer. They are the round's nodes."""
        self.greetings = self._exchange("greetings", greeting)

    def start_listening(self) -> None:
        self._heard_at = time.monotonic()
        _in_thread(self._listen)

    def news(self) -> News:
        """Never blocks."""
        if time.monotonic() - self._heard_at > SILENCE:
            return News(node_is_lost=True)
        return self._news

    def part(self, farewell: Any, give_up: Callable[[], bool]) -> list[Any] | None:
        """Exchange a JSON value with the nodes that still answer. None if this node is cut off from them."""
        self._is_over.set()
        try:
            farewells = _wait_for(_in_thread(lambda: self._exchange_farewells(farewell)), give_up)
        except (GaveUp, *_CONNECTION_ERRORS):
            return None
        return [farewells[rank] for rank in sorted(farewells)] or None

    def wait_until_all_have_parted(self) -> None:
        """For the host, whose store the others need until then."""
        while self._store.add("parted", 0) < len(self._read("farewells")):
            time.sleep(_POLL)

    def _exchange_farewells(self, farewell: Any) -> dict[int, Any]:
        farewells = self._exchange("farewells", farewell)
        self._store.add("parted", 1)
        return farewells

    def _listen(self) -> None:
        while not self._is_over.wait(_POLL):
            try:
                self._news = self._fetch_news()
            except _CONNECTION_ERRORS:
                self._news = News(node_is_lost=True)
                return
            self._heard_at = time.monotonic()

    def _fetch_news(self) -> News:
        # A node that lost the race for the last place stays on torch's waiting list.
        has_free_place = self.size < self._handler.settings.max_nodes
        return News(
            node_is_waiting=has_free_place and self._handler.num_nodes_waiting() > 0,
            node_is_lost=not self.greetings.keys() <= live_node_ranks(self._handler),
            farewells=tuple(self._read("farewells").values()),
        )

    def _exchange(self, key: str, value: Any) -> dict[int, Any]:
        """Post a value, and wait for that of each live node. Empty if the others have given this node up."""
        self._store.append(key, json.dumps([self.rank, value]) + "\n")
        while live_ranks := live_node_ranks(self._handler):
            values = self._read(key)
            if live_ranks <= values.keys():
                # A node that wakes up may still post. So the first to get here settles the result for all.
                settled = self._store.compare_set(f"{key}-settled", "", json.dumps(list(values.items())))
                values = dict(json.loads(settled))
                return values if self.rank in values else {}
            time.sleep(_POLL)
        return {}

    def _read(self, key: str) -> dict[int, Any]:
        if not self._store.check([key]):
            return {}
        return dict(json.loads(line) for line in self._store.get(key).splitlines())


class Rendezvous:
    """This node's connection to the place where the nodes meet. If it is lost, the next `join` makes a new one."""

    def __init__(self, address: str, port: int, min_nodes: int, max_nodes: int) -> None:
        self.address = address
        self.port = port
        self.min_nodes = min_nodes
        self.max_nodes = max_nodes
        self.is_host = False
        self.own_address = address  # at which the other nodes reach this one
        self._store: dist.Store | None = None
        self._handler: DynamicRendezvousHandler | None = None
        # The handler would otherwise serve a store for the ranks, and keep it from round to round with its old keys.
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"

    def join(
        self, make_greeting: Callable[[], Any], will_do: Callable[[Round], bool], give_up: Callable[[], bool]
    ) -> Round:
        """Wait for a round that will do, and for the host if it is not there. Raises `JobEnded` or `GaveUp`."""
        return _wait_for(_in_thread(lambda: self._join(make_greeting, will_do)), give_up)

    def leave(self, last_round: Round, job_exit_code: int | None) -> None:
        """Call before the launcher exits. Unless the job goes on without this node, give its exit code."""

        def leave() -> None:
            assert self._store is not None and self._handler is not None
            if not self.is_host:
                return
            last_round.wait_until_all_have_parted()
            if job_exit_code is not None:
                self._store.set(_EXIT_CODE_KEY, str(job_exit_code))
                self._handler.set_closed()
                time.sleep(_LINGER)

        wait([_in_thread(leave)], timeout=SILENCE)

    def _join(self, make_greeting: Callable[[], Any], will_do: Callable[[Round], bool]) -> Round:
        while True:
            try:
                handler = self._handler or self._connect()
                info = handler.next_rendezvous()
                new_round = Round(handler, info.store, info.rank)
                new_round.greet(make_greeting())
                if will_do(new_round):
                    new_round.start_listening()
                    return new_round
            except (RendezvousClosedError, RendezvousGracefulExitError):  # the second is for a node that had no place
                assert self._store is not None
                raise JobEnded(int(self._store.get(_EXIT_CODE_KEY))) from None
            except _CONNECTION_ERRORS:
                # While its connection holds, the handler must be kept: its heartbeats would go on without us.
                if not self._is_connected():
                    self._handler = None
                time.sleep(1)

    def _is_connected(self) -> bool:
        if self._store is None:
            return False
        try:
            self._store.check([_EXIT_CODE_KEY])
        except _CONNECTION_ERRORS:
            return False
        return True

    def _connect(self) -> DynamicRendezvousHandler:
        route = source_address(self.address)
        self.own_address = self.address if is_loopback(route) else route
        self._store = self._open_store()
        timeouts = RendezvousTimeout(
            join=datetime.timedelta(days=7),  # the caller says when to give up
            last_call=datetime.timedelta(seconds=LAST_CALL),
        )
        self._handler = DynamicRendezvousHandler.from_backend(
            _RUN_ID,
            self._store,
            C10dRendezvousBackend(self._store, _RUN_ID),
            self.min_nodes,
            self.max_nodes,
            self.own_address,
            timeouts,
            keep_alive_interval=HEARTBEAT_INTERVAL,
            keep_alive_max_attempt=SILENCE // HEARTBEAT_INTERVAL,
        )
        return self._handler

    def _open_store(self) -> dist.Store:
        timeout = datetime.timedelta(seconds=SILENCE)
        if is_this_machine(self.address):
            # If the port is taken, another launcher on this machine is the host.
            with contextlib.suppress(dist.DistNetworkError):
                store = dist.TCPStore(self.address, self.port, is_master=True, timeout=timeout)
                self.is_host = True
                return store
        # torch would wait for the host by itself, but then could not take the place of one on this machine.
        socket.create_connection((self.address, self.port), SILENCE).close()
        return dist.TCPStore(self.address, self.port, is_master=False, timeout=timeout)


def _in_thread(work: Callable[[], T]) -> "Future[T]":
    """Unlike a thread pool's, this thread does not keep the process from exiting."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rendezvous", daemon=True).start()
    return future


def _wait_for(future: "Future[T]", give_up: Callable[[], bool]) -> T:
    while not wait([future], timeout=0.05).done:
        if give_up():
            raise GaveUp
    return future.result()
