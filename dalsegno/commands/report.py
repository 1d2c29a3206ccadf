"""The `report` command."""

from typing import Annotated

from typer import Argument, Option

from llm.stores.credentials import redact


def report(
    runs: Annotated[list[str], Argument(metavar="RUN...", help="Run folders, local or in an object store.")],
    out: Annotated[
        str | None,
        Option(
            metavar="FILE",
            help="The file to write. By default it is report.html, in the run folder if there is one local run, "
            "and otherwise in the current folder.",
        ),
    ] = None,
) -> None:
    """Write an HTML page that shows a run, or compares several."""
    from dalsegno.report.page import write_report

    print(redact(write_report(runs, out)))
