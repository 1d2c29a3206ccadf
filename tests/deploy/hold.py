"""A callback that keeps a run in one step until it is asked to stop."""

import gc
import os
import time
from pathlib import Path

from composer import Callback

from dalsegno.training.signals import StopRequest


class HoldUntilSignalled(Callback):
    """In `step`, each rank creates a file in `folder`, and then waits for a stop signal."""

    def __init__(self, step, folder):
        self.step = step
        self.folder = Path(folder)

    def after_forward(self, state, logger):
        if int(state.timestamp.batch) + 1 != self.step:
            return
        gc.unfreeze()
        stop = next(item for item in gc.get_objects() if type(item) is StopRequest)
        (self.folder / f"held-{os.environ['RANK']}").touch()
        while stop.requested_at is None:
            time.sleep(0.1)
