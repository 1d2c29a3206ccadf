"""Keeping our rules for restarts under `torchrun --max-restarts`, whose agent restarts the ranks after any failure.

A rank cannot tell the agent to give up. So where our launcher would not have restarted it, the new rank exits at once.
"""

import os
from pathlib import Path

import psutil

from dalsegno.launch.notes import read_note
from dalsegno.launch.restarts import DURING_STARTUP, failure_place
from dalsegno.training.signals import START_TIME_VARIABLE
from llm.errors import EXIT_FAILED, EXIT_STOPPED, RunError


class NotRestarted(RunError):
    """torchrun has restarted a rank whose job has ended."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def notes_folder() -> Path | None:
    """A folder that lasts as long as this node's torchrun, or None if there is no torchrun."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")  # LOGS/attempt_N/LOCAL_RANK/error.json
    if not error_file or Path(error_file).name != "error.json":
        return None
    folder = Path(error_file).parents[2] / "dalsegno"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def count_time_limit_from_agents_start() -> None:
    os.environ.setdefault(START_TIME_VARIABLE, str(psutil.Process(os.getppid()).create_time()))


def check_restart(folder: Path, local_rank: int) -> None:
    """Raise `NotRestarted` if this rank's predecessor ended for good, or failed where the one before it did."""
    note = read_note(folder, local_rank)
    if note.is_final and note.code:
        message = f"torchrun has started this rank again after exit code {note.code}, which a restart cannot mend."
        raise NotRestarted(f"{message} The cause is printed above.", note.code)
    last_place_file = folder / f"{local_rank}.last-failure"
    last_place = last_place_file.read_text() if last_place_file.exists() else None
    if note.code in (0, EXIT_STOPPED):
        if last_place == DURING_STARTUP and note.step is not None:
            last_place_file.unlink()  # this start-up succeeded
        return
    place = failure_place(note.code, note.step)
    if place is not None and place == last_place:
        message = f"This rank failed {place} for the second time running, so another restart would not help."
        raise NotRestarted(message, note.code or EXIT_FAILED)
    last_place_file.write_text(place or "")
