"""What a check is, and how it ends."""

from dataclasses import dataclass

from llm.errors import RunError


@dataclass(frozen=True)
class Check:
    """One question about the machine.

    Its function takes the run's config and returns what it found. Otherwise it raises `Skipped` or an error.
    """

    name: str
    function: str  # as module:name, so that only the process that runs it imports torch
    timeout: float  # seconds
    cure: str  # for a failure that brings no cure of its own, such as a crash or a time-out
    needs: tuple[str, ...] = ()  # earlier checks of the same process that must not have failed


@dataclass(frozen=True)
class Outcome:
    """How a check ended. A check that was skipped counts as `ok`."""

    name: str
    ok: bool
    skipped: bool
    detail: str
    cure: str | None = None
    seconds: float = 0.0


class Skipped(Exception):
    """The check does not apply, for the reason given."""


class Failure(RunError):
    """A fault that a check has diagnosed."""

    def __init__(self, cause: str, cure: str) -> None:
        super().__init__(f"{cause} {cure}")
        self.cause = cause
        self.cure = cure
