"""What a rank tells whoever may restart it: the step that it is in, and whether a restart could help.

An exit code cannot say so much, and a rank that is killed says nothing. So each rank keeps a small file up to date.
"""

import dataclasses
import json
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

NOTES_VARIABLE = "DALSEGNO_NOTES"  # the folder for the files; without it, ranks keep none
_NOTE_BYTES = 256


@dataclass(frozen=True)
class Note:
    """The last that a rank has said of itself."""

    step: int | None = None  # the step in progress, or None during start-up
    code: int | None = None  # the exit code, or None if the rank did not get to exit
    is_final: bool = False  # whether a restart would end in the same way
    node_is_leaving: bool = False  # whether the cloud has said that it will take the node back


def read_note(folder: Path, local_rank: int) -> Note:
    path = folder / f"{local_rank}.json"
    text = path.read_text() if path.exists() else ""
    return Note(**json.loads(text)) if text else Note()


class NoteWriter:
    """Keeps this rank's note. With no folder it does nothing."""

    def __init__(self, folder: Path | None, local_rank: int) -> None:
        self._note = Note()
        self._lock = threading.Lock()
        self._descriptor = None
        if folder is not None:
            self._descriptor = os.open(folder / f"{local_rank}.json", os.O_WRONLY | os.O_CREAT)
            self._update()

    def begin_step(self, step: int) -> None:
        self._update(step=step)

    def note_that_node_is_leaving(self) -> None:
        self._update(node_is_leaving=True)

    def end(self, code: int, is_final: bool) -> None:
        self._update(code=code, is_final=is_final)

    def _update(self, **changes: Any) -> None:
        if self._descriptor is None:
            return
        with self._lock:
            self._note = dataclasses.replace(self._note, **changes)
            # One write of a fixed length: a kill cannot tear it, and a disk that fills up later cannot refuse it.
            os.pwrite(self._descriptor, json.dumps(dataclasses.asdict(self._note)).ljust(_NOTE_BYTES).encode(), 0)
