"""Making each task of `srun` the right kind of process, whichever command it was given.

With one task a GPU, `dalsegno train` becomes a rank. With one task a node, `python train.py` becomes a launcher.
"""

import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from dalsegno.launch.launcher import DEFAULT_GRACE, RANK_MODULE, LaunchConfig, Launcher
from dalsegno.launch.schedulers import slurm_task
from dalsegno.planning.gpu_count import visible_gpus
from dalsegno.training.signals import GRACE_VARIABLE, STOP_SIGNALS
from llm.errors import UserError


def become_rank(arguments: Sequence[str], variables: dict[str, str], grace: float) -> NoReturn:
    """Replace this process with the rank that `variables` describe."""
    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # so that none arrives before the rank listens
    environment = os.environ | variables | {GRACE_VARIABLE: str(grace)}
    os.execve(sys.executable, [sys.executable, "-P", "-m", RANK_MODULE, *arguments], environment)


def join_srun_job(arguments: Sequence[str]) -> None:
    """Give this process its rank, if srun started it with no launcher in between.

    If it is the only task on a node with several GPUs, it runs its own program once for each of them, and then exits.
    """
    if "RANK" in os.environ:  # from torchrun, composer, our launcher or the user
        return
    task = slurm_task()
    if task is None:
        return

    ranks_per_task = 1
    if not task.shares_nodes and visible_gpus() > 1 and not _trains_on_cpu(arguments):
        ranks_per_task = visible_gpus()
    world_size = task.num_tasks * ranks_per_task
    if os.environ.get("WORLD_SIZE", str(world_size)) != str(world_size):
        raise UserError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this srun gives {world_size} ranks. "
            "Unset it, or set RANK too."
        )

    if ranks_per_task > 1:
        launcher = Launcher(RANK_MODULE, arguments, float(os.environ.get(GRACE_VARIABLE, DEFAULT_GRACE)))
        launcher.command = [sys.executable, *sys.orig_argv[1:]]  # the program may add callbacks of its own
        config = LaunchConfig(ranks_per_task, task.num_nodes, task.node_rank, task.address, task.port)
        sys.exit(launcher.run(config).exit_code)
    if world_size > 1:
        os.environ.update(task.rank_environment())
        os.environ.setdefault(GRACE_VARIABLE, str(DEFAULT_GRACE))


def _trains_on_cpu(arguments: Sequence[str]) -> bool:
    from dalsegno.config.load import load_config

    return load_config(arguments[0], arguments[1:]).device == "cpu"
