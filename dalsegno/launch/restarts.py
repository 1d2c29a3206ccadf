"""Deciding whether to start the ranks again. All nodes decide from the same facts, so they agree."""

from collections.abc import Sequence
from dataclasses import dataclass

from llm.errors import EXIT_FAILED, EXIT_STOPPED, EXIT_UNAVAILABLE

DURING_STARTUP = "during start-up"


@dataclass(frozen=True)
class Outcome:
    """How one node's ranks ended. After a failure, it describes the rank that is the likely cause."""

    code: int  # negative for a rank that a signal killed
    step: int | None = None  # None during start-up
    is_final: bool = False  # a restart would end in the same way
    node_is_leaving: bool = False
    stopped_for_new_node: bool = False

    @property
    def failed(self) -> bool:
        return self.code not in (0, EXIT_STOPPED)

    @property
    def exit_code(self) -> int:
        return self.code if self.code >= 0 else EXIT_FAILED


def blame_order(code: int) -> int:
    """Among failed ranks, the one whose exit code has the lowest order is the likely cause."""
    if code < 0:  # killed by a signal
        return 0
    if code != EXIT_UNAVAILABLE:  # failed by itself
        return 1
    return 2  # may only have lost its connection to another rank


def failure_place(code: int | None, step: int | None) -> str | None:
    """Where a failure happened, in words. None if a second one in the same place would not show a fault of the job.

    A start-up is long, so two kills or outages may well fall into one. Only an exception there counts.
    """
    if step is not None:
        return f"in step {step}"
    return DURING_STARTUP if code == EXIT_FAILED else None


@dataclass(frozen=True)
class Decision:
    """Either the job's exit code, or None to start the ranks again; and what to tell the user."""

    exit_code: int | None
    message: str = ""


@dataclass
class RestartPolicy:
    """The job's allowance of restarts, and what it has used of it."""

    max_restarts: int
    is_elastic: bool  # whether the number of nodes may change
    restarts: int = 0
    last_failure_place: str | None = None

    def decide(self, outcomes: Sequence[Outcome], num_nodes: int) -> Decision:
        """`outcomes` has one entry for each of the `num_nodes` nodes that still answers."""
        if any(outcome.code == 0 for outcome in outcomes):  # ranks finish together or not at all
            return Decision(0)
        final = [outcome for outcome in outcomes if outcome.is_final]
        if final:
            return Decision(min(final, key=lambda outcome: not outcome.failed).exit_code)

        if self.last_failure_place == DURING_STARTUP and any(outcome.step is not None for outcome in outcomes):
            self.last_failure_place = None  # this start-up succeeded

        node_is_lost = len(outcomes) < num_nodes
        node_is_leaving = any(outcome.node_is_leaving for outcome in outcomes)
        if self.is_elastic:
            if node_is_lost or node_is_leaving:
                return Decision(None, "A node has gone. Going on with the nodes that are there.")
            if any(outcome.stopped_for_new_node for outcome in outcomes):
                return Decision(None, "A node has arrived. Starting the ranks again, to take it in.")
        if node_is_leaving:
            return Decision(EXIT_STOPPED)
        if node_is_lost:
            return self._after_failure(Outcome(EXIT_UNAVAILABLE), "A node no longer answers")

        failures = [outcome for outcome in outcomes if outcome.failed]
        if not failures:
            return Decision(EXIT_STOPPED)
        return self._after_failure(min(failures, key=lambda outcome: blame_order(outcome.code)), "A rank failed")

    def _after_failure(self, cause: Outcome, what: str) -> Decision:
        place = failure_place(cause.code, cause.step)
        if place is not None:
            what = f"{what} {place}"
        if place is not None and place == self.last_failure_place:
            return Decision(cause.exit_code, f"{what} for the second time running, so another restart would not help.")
        if self.restarts >= self.max_restarts:
            return Decision(cause.exit_code, f"{what}, and --max-restarts {self.max_restarts} allows no more restarts.")
        self.restarts += 1
        self.last_failure_place = place
        return Decision(None, f"{what}. Starting the ranks again: restart {self.restarts} of {self.max_restarts}.")
