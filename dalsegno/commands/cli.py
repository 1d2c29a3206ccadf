"""The `dalsegno` command."""

import sys
import traceback
from typing import Annotated, Any

import typer
from typer import Option

from dalsegno import __version__, messages
from dalsegno.commands import data, doctor, models, report, training
from llm.errors import RunError
from llm.stores.credentials import redact

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
COMMANDS: list[Any] = [training.train, training.plan, data.prepare, data.merge, *models.COMMANDS, *report.COMMANDS]
for command in (*COMMANDS, data.inspect, doctor.doctor):
    app.command()(command)


def _version(wanted: bool) -> None:
    if wanted:
        print(f"dalsegno {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, Option("--version", callback=_version, help="Print the version.")] = False,
) -> None:
    """Pre-train language models, and lose nothing when the job is killed."""


def main() -> None:
    messages.configure_logging()
    try:
        app()
    except (RunError, OSError) as error:
        sys.exit(messages.report_error(error))
    except Exception:
        sys.exit(redact(traceback.format_exc()))
