"""What `dalsegno train` and train.py make of a scheduler's variables. tests/deploy runs them under a real SLURM."""

import os
import signal
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from dalsegno.commands.cli import app
from dalsegno.launch.launcher import LaunchConfig
from dalsegno.launch.schedulers import first_host, slurm_task
from dalsegno.launch.srun import join_srun_job
from dalsegno.planning import machine
from llm.errors import UserError

BATCH_SCRIPT = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", "SLURM_NODEID": "0"}
TASK_A_NODE = BATCH_SCRIPT | {
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NODELIST": "gpu[07-08]",
    "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "0",
}
TASK_A_GPU = TASK_A_NODE | {"SLURM_STEP_TASKS_PER_NODE": "2(x2)", "SLURM_LOCALID": "1"}
SALLOC_SHELL = TASK_A_GPU | {"SLURM_STEP_ID": "4294967290"}
KUBEFLOW = {
    "PET_NNODES": "2",
    "PET_NODE_RANK": "1",
    "PET_NPROC_PER_NODE": "2",
    "PET_MASTER_ADDR": "pod-0",
    "PET_MASTER_PORT": "29500",
}


@pytest.fixture(autouse=True)
def _own_environment():
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=""):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "PET_", "MASTER_")) or name.endswith(("RANK", "WORLD_SIZE")):
                del os.environ[name]
        yield


def train(variables, options=""):
    """Run `dalsegno train`. Returns the launcher's config, or the environment of the rank that the command became."""
    os.environ.update(variables)
    with (
        mock.patch("dalsegno.launch.launcher.launch", return_value=0) as launch,
        mock.patch("dalsegno.launch.supervisor.supervise") as supervise,
        mock.patch("dalsegno.messages.configure_logging"),
        mock.patch.object(signal, "pthread_sigmask"),
        mock.patch.object(os, "execve", side_effect=SystemExit(0)) as execve,
    ):
        result = CliRunner().invoke(app, ["train", "tiny", *options.split()], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    if execve.called:
        return execve.call_args.args[2]
    return (launch.call_args or supervise.call_args).args[1]


@pytest.mark.parametrize(
    ("variables", "options", "expected"),
    [
        (BATCH_SCRIPT, "", LaunchConfig(1)),
        (SALLOC_SHELL, "", LaunchConfig(1)),
        (TASK_A_NODE, "-n 2", LaunchConfig(2, 2, 1, "gpu07", 20077)),
        (TASK_A_NODE, "--nodes 1:2 --max-restarts 3", LaunchConfig(1, 2, 1, "gpu07", 20077)),
        (TASK_A_NODE, "--node-rank 0 --master-addr a --master-port 5", LaunchConfig(1, 2, 0, "a", 5)),
        # Release 1's script:
        (
            TASK_A_NODE | {"MASTER_ADDR": "a", "MASTER_PORT": "5"},
            "--nodes 2 --node-rank 1",
            LaunchConfig(1, 2, 1, "a", 5),
        ),
        (TASK_A_NODE, "--nodes 1", LaunchConfig(1)),
        (TASK_A_GPU, "--nodes 1", LaunchConfig(1)),
        (TASK_A_GPU, "--nodes 4 --node-rank 2", LaunchConfig(1, 4, 2, "gpu07", 20077)),
        (KUBEFLOW, "", LaunchConfig(2, 2, 1, "pod-0", 29500)),
        (KUBEFLOW | {"PET_NPROC_PER_NODE": "auto"}, "--node-rank 0", LaunchConfig(1, 2, 0, "pod-0", 29500)),
    ],
)
def test_the_launchers_place(variables, options, expected):
    assert train(variables, options) == expected


def test_with_one_task_a_gpu_the_command_is_the_rank():
    environment = train(TASK_A_GPU, "--grace 40 --master-port 5")
    expected = {"RANK": "3", "LOCAL_RANK": "1", "NODE_RANK": "1", "WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2"}
    expected |= {"MASTER_ADDR": "gpu07", "MASTER_PORT": "5", "DALSEGNO_GRACE": "40.0"}
    assert {name: environment[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("variables", "options", "reason"),
    [
        (TASK_A_GPU, "--max-restarts 1", "need one launcher on each node"),
        (TASK_A_GPU, "--nodes 1:2", "need one launcher on each node"),
        (TASK_A_GPU, "-n 2", "cannot start --nproc 2"),
        (TASK_A_GPU, "--nodes 2", "--nodes is 2, but srun has started 4 tasks"),
        (TASK_A_GPU | {"SLURM_STEP_TASKS_PER_NODE": "3,2(x2)"}, "", r"\[3, 2, 2\] tasks"),
        (KUBEFLOW | {"PET_NODE_RANK": "one"}, "", "PET_NODE_RANK must be a whole number"),
    ],
)
def test_what_cannot_work_is_refused(variables, options, reason):
    with pytest.raises(UserError, match=reason):
        train(variables, options)


@pytest.mark.parametrize(
    "variables",
    [BATCH_SCRIPT, SALLOC_SHELL, TASK_A_NODE | {"RANK": "5", "WORLD_SIZE": "16"}],
    ids=["batch script", "salloc", "srun torchrun or srun composer"],
)
def test_train_py_leaves_alone_what_srun_did_not_start(variables):
    os.environ.update(variables)
    before = dict(os.environ)
    join_srun_job(["tiny"])
    assert os.environ == before


def test_an_interactive_shell_is_no_task_but_an_srun_from_it_is():
    os.environ.update(TASK_A_GPU, SLURM_PTY_PORT="1234")
    with mock.patch.object(os, "isatty", return_value=True):
        assert slurm_task() is None
    with mock.patch.object(os, "isatty", return_value=False):
        assert slurm_task().rank == 3


def test_a_world_size_that_contradicts_srun_is_refused():
    os.environ.update(TASK_A_GPU, WORLD_SIZE="8")
    with pytest.raises(UserError, match="WORLD_SIZE is 8, but this srun gives 4 ranks"):
        join_srun_job(["tiny"])


@pytest.mark.parametrize(("visible", "index"), [("5", 0), ("4,5", 1)])
def test_a_task_finds_its_gpu_among_those_it_sees(visible, index):
    os.environ.update(TASK_A_GPU, CUDA_VISIBLE_DEVICES=visible)
    join_srun_job(["tiny"])
    with (
        mock.patch.multiple(torch.cuda, device_count=lambda: len(visible.split(",")), set_device=mock.DEFAULT),
        mock.patch.object(machine, "check_torch_supports"),
    ):
        assert machine.pick_device("gpu") == torch.device("cuda", index)
    assert os.environ["LOCAL_RANK"] == "1"


def test_neighbouring_jobs_and_steps_get_different_ports():
    ports = set()
    for job in range(8900, 9100):
        for step in range(8):
            os.environ.update(TASK_A_NODE, SLURM_JOB_ID=str(job), SLURM_STEP_ID=str(step))
            ports.add(slurm_task().port)
    assert len(ports) == 200 * 8


@pytest.mark.parametrize(
    ("node_list", "host"),
    [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07-09,12],big3", "gpu07"), ("r[2,4]-n[08-11].ib", "r2-n08.ib")],
)
def test_the_first_host_of_a_node_list(node_list, host):
    assert first_host(node_list) == host
