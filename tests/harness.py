"""Runs real ranks cheaply: a fork server imports Composer once, and each rank is forked from it."""

import copy
import json
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from benchmarks import audit
from dalsegno.launch.launcher import LaunchConfig, free_port
from llm.config.data import PrepareConfig
from llm.data.prepare import pipeline
from llm.data.prepare.job import Part, PrepareJob
from llm.stores import open_store

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared/data"
FORKS = multiprocessing.get_context("forkserver")
PRELOADED = ["dalsegno.training.loop", "tests.hooks", "tests.harness", "torch._dynamo", "tests.frozen"]
FORKS.set_forkserver_preload(PRELOADED)
BASE = {
    "max_seq_len": 16,
    "max_duration": "6ba",
    "global_train_batch_size": 12,
    "device": "cpu",
    "model": {"d_model": 24, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "pad_vocab_to": 14, "init": {"std": 0.2}},
    "optimizer": {"name": "sgd", "lr": 0.3},
    "scheduler": {"name": "linear", "t_warmup": "2ba"},
    "eval_interval": "3ba",
    "save_interval": "2ba",
}
ADAM = ("optimizer={name: adamw, lr: 0.01}", "model.dropout=0.2", "model.attention_dropout=0.1")
FSDP = "parallelism.strategy=fsdp"
TENSOR = (FSDP, "parallelism.tensor_degree=2")


def prepare(inputs, out, seq_len=16, *, workers=None, overwrite=False, part=(1, 1), val=(), **settings):
    config = PrepareConfig(**{"tokenizer": "bytes", "val_fraction": 0} | settings)
    job = PrepareJob(list(map(str, inputs)), seq_len, config, list(map(str, val)), Part(*part), out=str(out))
    return pipeline.prepare(job, str(out), workers=workers, overwrite=overwrite)


def command(*arguments, code=0, python=sys.executable):
    """Run `dalsegno` as a user would."""
    done = subprocess.run([python, "-m", "dalsegno", *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    return done


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED / name


def from_hub(load):
    from llm.errors import UserError

    try:
        return load()
    except (UserError, OSError) as error:
        pytest.skip(f"needs the model hub: {error}")


def _enter(environment, log, work, arguments):
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    work(*arguments)


def train_rank(arguments, hooks):
    from dalsegno.launch import rank

    rank.main(arguments, lambda: copy.deepcopy(hooks))


class Launch:
    """The ranks of one job, each calling `work(*arguments)`."""

    def __init__(self, folder, work, arguments, ranks=1, nodes=1, environment=lambda rank: {}):
        folder.mkdir(parents=True, exist_ok=True)
        port, self.processes, self.logs = free_port(), [], []
        for node in range(nodes):
            for own in LaunchConfig(ranks // nodes, nodes, node, "127.0.0.1", port).environments():
                self.logs.append(folder / f"{port}-{own['RANK']}.log")
                variables = os.environ | own | environment(int(own["RANK"]))
                self.processes.append(FORKS.Process(target=_enter, args=(variables, self.logs[-1], work, arguments)))
                self.processes[-1].daemon = True
                self.processes[-1].start()

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs if log.exists())

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            alive = any(process.is_alive() for process in self.processes)
            assert (alive and time.monotonic() < deadline) or condition(), self.output
            time.sleep(0.02)

    def codes(self, timeout=400):
        deadline = time.monotonic() + timeout
        for process in self.processes:
            process.join(max(deadline - time.monotonic(), 0))
        codes = [process.exitcode for process in self.processes]
        self.kill()
        return codes

    def kill(self):
        for process in self.processes:
            process.kill()
            process.join()

    def expect(self, code=0):
        assert set(self.codes()) == {code}, self.output
        assert "Traceback" not in self.output, self.output


class Run:
    def __init__(self, folder, dataset, overrides=(), url=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.root, self.folder, self.overrides = folder, folder / "run", overrides
        self.location = url or str(self.folder)
        self.config = folder / "config.yaml"
        self.config.write_text(json.dumps(BASE | {"data": {"path": str(dataset)}, "save_folder": self.location}))

    def start(self, *overrides, hooks=(), **placement):
        arguments = [str(self.config), *self.overrides, *overrides]
        self.launch = Launch(self.root, train_rank, (arguments, list(hooks)), **placement)
        return self.launch

    def train(self, *overrides, code=0, **options):
        self.start(*overrides, **options).expect(code)
        return self

    @property
    def output(self):
        return self.launch.output

    @property
    def store(self):
        return open_store(self.location)

    def files(self):
        store = self.store
        return {key: store.read(key) for key in store.list("checkpoints")}

    def saved_steps(self):
        return [step for _, step in audit.intact(self.files())]

    def tensors(self):
        return audit.tensors(self.files())

    def metrics(self, key=None):
        rows = [json.loads(line) for line in self.store.read("metrics.jsonl").splitlines()]
        return rows if key is None else {row["step"]: row[key] for row in rows if key in row}


def assert_close(run, other, tolerance=1e-5):
    ours, theirs = run.tensors(), other.tensors()
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=tolerance, err_msg=name)
    for key in ("loss/train/total", "loss/eval", "grad_norm", "tokens"):
        assert run.metrics(key) == pytest.approx(other.metrics(key), abs=tolerance, rel=tolerance), key


def assert_identical(run, other):
    assert audit.identical(run.tensors(), other.tensors())
    assert [row["step"] for row in run.metrics()] == [row["step"] for row in other.metrics()]
    for key in ("loss/train/total", "loss/eval", "lr", "tokens"):
        assert run.metrics(key) == other.metrics(key), key
