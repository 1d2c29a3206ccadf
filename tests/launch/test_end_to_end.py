"""Through the real commands and launchers."""

import json
import os
import pty
import select
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dalsegno.launch.launcher import free_port
from tests.harness import ADAM, ROOT, Launch, assert_identical, command, train_rank

BIN = Path(sys.executable).parent
LONG = (*ADAM, "max_duration=80ba", "eval_interval=30ba", "save_interval=30ba")


def test_prepare_train_inspect_generate(corpus, tmp_path):
    options = ["--tokenizer", "train:280", "--seq-len", 16, "--json"]
    report = json.loads(command("prepare", corpus, "--out", tmp_path / "data", *options).stdout)
    assert (report["documents"], report["dtype"]) == (40, "uint16")
    assert f"tokens: {report['tokens']}" in command("inspect", tmp_path / "data").stdout
    settings = [
        f"data.path={tmp_path / 'data'}",
        f"save_folder={tmp_path / 'run'}",
        "max_seq_len=16",
        "max_duration=20ba",
    ]
    done = command("train", "tiny", *settings)
    assert "Finished at step 20" in done.stdout and not done.stderr
    assert json.loads(command("inspect", tmp_path / "run/checkpoints/step-20", "--json").stdout)["ok"]
    assert command("generate", tmp_path / "run", "--prompt", "the cat", "--top-k", 3).stdout.startswith("the cat")


def hit(run, launcher, send):
    """Signal the job a few steps after it has started, and return how it ended."""
    log = run.root / "log"
    with log.open("w") as file:
        job = subprocess.Popen([*launcher, run.config, *LONG], stdout=file, stderr=file, cwd=ROOT, process_group=0)
    while "tokens/s" not in log.read_text():
        assert job.poll() is None, log.read_text()
        time.sleep(0.02)
    ranks = psutil.Process(job.pid).children()
    send(job.pid)
    code = job.wait(120)
    assert not psutil.wait_procs(ranks, 60, None)[1] or all(r.status() == "zombie" for r in ranks if r.is_running())
    assert run.saved_steps()[-1] == run.metrics()[-1]["step"], log.read_text()
    assert "Stopped by a signal" in log.read_text()
    return code


@pytest.mark.slow
def test_each_launcher_saves_on_a_signal_and_they_all_train_alike(new_run, reference):
    run = new_run(*LONG)
    composer, ours = [BIN / "composer", "-n", "2", "train.py"], [BIN / "dalsegno", "train", "-n", "2"]
    assert hit(run, composer, lambda pid: os.kill(pid, signal.SIGTERM)) == 75
    assert hit(run, ours, lambda pid: os.kill(pid, signal.SIGUSR1)) == 75
    assert hit(run, ours, lambda pid: os.kill(pid, signal.SIGKILL)) == -9  # the ranks notice, and save
    torchrun = [BIN / "torchrun", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    subprocess.run([*torchrun, "train.py", run.config, *LONG], check=True, cwd=ROOT)
    assert_identical(run, reference(*LONG, ranks=2))


def test_ctrl_c_while_the_ranks_are_still_importing(new_run):
    job = subprocess.Popen(
        [BIN / "dalsegno", "train", "-n", "2", new_run().config], process_group=0, stderr=subprocess.PIPE
    )
    while not psutil.Process(job.pid).children():
        assert job.poll() is None
        time.sleep(0.02)
    os.killpg(job.pid, signal.SIGINT)
    assert (job.communicate(timeout=60)[1], job.returncode) == (b"", 75)


def test_a_recipe_without_its_data_prints_the_command_that_prepares_it(tmp_path):
    launch = Launch(tmp_path, train_rank, (["1b", f"data.path={tmp_path / 'fineweb'}"], []))
    launch.expect(2)
    assert shlex.split(launch.output.splitlines()[-1]) == [
        *(
            "dalsegno",
            "prepare",
            "hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT",
            "--out",
            f"{tmp_path}/fineweb",
        ),
        *("--tokenizer", "openai-community/gpt2", "--seq-len", "2048", "--val-fraction", "0.0002"),
    ]


def train_on(terminal, arguments):
    sys.stdout = open(terminal, "w")  # noqa: SIM115 (for the life of the process)
    train_rank(arguments, [])


def test_a_terminal_gets_a_bar(new_run, tmp_path):
    near, far = pty.openpty()
    launch = Launch(
        tmp_path, train_on, (os.ttyname(far), [str(new_run().config)]), environment=lambda _: {"TERM": "xterm"}
    )
    shown = b""
    while b"Finished" not in shown:
        launch.wait_until(lambda: select.select([near], [], [], 0)[0])
        shown += os.read(near, 4096)
    launch.expect()
    assert "━".encode() in shown and b"tokens/s" in shown and b"step 6/6" not in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "nothing"], "shipped recipe"),
        (["train", "tiny", "-n", "17"], "each of the 17 data-parallel ranks needs a sequence"),
        (
            ["prepare", "absent.jsonl", "--out", "x", "--tokenizer", "bytes", "--seq-len", "8"],
            "no file at absent.jsonl",
        ),
        (
            ["prepare", "a", "--out", "x", "--tokenizer", "bytes", "--seq-len", "8", "--val-fraction", "5"],
            "--val-fraction",
        ),
        (["inspect", "docs"], "no data set, run or checkpoint"),
    ],
)
def test_a_mistake_gets_a_short_message(arguments, message):
    assert message in command(*arguments, code=2).stderr
