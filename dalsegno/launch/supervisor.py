"""`dalsegno train` with --max-restarts or --nodes MIN:MAX: run the ranks round after round, until the job ends.

The ranks are started anew for each round, since process groups and FSDP's meshes have fixed members. They resume as
any launch does.
"""

import dataclasses
import math
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import psutil

from dalsegno import messages
from dalsegno.launch.launcher import RANK_MODULE, LaunchConfig, Launcher, Order, free_port
from dalsegno.launch.restarts import Decision, Outcome, RestartPolicy
from dalsegno.training.signals import START_TIME_VARIABLE
from llm.errors import EXIT_STOPPED, RunError, Unavailable, UserError

if TYPE_CHECKING:
    from dalsegno.launch.rendezvous import Round

SPARES_AFTER = 20.0  # seconds of training after which spare processes do the imports for the next restart


@dataclass(frozen=True)
class Supervision:
    """When the ranks are started again. `LaunchConfig.nodes` is the most nodes that take part."""

    max_restarts: int
    min_nodes: int
    join_timeout: float  # seconds to wait for `min_nodes` nodes
    step_timeout: float  # seconds after which a frozen rank is ended


def supervise(
    arguments: Sequence[str], config: LaunchConfig, grace: float, supervision: Supervision, module: str = RANK_MODULE
) -> NoReturn:
    """Run this node's part of the job, and exit with the job's code."""
    os.environ.setdefault(START_TIME_VARIABLE, str(psutil.Process().create_time()))
    spares_after = SPARES_AFTER if module == RANK_MODULE else math.inf
    launcher = Launcher(module, arguments, grace, supervision.step_timeout, spares_after)
    policy = RestartPolicy(supervision.max_restarts, is_elastic=supervision.min_nodes < config.nodes)
    try:
        config.check()
        if config.nodes == 1:
            exit_code = _supervise_one_node(launcher, config, policy)
        else:
            exit_code = _Node(launcher, config, policy, supervision).run()
    except RunError as error:
        exit_code = messages.report_error(error)
    launcher.close()
    sys.stdout.flush()
    os._exit(exit_code)  # not sys.exit: a thread may be waiting, in native code, for a node that is gone


def _supervise_one_node(launcher: Launcher, config: LaunchConfig, policy: RestartPolicy) -> int:
    while not launcher.was_signalled:
        decision = policy.decide([launcher.run(config)], num_nodes=1)
        _say(decision.message)
        if decision.exit_code is not None:
            return decision.exit_code
    return EXIT_STOPPED


@dataclass(frozen=True)
class _Greeting:
    """What a node tells the others at the start of a round."""

    node_rank: int  # as its command line gives it
    is_host: bool
    address: str
    free_port: int
    options: str  # those that must be the same on all nodes
    restarts: int
    last_failure_place: str | None


class _Node:
    """One node of a job with several."""

    def __init__(
        self, launcher: Launcher, config: LaunchConfig, policy: RestartPolicy, supervision: Supervision
    ) -> None:
        from dalsegno.launch.rendezvous import Rendezvous  # it imports torch, which one node does without

        assert config.address is not None and config.port is not None
        self.launcher = launcher
        self.config = config
        self.policy = policy
        self.supervision = supervision
        self.rendezvous: Rendezvous = Rendezvous(config.address, config.port, supervision.min_nodes, config.nodes)

    def run(self) -> int:
        from dalsegno.launch.rendezvous import GaveUp, JobEnded

        while True:
            try:
                this_round = self._join()
            except JobEnded as ended:
                _say("The job has ended without this node.")
                return ended.exit_code
            except GaveUp:
                if self.launcher.was_signalled:
                    return EXIT_STOPPED
                raise Unavailable(self._describe_failure_to_meet()) from None

            outcome, decision = self._run_round(this_round)
            if decision.exit_code is None and (outcome.node_is_leaving or self.launcher.was_signalled):
                self.rendezvous.leave(this_round, job_exit_code=None)
                return EXIT_STOPPED
            _say(decision.message)
            if decision.exit_code is not None:
                self.rendezvous.leave(this_round, decision.exit_code)
                return decision.exit_code

    def _join(self) -> "Round":
        deadline = time.monotonic() + self.supervision.join_timeout
        return self.rendezvous.join(
            self._greeting, self._will_do, give_up=lambda: self.launcher.was_signalled or time.monotonic() > deadline
        )

    def _will_do(self, new_round: "Round") -> bool:
        """With more nodes than places, the host may be left out. It would give up waiting, and take the store along."""
        has_host = any(_Greeting(**greeting).is_host for greeting in new_round.greetings.values())
        return has_host and new_round.size >= self.supervision.min_nodes

    def _greeting(self) -> dict[str, Any]:
        nodes = f"{self.supervision.min_nodes}:{self.config.nodes}"
        greeting = _Greeting(
            node_rank=self.config.node_rank,
            is_host=self.rendezvous.is_host,
            address=self.rendezvous.own_address,
            free_port=free_port(),
            options=f"--nproc {self.config.ranks} --nodes {nodes} --max-restarts {self.policy.max_restarts}",
            restarts=self.policy.restarts,
            last_failure_place=self.policy.last_failure_place,
        )
        return dataclasses.asdict(greeting)

    def _run_round(self, this_round: "Round") -> tuple[Outcome, Decision]:
        """Run this node's ranks once, and decide with the other nodes what follows."""
        greetings = {rank: _Greeting(**greeting) for rank, greeting in this_round.greetings.items()}
        # A node that has just arrived learns here what the job has been through.
        veteran = max(greetings.values(), key=lambda greeting: greeting.restarts)
        self.policy.restarts = veteran.restarts
        self.policy.last_failure_place = veteran.last_failure_place

        options = sorted({greeting.options for greeting in greetings.values()})
        if len(options) > 1:
            error = UserError(f"The nodes were started with different options: {' and '.join(options)}.")
            outcome = Outcome(messages.report_error(error), is_final=True)
        else:
            outcome = self.launcher.run(self._place_in(greetings, this_round.rank), lambda: _order_from(this_round))

        deadline = time.monotonic() + self.supervision.join_timeout
        farewells = this_round.part(
            dataclasses.asdict(outcome), give_up=lambda: time.monotonic() > min(deadline, self.launcher.stop_deadline)
        )
        if farewells is not None:
            return outcome, self.policy.decide([Outcome(**farewell) for farewell in farewells], this_round.size)
        # Cut off. If the others went on without this node, its ranks were superseded, which is no reason to end.
        alone = dataclasses.replace(outcome, is_final=False)
        return outcome, self.policy.decide([alone], this_round.size + 1)

    def _place_in(self, greetings: dict[int, _Greeting], own_rank: int) -> LaunchConfig:
        """Number the round's nodes. Rank 0 serves the ranks' store on a new port, so no old key is left in it."""
        order = sorted(greetings, key=lambda rank: (greetings[rank].node_rank, not greetings[rank].is_host, rank))
        if self.policy.is_elastic:
            # Rank 0 locks a local run folder. On a node that hangs, that would shut out those that go on without it.
            order.sort(key=lambda rank: not greetings[rank].is_host)
        first = greetings[order[0]]
        return LaunchConfig(self.config.ranks, len(order), order.index(own_rank), first.address, first.free_port)

    def _describe_failure_to_meet(self) -> str:
        return (
            f"This node found no place in the job within {self.supervision.join_timeout:g} s (--join-timeout). The job "
            f"needs {self.supervision.min_nodes} nodes and takes at most {self.config.nodes}. They meet at "
            f"{self.config.address}:{self.config.port}, so that node must be one of them."
        )


def _order_from(this_round: "Round") -> Order | None:
    """What the other nodes' state means for this node's ranks."""
    news = this_round.news()
    ended = [Outcome(**farewell) for farewell in news.farewells]
    if news.node_is_lost or any(outcome.failed for outcome in ended):
        return Order.ABORT
    if news.node_is_waiting:
        return Order.STOP_FOR_NEW_NODE
    if any(outcome.code == EXIT_STOPPED for outcome in ended):
        return Order.STOP
    return None


def _say(message: str) -> None:
    if message:
        print(message, file=sys.stderr, flush=True)
