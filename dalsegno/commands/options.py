"""Arguments that several commands take."""

from typing import Annotated

from typer import Argument, Option

AsJson = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Config = Annotated[str, Argument(help="A YAML file, or the name of a shipped recipe.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Such as optimizer.lr=1e-3.")]
