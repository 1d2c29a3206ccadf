"""The report command."""

from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders, local or in an object store.")],
    out: Annotated[
        str | None,
        Option(metavar="FILE", help="By default report.html: in the folder of a single local run, or else here."),
    ] = None,
) -> None:
    """Show a run, or compare several, on one HTML page."""
    from dalsegno.report.page import write_report
    from llm.stores.credentials import redact

    print(redact(write_report(runs, out)))


COMMANDS: list = [report]
