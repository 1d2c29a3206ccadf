"""The `doctor` command."""

import json
from typing import Annotated

import typer
from typer import Argument, Option

from dalsegno.commands.options import AsJson, NodeRank
from llm.errors import EXIT_FAILED
from llm.stores.credentials import redact

_CPU_RANKS = 2  # the fewest that exercise collectives


def doctor(
    arguments: Annotated[
        list[str] | None,
        Argument(
            metavar="[CONFIG] [KEY=VALUE]...",
            help="A config and overrides, as for train. With no config, only the machine is checked.",
        ),
    ] = None,
    nproc: Annotated[
        int | None,
        Option("-n", "--nproc", min=1, help="Ranks to start on this node; by default one for each GPU, or 2 on a CPU."),
    ] = None,
    nodes: Annotated[int, Option(min=1, help="The number of nodes that run this command together.")] = 1,
    node_rank: NodeRank = 0,
    # These do not default to MASTER_ADDR and MASTER_PORT, which may belong to a job that is running.
    master_addr: Annotated[str | None, Option(help="The address of node 0.")] = None,
    master_port: Annotated[int | None, Option(help="A port on node 0 that no job is using.")] = None,
    timeout: Annotated[
        float | None, Option(min=1, help="Seconds allowed for each check; by default 30, or 180 if it compiles.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check that this machine is fit for a run.

    Each failed check says how to fix it, and the exit code is then 1.
    """
    from dalsegno.doctor.diagnosis import diagnose, format_report, read_arguments
    from dalsegno.launch.launcher import LaunchConfig
    from dalsegno.planning.gpu_count import visible_gpus

    config, left_out = read_arguments(arguments or [], timeout)
    num_gpus = 0 if config.device == "cpu" else visible_gpus()
    nproc = nproc or num_gpus or _CPU_RANKS
    launch_config = LaunchConfig(nproc, nodes, node_rank, master_addr, master_port)

    report = redact(diagnose(config, launch_config, timeout, left_out))
    text = json.dumps(report, indent=2) if as_json else format_report(report)
    print(text, flush=True)
    if not report["ok"]:
        raise typer.Exit(EXIT_FAILED)
