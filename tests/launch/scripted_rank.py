"""A rank without torch, which the test steers through files. It starts in a tenth of a second.

It records its start in `FOLDER/NAME.N.started`, where N counts this node's starts. Then it waits for a stop signal,
or for `FOLDER/NAME.N.do`, which says how to end.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

from dalsegno.launch.notes import NOTES_VARIABLE, NoteWriter

folder, name = Path(sys.argv[1]), sys.argv[2]
notes = NoteWriter(Path(os.environ[NOTES_VARIABLE]), 0)
start = len(list(folder.glob(f"{name}.*.started")))
(folder / f"{name}.tmp").write_text(json.dumps(dict(os.environ) | {"PID": os.getpid()}))
(folder / f"{name}.tmp").rename(folder / f"{name}.{start}.started")

order = folder / f"{name}.{start}.do"
while not order.exists():
    if signal.sigpending():
        sys.exit(75)
    time.sleep(0.02)
ending = json.loads(order.read_text())
if "step" in ending:
    notes.begin_step(ending["step"])
if ending["code"] < 0:
    os.kill(os.getpid(), -ending["code"])
notes.end(ending["code"], ending.get("is_final", False))
sys.exit(ending["code"])
