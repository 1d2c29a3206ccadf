"""Commands that take a config."""

from typing import Annotated

import typer
from typer import Option

from dalsegno import messages
from dalsegno.commands.options import AsJson, Config, Overrides
from dalsegno.commands.printing import show


def train(
    config: Config,
    overrides: Overrides = None,
    ranks: Annotated[
        int | None, Option("-n", "--nproc", min=1, help="Ranks on this node; by default one a GPU.")
    ] = None,
    grace: Annotated[float, Option(min=1, help="Seconds from a stop signal until the ranks are killed.")] = 300,
    nodes: Annotated[int, Option(min=1, help="Nodes in the job.")] = 1,
    node_rank: Annotated[int, Option(min=0, help="This node's number, from 0.")] = 0,
    master_addr: Annotated[str | None, Option(envvar="MASTER_ADDR", help="The address of node 0.")] = None,
    master_port: Annotated[int | None, Option(envvar="MASTER_PORT", help="A free port on node 0.")] = None,
) -> None:
    """Train, or resume from the newest checkpoint. Exit code 75 means stopped and safe to run again.

    Every config key is in docs/config-reference.md, which `python -m dalsegno.config.reference` also prints.
    """
    from dalsegno.config.errors import conflicts_as_user_error
    from dalsegno.config.load import load_config
    from dalsegno.launch.launcher import LaunchConfig, launch
    from dalsegno.planning.gpu_count import visible_gpus

    messages.configure_logging(quiet=True)  # rank 0 reads the config again, and says what there is to say
    settings = load_config(config, overrides or ())
    ranks = ranks or (1 if settings.device == "cpu" else max(visible_gpus(), 1))
    with conflicts_as_user_error():
        settings.check_ranks(nodes * ranks, ranks)
    placement = LaunchConfig(ranks, nodes, node_rank, master_addr, master_port)
    raise typer.Exit(launch([config, *(overrides or ())], placement, grace))


def plan(
    config: Config,
    overrides: Overrides = None,
    device: Annotated[str, Option(help="A GPU's name, such as A100, or cpu.")] = "H100",
    count: Annotated[int, Option("-n", "--devices", min=1, help="How many, over all nodes.")] = 1,
    per_node: Annotated[int, Option(min=1, help="How many in a node.")] = 8,
    memory_gb: Annotated[float | None, Option(min=0.001, help="Of one device, if not its data sheet's.")] = None,
    tflops: Annotated[float | None, Option(min=0.001, help="Of one device, if not its data sheet's.")] = None,
    mfu: Annotated[float, Option(min=0.001, max=1, help="The share of that rate which the time assumes.")] = 0.4,
    as_json: AsJson = False,
) -> None:
    """Work out parameters, memory and time without training, and suggest a layout that fits."""
    from dalsegno.config.load import load_config

    settings = load_config(config, overrides or ())

    from dalsegno.planning import planner

    show(planner.plan(settings, planner.describe_cluster(device, count, per_node, memory_gb, tflops), mfu), as_json)
