"""The doctor command."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from dalsegno.commands.options import AsJson
from llm.errors import EXIT_FAILED
from llm.stores.credentials import redact


def doctor(
    arguments: Annotated[
        list[str] | None,
        Argument(metavar="[CONFIG] [KEY=VALUE]...", help="As for train. With no config, only the machine is checked."),
    ] = None,
    ranks: Annotated[
        int | None, Option("-n", "--nproc", min=1, help="Ranks on this node; by default one a GPU, or two on a CPU.")
    ] = None,
    nodes: Annotated[int, Option(min=1, help="Nodes that run this command together.")] = 1,
    node_rank: Annotated[int, Option(min=0, help="This node's number, from 0.")] = 0,
    # Not from MASTER_ADDR and MASTER_PORT, which may be those of a job that is running.
    master_addr: Annotated[str | None, Option(help="The address of node 0.")] = None,
    master_port: Annotated[int | None, Option(help="A port on node 0 that no job is using.")] = None,
    timeout: Annotated[
        float | None, Option(min=1, help="Seconds for each check; by default 30, or 180 where it compiles.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine is fit for a run. Each failure names its cure, and the exit code is then 1."""
    from dalsegno.doctor.diagnosis import diagnose, format_report, read_arguments
    from dalsegno.launch.launcher import LaunchConfig
    from dalsegno.planning.gpu_count import visible_gpus

    config, left_out = read_arguments(arguments or [], timeout)
    gpus = 0 if config.device == "cpu" else visible_gpus()
    placement = LaunchConfig(ranks or gpus or 2, nodes, node_rank, master_addr, master_port)
    report = redact(diagnose(config, placement, timeout, left_out))
    print(json.dumps(report, indent=2) if as_json else format_report(report), flush=True)
    if not report["ok"]:
        raise typer.Exit(EXIT_FAILED)
