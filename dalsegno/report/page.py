"""Runs, style and script in one HTML file, whose policy lets nothing else load or run."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib import resources
from string import Template
from typing import Any

from dalsegno import __version__
from dalsegno.report.runs import describe_run
from llm.errors import UserError
from llm.stores import open_store

REPORT = "report.html"


def write_report(locations: Sequence[str], out: str | None = None) -> str:
    """Returns where the page went: by default into the folder of a single local run, or else the present one."""
    stores = [open_store(location) for location in locations]
    if out is None:
        out = str(stores[0].local_path(REPORT) or REPORT) if len(stores) == 1 else REPORT
    if not out.lower().endswith((".html", ".htm")):
        raise UserError(f"--out needs a file name that ends in .html, not {out!r}.")
    folder, slash, name = out.rpartition("/")
    target = open_store(folder + slash or ".")
    target.write(name, render([describe_run(store) for store in stores]))
    return out


def render(runs: list[dict[str, Any]]) -> bytes:
    files = resources.files(__package__)
    style = (files / "page.css").read_text("utf-8")
    script = "\n".join((files / name).read_text("utf-8") for name in ("charts.js", "page.js"))
    policy = [
        "default-src 'none'",
        f"script-src {_digest(script)}",
        f"style-src {_digest(style)}",
        "img-src data:",  # for the empty icon, without which a browser asks for one
        "base-uri 'none'",
        "form-action 'none'",
        "require-trusted-types-for 'script'",
    ]
    # With no `<` in it, the data can neither end its element nor open a comment.
    data = json.dumps(runs, separators=(",", ":"), allow_nan=False).replace("<", r"\u003c")
    page = Template((files / "page.html").read_text("utf-8"))
    return page.substitute(
        policy="; ".join(policy), style=style, script=script, data=data, version=__version__
    ).encode()


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
