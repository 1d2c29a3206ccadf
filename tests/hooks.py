"""Callbacks that watch a run from inside, or do it harm."""

import json
import os
import signal
import time
from pathlib import Path
from unittest import mock

import torch
from composer import Callback

from llm.optim import muon
from llm.parallel.shards import local_shard


def rank():
    return int(os.environ["RANK"])


class At(Callback):
    """Calls `action(state)` at an event of one step, counted from 1, on one rank or on all."""

    def __init__(self, step, action, event="after_forward", on_rank=0):
        self.step, self.action, self.event, self.on_rank = step, action, event, on_rank

    def run_event(self, event, state, logger):
        after_step = self.event.startswith(("eval", "batch_end", "batch_checkpoint", "before_dataloader"))
        step = int(state.timestamp.batch) + (not after_step)
        if event.value == self.event and step == self.step and self.on_rank in (None, rank()):
            self.action(state)


def terminate(state, number=signal.SIGTERM):
    os.kill(os.getpid(), number)
    time.sleep(0.1)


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
    Path(f"{path}.waiting").touch()
    while not Path(path).exists():
        time.sleep(0.02)


def stop_after(step, on_rank=0):
    return [At(step, terminate, on_rank=on_rank)]


class Poison(Callback):
    """Makes the loss NaN on one rank for the batches that start at these places of the stream."""

    def __init__(self, places, on_rank=0):
        self.places, self.on_rank = places, on_rank

    def before_forward(self, state, logger):
        net = getattr(state.model, "module", state.model).net
        factor = torch.nan if state.batch["span"][0] in self.places and rank() == self.on_rank else 1.0
        self._hook = net.norm.register_forward_hook(lambda module, inputs, output: output * factor)

    def after_forward(self, state, logger):
        self._hook.remove()


class RecordRows(Callback):
    def __init__(self, folder):
        self.folder = Path(folder)

    def batch_start(self, state, logger):
        rows = list(zip(state.batch["places"].tolist(), state.batch["input_ids"].tolist(), strict=True))
        (self.folder / f"rows-{int(state.timestamp.batch) + 1}-{rank()}.json").write_text(json.dumps(rows))

    def by_step(self):
        steps = {}
        for path in self.folder.glob("rows-*.json"):
            steps.setdefault(int(path.name.split("-")[1]), []).extend(json.loads(path.read_text()))
        return {step: sorted(rows) for step, rows in steps.items()}


class CountMatrices(Callback):
    """Counts the matrices that each rank orthogonalises."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def fit_start(self, state, logger):
        self.spy = muon.orthogonalize = mock.Mock(wraps=muon.orthogonalize)

    def fit_end(self, state, logger):
        (self.folder / f"matrices-{rank()}").write_text(str(sum(len(c.args[0]) for c in self.spy.call_args_list)))

    def by_rank(self):
        return [int(path.read_text()) for path in self.folder.glob("matrices-*")]


class Bomb:
    """Creates a file if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")
