"""Helpers that run real training jobs in tests.

To keep them cheap, a fork server imports Composer once, and each rank is forked from it.
"""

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
PRELOADED = [
    "dalsegno.config.load",
    "dalsegno.training.loop",
    "tests.hooks",
    "tests.harness",
    "torch._dynamo",
    "tests.frozen",
]
FORKS.set_forkserver_preload(PRELOADED)
# The config of every test run, before its overrides: a toy model that trains for six steps.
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
# Overrides that many tests share.
ADAM = ("optimizer={name: adamw, lr: 0.01}", "model.dropout=0.2", "model.attention_dropout=0.1")
FSDP = "parallelism.strategy=fsdp"
TENSOR = (FSDP, "parallelism.tensor_degree=2")


def prepare(inputs, out, seq_len=16, *, workers=None, overwrite=False, part=(1, 1), val=(), **settings):
    """Do what `dalsegno prepare` does, in this process. By default tokens are bytes, and nothing is held out."""
    config = PrepareConfig(**{"tokenizer": "bytes", "val_fraction": 0} | settings)
    job = PrepareJob(list(map(str, inputs)), seq_len, config, list(map(str, val)), Part(*part), out=str(out))
    return pipeline.prepare(job, str(out), workers=workers, overwrite=overwrite)


def command(*arguments, code=0, python=sys.executable):
    """Run `dalsegno` in a subprocess, and check that it exits with `code` and prints no traceback."""
    process = subprocess.run([python, "-m", "dalsegno", *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    output = process.stdout + process.stderr
    assert process.returncode == code, output
    assert "Traceback" not in output
    return process


def shared(name):
    """Return the path of a file in ../shared/data, or skip the test if it is missing."""
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/data/{name}")
    return SHARED / name


def from_hub(load):
    """Return `load()`, or skip the test if the model hub cannot be reached."""
    from llm.errors import Unavailable, UserError

    try:
        return load()
    except (Unavailable, UserError, OSError) as error:
        pytest.skip(f"needs the model hub: {error}")


def _run_in_child(environment, log, work, arguments):
    """Call `work(*arguments)` in a forked rank, with its own environment and with its output in the file `log`."""
    os.environ.clear()
    os.environ.update(environment)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    work(*arguments)


def train_rank(arguments, hooks):
    """Run one rank of `train.py`. Each attempt gets fresh copies of the callbacks in `hooks`."""
    from dalsegno.launch import rank

    rank.main(arguments, lambda: copy.deepcopy(hooks))


class Launch:
    """The processes of one job, which start at once and each call `work(*arguments)`.

    `ranks` counts those of all nodes. `environment(rank)` returns further environment variables for a rank.
    """

    def __init__(self, folder, work, arguments, ranks=1, nodes=1, environment=lambda rank: {}):
        folder.mkdir(parents=True, exist_ok=True)
        self.processes = []
        self.logs = []
        port = free_port()
        for node in range(nodes):
            launch_config = LaunchConfig(ranks // nodes, nodes, node, "127.0.0.1", port)
            for rank_variables in launch_config.environments():
                rank = int(rank_variables["RANK"])
                log = folder / f"{port}-{rank}.log"
                variables = os.environ | rank_variables | environment(rank)
                process = FORKS.Process(target=_run_in_child, args=(variables, log, work, arguments), daemon=True)
                process.start()
                self.processes.append(process)
                self.logs.append(log)

    @property
    def output(self):
        return "".join(log.read_text() for log in self.logs if log.exists())

    def wait_until(self, condition):
        """Poll `condition`. Fails if the ranks exit, or two minutes pass, before it is true."""
        deadline = time.monotonic() + 120
        while not condition():
            alive = any(process.is_alive() for process in self.processes)
            assert (alive and time.monotonic() < deadline) or condition(), self.output
            time.sleep(0.02)

    def codes(self, timeout=400):
        """Wait for the ranks, and return their exit codes. One that outlasts `timeout` is killed, and gives None."""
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
        """Check that every rank exits with `code`, and that none prints a traceback."""
        assert set(self.codes()) == {code}, self.output
        assert "Traceback" not in self.output, self.output


class Run:
    """A training run of the `BASE` config, which a test can launch, relaunch and read. `url` saves it to a store."""

    def __init__(self, folder, dataset, overrides=(), url=None):
        folder.mkdir(parents=True, exist_ok=True)
        self.root = folder
        self.folder = folder / "run"
        self.overrides = overrides
        self.location = url or str(self.folder)
        self.config = folder / "config.yaml"
        self.config.write_text(json.dumps(BASE | {"data": {"path": str(dataset)}, "save_folder": self.location}))

    def start(self, *overrides, hooks=(), **launch_options):
        """Start the ranks, with `hooks` as further callbacks, and return their `Launch` without waiting."""
        arguments = [str(self.config), *self.overrides, *overrides]
        self.launch = Launch(self.root, train_rank, (arguments, list(hooks)), **launch_options)
        return self.launch

    def train(self, *overrides, code=0, **options):
        """Start the ranks, and wait until they exit with `code`."""
        self.start(*overrides, **options).expect(code)
        return self

    @property
    def output(self):
        return self.launch.output

    @property
    def store(self):
        return open_store(self.location)

    def files(self):
        """Return the contents of every checkpoint file, by its key."""
        store = self.store
        while True:
            keys = store.list("checkpoints")
            try:
                return {key: store.read(key) for key in keys}
            except FileNotFoundError:  # a running job may delete an old checkpoint between the listing and the reading
                if store.list("checkpoints") == keys:
                    raise

    def saved_steps(self):
        """Return the steps of the intact checkpoints, oldest first."""
        return [step for _, step in audit.intact(self.files())]

    def tensors(self):
        """Return the full tensors of the newest intact checkpoint."""
        return audit.tensors(self.files())

    def metrics(self, key=None):
        """Return the records of metrics.jsonl or, given a `key`, that metric's values by step."""
        records = [json.loads(line) for line in self.store.read("metrics.jsonl").splitlines()]
        if key is None:
            return records
        return {record["step"]: record[key] for record in records if key in record}


def assert_close(run, other, tolerance=1e-5):
    """Check that two runs end with nearly the same tensors, and log nearly the same metrics."""
    actual = run.tensors()
    expected = other.tensors()
    assert actual.keys() == expected.keys()
    for name in actual:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=tolerance, err_msg=name)
    for key in ("loss/train/total", "loss/eval", "grad_norm", "tokens"):
        assert run.metrics(key) == pytest.approx(other.metrics(key), abs=tolerance, rel=tolerance), key


def assert_identical(run, other):
    """Check that two runs end with bitwise equal tensors, and log equal metrics."""
    assert audit.identical(run.tensors(), other.tensors())
    assert [row["step"] for row in run.metrics()] == [row["step"] for row in other.metrics()]
    for key in ("loss/train/total", "loss/eval", "lr", "tokens"):
        assert run.metrics(key) == other.metrics(key), key
