"""The shipped batch script, and our reading of srun's variables, under a real SLURM."""

import json
import sys

import pytest

from dalsegno.training.loop import REQUEST
from tests.deploy.slurm_cluster import HOST, slurm_cluster
from tests.harness import assert_identical

pytestmark = pytest.mark.slow

RESUMED = "Resuming from the checkpoint of step {} "
STOPPED_BY_HAND = f"Stopped by {REQUEST} after step 3"
# The log of earlier launches. Only its failures may count.
FOUR_FAILURES = f"{STOPPED_BY_HAND}\nTask 0 exited with 2\n" + f"{RESUMED.format(10)}\nLaunch 1 failed.\n" * 4


@pytest.fixture(scope="module")
def running_cluster():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(running_cluster):
    yield running_cluster
    running_cluster.cancel_all()


def test_the_script_is_warned_saves_requeues_and_finishes(cluster, new_run, reference, tmp_path):
    run = new_run()
    hold = {"target": "tests.deploy.hold:HoldUntilSignalled", "args": {"step": 3, "folder": str(tmp_path)}}
    job = cluster.submit(run.config, f"callbacks.custom.hold={json.dumps(hold)}")
    cluster.wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 2)

    # The time limit is now closer than the script's 360 s. SLURM looks at that twice a minute.
    job.update("TimeLimit=6")
    assert job.wait_for_end() == "PENDING", job.output
    assert "Stopped by a signal after step 3" in job.output
    assert run.saved_steps()[-1] == 3

    job.update("TimeLimit=240")
    job.release()
    assert job.wait_for_end() == "COMPLETED", job.output
    assert job["Restarts"] == "1"
    assert RESUMED.format(3) in job.output
    assert "Launch 0 failed" not in job.output
    assert_identical(run, reference(ranks=2))


def submit_with_stub(cluster, folder, commands, **options):
    """Submit the shipped script, with a `dalsegno` that runs the shell commands of its task."""
    cases = "".join(f"{task}) {command} ;;\n" for task, command in enumerate(commands))
    stub = folder / "dalsegno"
    stub.write_text(f"#!/bin/bash\ncase $SLURM_PROCID in\n{cases}esac\n")
    stub.chmod(0o755)
    path = f"{folder}:{cluster.environment['PATH']}"
    return cluster.submit("tiny", options=[f"--export=ALL,PATH={path}"], **options)


@pytest.mark.parametrize(
    ("commands", "earlier_output", "state", "code"),
    [
        pytest.param(["exit 69", "exit 2"], "", "FAILED", 2, id="a wrong setting behind a higher code"),
        pytest.param(["exit 1", "exit 75"], "", "FAILED", 1, id="an error behind a stop"),
        pytest.param(["exit 69", "kill -KILL $PPID"], "", "PENDING", None, id="a killed task"),
        pytest.param(["exit 75", "exit 75"], FOUR_FAILURES, "PENDING", None, id="a stop is no failure"),
        pytest.param([f"echo {STOPPED_BY_HAND}; exit 75", "exit 75"], "", "FAILED", 75, id="dalsegno stop"),
        pytest.param(["exit 69", "exit 69"], FOUR_FAILURES, "FAILED", 69, id="the fifth failure"),
        pytest.param([f"echo {RESUMED.format(20)}; exit 69", "exit 69"], FOUR_FAILURES, "PENDING", None, id="progress"),
    ],
)
def test_what_the_script_requeues(cluster, tmp_path, commands, earlier_output, state, code):
    job = submit_with_stub(cluster, tmp_path, commands, earlier_output=earlier_output)
    assert job.wait_for_end() == state, job.output
    assert job.output.startswith(earlier_output)
    if code is not None:
        assert job["ExitCode"] == f"{code}:0"


def test_a_cancelled_job_may_save_and_is_not_requeued(cluster, tmp_path):
    command = "trap 'sleep 1; echo saved; exit 75' TERM; echo ready; while :; do sleep 0.2; done"
    job = submit_with_stub(cluster, tmp_path, [command, command])
    cluster.wait_until(lambda: job.output.count("ready") == 2)
    cluster.run("scancel", job.id)
    assert job.wait_for_end() == "CANCELLED"
    assert job.output.count("saved") == 2, job.output
    assert job["Restarts"] == "0"


# A train.py whose ranks write down their variables in place of training.
PROGRAM = """
import json, os, sys, uuid
from pathlib import Path
from dalsegno.launch import rank

def write_variables(*arguments):
    Path(os.environ["OUT"], uuid.uuid4().hex).write_text(json.dumps(dict(os.environ)))
    return 0

rank._train = write_variables
rank.main()
"""
STEPS = {
    "no-srun": "",
    "task-a-gpu": "srun --ntasks-per-node=2 --ntasks=4 --distribution=cyclic --gpus-per-task=1",
    "task-a-node": "srun --ntasks-per-node=1 --ntasks=2 --gpus-per-node=2",
}


def test_train_py_gets_its_ranks_from_srun(cluster, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    lines = ["#!/bin/bash", "set -e"]
    for name, srun in STEPS.items():
        (tmp_path / name).mkdir()
        lines.append(f"OUT={tmp_path / name} {srun} {sys.executable} {tmp_path}/train.py tiny device=auto")
    (tmp_path / "job.sh").write_text("\n".join(lines))
    job = cluster.submit(script=tmp_path / "job.sh", options=["--ntasks-per-node=2", "--gpus-per-node=2"])
    assert job.wait_for_end() == "COMPLETED", job.output

    def seen(step, *names):
        ranks = [json.loads(path.read_text()) for path in (tmp_path / step).iterdir()]
        return sorted(tuple(variables.get(name) for name in names) for variables in ranks)

    assert seen("no-srun", "RANK", "WORLD_SIZE", "SLURM_NTASKS") == [(None, None, "4")]
    ports = set()
    for step, gpu_index in (("task-a-gpu", "0"), ("task-a-node", None)):
        assert seen(step, "RANK", "NODE_RANK", "LOCAL_RANK") == [tuple(row) for row in ("000", "101", "210", "311")]
        assert set(seen(step, "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR")) == {("4", "2", HOST)}
        assert set(seen(step, "DALSEGNO_GPU_INDEX")) == {(gpu_index,)}
        (port,) = set(seen(step, "MASTER_PORT"))
        ports.add(port)
    assert len(ports) == 2
