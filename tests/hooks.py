"""Callbacks with which tests observe a run from inside, or inject faults into it."""

import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import torch
from composer import Callback

from llm.checkpoint import metric_log
from llm.optim import muon
from llm.parallel.shards import local_shard

# At these events Composer's timestamp already counts the step that has just ended.
_EVENTS_AFTER_STEP = ("eval", "batch_end", "batch_checkpoint", "before_dataloader")


def rank():
    return int(os.environ["RANK"])


class At(Callback):
    """Calls `action(state)` at one event of one step, counted from 1. With `on_rank=None`, every rank calls it."""

    def __init__(self, step, action, event="after_forward", on_rank=0):
        self.step = step
        self.action = action
        self.event = event
        self.on_rank = on_rank

    def run_event(self, event, state, logger):
        step = int(state.timestamp.batch)
        if not self.event.startswith(_EVENTS_AFTER_STEP):
            step += 1
        if event.value == self.event and step == self.step and self.on_rank in (None, rank()):
            self.action(state)


# Actions for `At`.


def terminate(state, number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(0.1)  # for the thread that waits for signals to receive it


def kill(state):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(state):
    time.sleep(600)


def crash(state):
    raise ZeroDivisionError("planted")


def infinite_gradient(state):
    local_shard(next(state.model.parameters()).grad).view(-1)[0] = torch.inf


def infinite_weight(state):
    local_shard(list(state.model.parameters())[-1]).view(-1)[0] = torch.inf


def wait_for_file(path, state):
    """Pause the rank until the test creates `path`. The file `<path>.waiting` shows that it has paused."""
    Path(f"{path}.waiting").touch()
    while not Path(path).exists():
        time.sleep(0.02)


def use_small_segments(state):
    """Store the metrics in a segment after every checkpoint."""
    metric_log.SEGMENT_BYTES = 100


def stop_after(step, on_rank=0):
    """Return hooks that send SIGTERM during `step`, so that the run saves that step and stops."""
    return [At(step, terminate, on_rank=on_rank)]


class Poison(Callback):
    """Makes the loss NaN on one rank, for the batches that start at the positions `places` of the data stream."""

    def __init__(self, places, on_rank=0):
        self.places = places
        self.on_rank = on_rank

    def before_forward(self, state, logger):
        net = getattr(state.model, "module", state.model).net
        batch_start, _ = state.batch["span"]
        is_poisoned = batch_start in self.places and rank() == self.on_rank
        factor = torch.nan if is_poisoned else 1.0
        self._hook = net.norm.register_forward_hook(lambda module, inputs, output: output * factor)

    def after_forward(self, state, logger):
        self._hook.remove()


class RecordRows(Callback):
    """Writes each rank's sequences of each step to `folder`, with their positions in the data stream."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def batch_start(self, state, logger):
        rows = list(zip(state.batch["places"].tolist(), state.batch["input_ids"].tolist(), strict=True))
        rows = rows[: len(rows) - state.batch.get("num_empty", 0)]
        step = int(state.timestamp.batch) + 1
        (self.folder / f"rows-{step}-{rank()}.json").write_text(json.dumps(rows))

    def by_step(self):
        """Return each step's global batch, as [position, token ids] pairs in the order of the stream."""
        steps = {}
        for path in self.folder.glob("rows-*.json"):
            step = int(path.name.split("-")[1])
            steps.setdefault(step, []).extend(json.loads(path.read_text()))
        return {step: sorted(rows) for step, rows in steps.items()}


class CountMatrices(Callback):
    """Counts the matrices that Muon orthogonalizes on each rank."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def fit_start(self, state, logger):
        self.spy = mock.Mock(wraps=muon.orthogonalize)
        muon.orthogonalize = self.spy

    def fit_end(self, state, logger):
        num_matrices = sum(len(call.args[0]) for call in self.spy.call_args_list)
        (self.folder / f"matrices-{rank()}").write_text(str(num_matrices))

    def by_rank(self):
        return [int(path.read_text()) for path in self.folder.glob("matrices-*")]


class Bomb:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")
