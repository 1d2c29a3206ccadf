"""Commands that make or check what is stored."""

import gc
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from dalsegno.commands.options import AsJson
from dalsegno.commands.printing import show
from llm.errors import EXIT_FAILED, UserError


def prepare(
    inputs: Annotated[list[str], Argument(help="Files, folders, globs, object-store URLs or hf://datasets/...")],
    out: Annotated[str, Option(help="A folder or an object-store URL.")],
    tokenizer: Annotated[str, Option(help="A Hugging Face or tiktoken name, a local tokenizer, bytes, or train:N.")],
    seq_len: Annotated[int, Option(min=2, help="Tokens in a row.")],
    val_fraction: Annotated[
        float | None, Option(help="The share of documents for validation; by default 0.01.")
    ] = None,
    val: Annotated[list[str] | None, Option(help="An input that is all for validation; may be repeated.")] = None,
    text_field: Annotated[str | None, Option(help="The field or column that holds the text.")] = None,
    prompt_field: Annotated[str | None, Option(help="With --response-field: text that is read, not scored.")] = None,
    response_field: Annotated[str | None, Option(help="With --prompt-field: text that is scored.")] = None,
    format: Annotated[str | None, Option(help="jsonl, json, csv, parquet, arrow, text, bin, npy or pt.")] = None,
    encoding: Annotated[str | None, Option(help="For text that is neither UTF-8 nor UTF-16, such as cp1252.")] = None,
    text_unit: Annotated[str, Option(help="One document in plain text: a file, paragraph or line.")] = "file",
    eos: Annotated[bool, Option(help="End each document with the end-of-text token.")] = True,
    bos: Annotated[bool, Option(help="Start each document with the start-of-text token.")] = False,
    eos_token: Annotated[str | None, Option(help="The end-of-text token, if not the tokenizer's own.")] = None,
    skip_bad_records: Annotated[bool, Option("--skip-bad-records", help="Count bad records and go on.")] = False,
    max_record_size: Annotated[str, Option(help="The largest record that is read.")] = "512mib",
    shard_size: Annotated[str, Option(help="The size of a shard.")] = "32mib",
    part: Annotated[str, Option(metavar="I/N", help="Prepare only part I of N; then run `dalsegno merge`.")] = "1/1",
    workers: Annotated[int | None, Option(min=1, help="Tokenizing threads; by default one a core.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace whatever data set is at --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Tokenize documents into shards. Run it again to finish after an interruption."""
    given = dict(locals())
    from pydantic import ValidationError
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    from llm.config.data import PrepareConfig
    from llm.data.prepare import pipeline
    from llm.data.prepare.job import Part, PrepareJob

    try:
        settings = PrepareConfig(**{key: given[key] for key in PrepareConfig.model_fields})
    except ValidationError as error:
        problems = [": ".join([*map(str, e["loc"]), e["msg"].removeprefix("Value error, ")]) for e in error.errors()]
        raise UserError("\n".join(f"--{problem.replace('_', '-')}" for problem in problems)) from None
    index, _, count = part.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise UserError(f"--part {part}: give I/N with I from 1 to N, as in 2/8.")
    job = PrepareJob(inputs, seq_len, settings, val or (), Part(int(index), int(count)), out=out)
    gc.freeze()  # reading makes many small objects, and each collection would walk through all that is imported
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Tokenizing", total=None)
        result = pipeline.prepare(
            job,
            out,
            workers=workers,
            overwrite=overwrite,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    show(result, as_json)


def merge(folder: Annotated[str, Argument(help="The --out of the parts.")], as_json: AsJson = False) -> None:
    """Make one data set of the parts from `prepare --part`."""
    from llm.data.prepare import merge as merging

    show(merging.merge(folder), as_json)


def inspect(
    path: Annotated[str, Argument(help="A data set, a run folder or a checkpoint.")],
    rows: Annotated[int, Option(min=0, help="How many of a data set's rows to decode.")] = 2,
    as_json: AsJson = False,
) -> None:
    """Describe what is stored, and verify its checksums. Exits with 1 if anything is damaged."""
    from dalsegno.commands import inspection

    result = inspection.inspect(path, rows)
    show(result, as_json)
    raise typer.Exit(0 if result["ok"] else EXIT_FAILED)
