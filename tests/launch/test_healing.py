"""Real training on simulated nodes that die, return and hang."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from composer import Callback

from callbacks.stop_coordinator import StopCoordinator
from dalsegno.launch.launcher import free_port
from tests.harness import ADAM, FSDP, ROOT, assert_close, assert_identical
from tests.hooks import RecordRows, rank
from tests.launch.nodes import Cluster

pytestmark = pytest.mark.slow


class Mishaps(Callback):
    """Records the rows, and brings about each mishap of `plan` once, in its step, on the last rank."""

    def __init__(self, folder, plan):
        self.folder = Path(folder)
        self.plan = {int(step): mishap for step, mishap in plan.items()}

    def batch_start(self, state, logger):
        step = int(state.timestamp.batch) + 1
        world_size = int(os.environ["WORLD_SIZE"])
        rows = self.folder / f"rows-on-{world_size}"
        rows.mkdir(exist_ok=True)
        RecordRows(rows).batch_start(state, logger)

        marker = self.folder / f"mishap-{step}"
        if step not in self.plan or rank() != world_size - 1 or marker.exists():
            return
        marker.write_text(f"{os.getppid()}\n")
        match self.plan[step]:
            case "kill the rank":
                os.kill(os.getpid(), signal.SIGKILL)
            case "hang the rank":
                time.sleep(600)
            case "kill the node":
                os.killpg(0, signal.SIGKILL)
            case "hang the node":
                os.killpg(0, signal.SIGSTOP)
            case "wait for a stop":
                coordinator = next(callback for callback in state.callbacks if isinstance(callback, StopCoordinator))
                while not any(applies() for applies in coordinator.reasons.values()):
                    time.sleep(0.05)


def with_mishaps(folder, plan):
    callback = {"target": f"{__name__}:Mishaps", "args": {"folder": str(folder), "plan": plan}}
    return f"callbacks.custom={json.dumps({'mishaps': callback})}"


def test_a_run_finishes_by_itself_although_a_node_dies_and_returns_and_another_hangs(new_run, tmp_path):
    settings = (FSDP, "max_duration=12ba", "global_train_batch_size=10")  # which three ranks do not divide
    (tmp_path / "unbroken").mkdir()
    unbroken_rows = RecordRows(tmp_path / "unbroken")
    unbroken = new_run(*settings).train(hooks=[unbroken_rows])

    run = new_run()
    plan = {"4": "kill the node", "6": "wait for a stop", "10": "hang the node"}
    cluster = Cluster(tmp_path, 2, 3, 0, [str(run.config), *settings, with_mishaps(tmp_path, plan)])
    try:
        cluster.start("host", last_call=5)
        cluster.start("b", last_call=5, node_rank=2)
        cluster.start("c", last_call=5, node_rank=1)
        cluster.wait_until((tmp_path / "mishap-6").exists)
        assert cluster.nodes["b"].exitcode == -signal.SIGKILL
        cluster.start("b again", last_call=5)
        assert [cluster.code(name) for name in ("host", "b again")] == [0, 0]
        assert (tmp_path / "mishap-10").read_text() == f"{cluster.nodes['c'].pid}\n"
    finally:
        cluster.close()

    assert_close(run, unbroken)
    steps_seen = set()
    for world_size in (2, 3):
        for step, rows in RecordRows(tmp_path / f"rows-on-{world_size}").by_step().items():
            if (world_size, step) not in [(3, 4), (3, 10)]:  # the mishap may have come before each rank wrote
                assert rows == unbroken_rows.by_step()[step]
                steps_seen.add(step)
    assert steps_seen == set(range(1, 13))


@pytest.mark.parametrize("launcher", ["ours", "torchrun"])
def test_with_restarts_alone_the_run_ends_bitwise_equal(new_run, reference, tmp_path, launcher):
    run = new_run()
    settings = (*ADAM, FSDP)
    if launcher == "ours":
        program = ["dalsegno", "train", "-n", "2", "--max-restarts=5", run.config, "step_timeout=15s"]
        plan = {"3": "kill the rank", "6": "hang the rank"}
    else:
        endpoint = f"--rdzv-endpoint=127.0.0.1:{free_port()}"
        program = ["torch.distributed.run", "--nproc-per-node=2", "--max-restarts=1", "--rdzv-backend=c10d", endpoint]
        program += ["--local-addr=127.0.0.1", "train.py", run.config]
        plan = {"4": "kill the rank"}
    arguments = [sys.executable, "-m", *program, *settings, with_mishaps(tmp_path, plan)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    job = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert job.returncode == 0, job.stdout + job.stderr
    assert len(list(tmp_path.glob("mishap-*"))) == len(plan)
    assert_identical(run, reference(*settings, ranks=2))
