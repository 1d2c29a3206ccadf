"""Reading this process's place in the job from the environment variables of SLURM and Kubeflow Trainer."""

import os
import re
from dataclasses import dataclass

from dalsegno.planning.gpu_count import GPU_INDEX_VARIABLE, visible_gpus
from llm.errors import UserError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # from here up, SLURM's step ids stand for the batch script, salloc's shell and others
_PORTS = range(20000, 29000)  # below torch's default ports, and below Linux's ports for outgoing connections
_PORT_STRIDE = 1009  # between the steps of one job, so that they do not take the ports of the next jobs


@dataclass(frozen=True)
class SlurmTask:
    """One of the tasks that an `srun` has started."""

    tasks_per_node: list[int]  # for each node of the step
    node_rank: int
    local_rank: int
    address: str  # of the step's first node
    port: int

    @property
    def num_nodes(self) -> int:
        return len(self.tasks_per_node)

    @property
    def num_tasks(self) -> int:
        return sum(self.tasks_per_node)

    @property
    def shares_nodes(self) -> bool:
        """Whether srun has started one task a GPU, and not one a node."""
        return self.num_tasks > self.num_nodes

    @property
    def rank(self) -> int:
        """Not SLURM_PROCID: a node's ranks must be consecutive, also under `--distribution=cyclic`."""
        return sum(self.tasks_per_node[: self.node_rank]) + self.local_rank

    def rank_environment(self, address: str | None = None, port: int | None = None) -> dict[str, str]:
        """The variables that make this task one rank of the job, with no launcher in between."""
        if len(set(self.tasks_per_node)) > 1:
            raise UserError(
                f"Each node needs the same number of ranks, but srun has started {self.tasks_per_node} tasks on its "
                "nodes. Give it --ntasks-per-node."
            )
        variables = {
            "MASTER_ADDR": address or self.address,
            "MASTER_PORT": str(port or self.port),
            "WORLD_SIZE": str(self.num_tasks),
            "LOCAL_WORLD_SIZE": str(self.tasks_per_node[0]),
            "NODE_RANK": str(self.node_rank),
            "RANK": str(self.rank),
            "LOCAL_RANK": str(self.local_rank),
        }
        if visible_gpus() == 1:  # as under --gpus-per-task=1
            variables[GPU_INDEX_VARIABLE] = "0"
        return variables


def slurm_task() -> SlurmTask | None:
    """This process's task, or None if srun did not start it, as in a batch script or an interactive shell."""
    step = _number("SLURM_STEP_ID")
    if step is None or step >= _FIRST_SPECIAL_STEP or "SLURM_STEP_TASKS_PER_NODE" not in os.environ:
        return None
    if "SLURM_PTY_PORT" in os.environ and os.isatty(0):  # the shell of `srun --pty`, whose other tasks are idle
        return None

    tasks_per_node = _parse_task_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
    address = "127.0.0.1"
    if len(tasks_per_node) > 1:
        address = first_host(_slurm_variable("SLURM_STEP_NODELIST"))
    job = int(_slurm_variable("SLURM_JOB_ID"))
    return SlurmTask(
        tasks_per_node,
        node_rank=int(_slurm_variable("SLURM_NODEID")),
        local_rank=int(_slurm_variable("SLURM_LOCALID")),
        address=os.environ.get("MASTER_ADDR") or address,
        port=_number("MASTER_PORT") or _PORTS[(job + _PORT_STRIDE * step) % len(_PORTS)],
    )


def first_host(node_list: str) -> str:
    """The first name in one of SLURM's node lists: `gpu07` for `gpu[07-09,12],big3`."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.partition(",")[0]


def _parse_task_counts(text: str) -> list[int]:
    """`[8, 8, 8, 4]` for SLURM's `8(x3),4`."""
    counts: list[int] = []
    for entry in text.split(","):
        match = re.fullmatch(r"(\d+)(?:\(x(\d+)\))?", entry)
        if match is None:
            raise UserError(f"SLURM_STEP_TASKS_PER_NODE should look like 8(x3),4. It is {text!r}.")
        counts += [int(match[1])] * int(match[2] or 1)
    return counts


@dataclass(frozen=True)
class NodeOptions:
    """The options of `dalsegno train` that place a node in its job. None stands for one that is not given."""

    nodes: str | None = None
    node_rank: int | None = None
    nproc: int | None = None
    address: str | None = None
    port: int | None = None

    def with_defaults(self, defaults: "NodeOptions") -> "NodeOptions":
        if self.nodes == "1":  # a job of its own, whatever else the scheduler has started
            defaults = NodeOptions(nproc=defaults.nproc)
        return NodeOptions(
            nodes=defaults.nodes if self.nodes is None else self.nodes,
            node_rank=defaults.node_rank if self.node_rank is None else self.node_rank,
            nproc=self.nproc or defaults.nproc,
            address=self.address or defaults.address,
            port=self.port or defaults.port,
        )


def complete_options(given: NodeOptions, task: SlurmTask | None) -> NodeOptions:
    """Fill in the options that a launcher was not given, from Kubeflow Trainer's variables and then from srun's."""
    options = given.with_defaults(_kubeflow_options())
    if task is None or task.num_tasks == 1:
        return options

    is_fixed_size = options.nodes is not None and options.nodes.isdecimal()
    if is_fixed_size and options.node_rank is None and options.nodes not in ("1", str(task.num_tasks)):
        raise UserError(
            f"--nodes is {options.nodes}, but srun has started {task.num_tasks} tasks. Leave --nodes out, or give each "
            "task its --node-rank."
        )
    return options.with_defaults(NodeOptions(str(task.num_tasks), task.rank, None, task.address, task.port))


def task_is_a_rank(task: SlurmTask, given: NodeOptions, max_restarts: int) -> bool:
    """Whether `dalsegno train` should be one rank itself, and start none. Refuses options that need a launcher."""
    if not task.shares_nodes or given.node_rank is not None:
        return False
    if given.nodes is not None and ":" not in given.nodes:  # the user says that each task is a launcher
        return False

    if max_restarts > 0 or given.nodes is not None:
        raise UserError(
            "--max-restarts and --nodes MIN:MAX need one launcher on each node, which starts all of its ranks again. "
            "Here srun has started several tasks on a node, and it restarts none. Give it --ntasks-per-node=1."
        )
    if given.nproc not in (None, 1):
        raise UserError(
            f"srun has started several tasks on a node, so each is one rank and cannot start --nproc {given.nproc}. "
            "Leave --nproc out, or give srun --ntasks-per-node=1."
        )
    return True


def _kubeflow_options() -> NodeOptions:
    nproc = None
    if os.environ.get("PET_NPROC_PER_NODE") not in ("auto", "gpu", "cpu"):  # for those words, our own default holds
        nproc = _number("PET_NPROC_PER_NODE")
    return NodeOptions(
        nodes=os.environ.get("PET_NNODES") or None,
        node_rank=_number("PET_NODE_RANK"),
        nproc=nproc,
        address=os.environ.get("PET_MASTER_ADDR"),
        port=_number("PET_MASTER_PORT"),
    )


def _slurm_variable(name: str) -> str:
    if name not in os.environ:
        raise UserError(f"srun has started this process, but {name} is not set. Pass all SLURM_* variables on to it.")
    return os.environ[name]


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    if not text:
        return None
    if not text.isdecimal():
        raise UserError(f"The environment variable {name} must be a whole number. It is {text!r}.")
    return int(text)
