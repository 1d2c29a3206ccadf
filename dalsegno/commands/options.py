"""Arguments and options that several commands take."""

from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Config = Annotated[str, Argument(help="A YAML file, or the name of a shipped recipe, such as tiny or 1b.")]
Overrides = Annotated[
    list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Config keys to override, such as optimizer.lr=1e-3.")
]
Out = Annotated[str, Option(help="Where to write: a folder or an object-store URL.")]
NodeRank = Annotated[int, Option(min=0, help="This node's index, from 0.")]


def default_nproc(device: str) -> int:
    """Return the number of ranks to start when --nproc is not given: one for each GPU, or one on a CPU."""
    from dalsegno.planning.gpu_count import visible_gpus

    if device == "cpu":
        return 1
    return max(visible_gpus(), 1)
