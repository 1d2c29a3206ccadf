"""Calculate the goodput of the `7b` recipe on 512 GPUs, from the costs that `benchmarks.goodput` has measured."""

from typing import Any, NamedTuple


class MeasuredCosts(NamedTuple):
    """What one rank of the tiny recipe took."""

    save_seconds: float  # that training loses to a save
    checkpoint_gb: float
    launch_seconds: float  # from a launch to the first finished step, with all imports


class Assumptions(NamedTuple):
    """What is not measured. Each failure is taken to cost a node, whose replacement starts with an empty disk."""

    gpus: int = 512
    gpus_per_node: int = 8
    seconds_between_failures: float = 3 * 3600
    seconds_to_notice: float = 12  # the heartbeats' time-out
    seconds_to_replace_node: float = 120
    seconds_to_start_gpus: float = 120  # CUDA, NCCL, the compile cache and the first step
    node_to_store_gb_per_second: float = 1.0
    store_gb_per_second: float = 25.0  # for all nodes together


def calculate_7b(costs: MeasuredCosts) -> dict[str, Any]:
    from dalsegno.config.load import load_config
    from dalsegno.planning.cluster import describe_cluster
    from dalsegno.planning.planner import plan

    assumed = Assumptions()
    cluster = describe_cluster("H100", assumed.gpus, assumed.gpus_per_node, None, None)
    return calculate(costs, assumed, plan(load_config("7b"), cluster, mfu=0.4)["checkpoint_gb"])


def calculate(costs: MeasuredCosts, assumed: Assumptions, checkpoint_gb: float) -> dict[str, Any]:
    """Goodput under hybrid sharding: each rank writes its share of a checkpoint, and each node reads all of it."""
    from llm.checkpoint.interval import young_interval

    num_nodes = assumed.gpus // assumed.gpus_per_node
    node_gb_per_second = min(assumed.node_to_store_gb_per_second, assumed.store_gb_per_second / num_nodes)
    upload = checkpoint_gb / num_nodes / node_gb_per_second
    download = checkpoint_gb / node_gb_per_second
    save_cost = costs.save_seconds / costs.checkpoint_gb * checkpoint_gb / assumed.gpus
    interval = max(young_interval(save_cost, assumed.seconds_between_failures), upload)

    recovery = assumed.seconds_to_notice + assumed.seconds_to_replace_node
    recovery += costs.launch_seconds + assumed.seconds_to_start_gpus + download
    repeated = interval / 2 + upload  # a checkpoint that is not yet uploaded is lost with the node
    share_after_failures = 1 - (recovery + repeated) / assumed.seconds_between_failures
    return {
        "basis": "calculated, not measured",
        "goodput": share_after_failures * (1 - save_cost / interval),
        "recovery_seconds": recovery,
        "download_seconds": download,
        "repeated_seconds": repeated,
        "save_cost_seconds": save_cost,
        "save_interval_seconds": interval,
        "checkpoint_gb": checkpoint_gb,
        "assumptions": assumed._asdict(),
    }
