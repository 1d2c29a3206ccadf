"""The commands that write or check stored data: `prepare`, `merge` and `inspect`."""

import contextlib
import gc
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from dalsegno.commands.options import AsJson, Out
from dalsegno.commands.printing import show
from llm.errors import EXIT_FAILED, UserError

if TYPE_CHECKING:
    from llm.config.data import PrepareConfig
    from llm.data.prepare.job import Part


def prepare(
    inputs: Annotated[list[str], Argument(help="Files, folders, globs, object-store URLs or hf://datasets/...")],
    out: Out,
    tokenizer: Annotated[
        str | None,
        Option(
            help="A Hugging Face or tiktoken name, the path of a tokenizer, `bytes`, "
            "or train:N to train one with N tokens. Required, except with --append."
        ),
    ] = None,
    seq_len: Annotated[
        int | None, Option(min=2, help="The number of tokens in each stored sequence. Required, except with --append.")
    ] = None,
    val_fraction: Annotated[
        float | None, Option(help="The share of documents to hold out for validation; by default 0.01.")
    ] = None,
    val: Annotated[list[str] | None, Option(help="An input to use only for validation; may be repeated.")] = None,
    text_field: Annotated[str | None, Option(help="The field or column that holds the text.")] = None,
    prompt_field: Annotated[
        str | None, Option(help="With --response-field: the field that the model reads but is not trained on.")
    ] = None,
    response_field: Annotated[
        str | None, Option(help="With --prompt-field: the field that the model is trained on.")
    ] = None,
    format: Annotated[
        str | None,
        Option(help="If the file names do not tell it: jsonl, json, csv, parquet, arrow, text, bin, npy or pt."),
    ] = None,
    encoding: Annotated[
        str | None, Option(help="The encoding of text that is neither UTF-8 nor UTF-16, such as cp1252.")
    ] = None,
    text_unit: Annotated[str, Option(help="What one document is in plain text: file, paragraph or line.")] = "file",
    token_dtype: Annotated[
        str | None, Option(help="For token files with no header or index: uint8, uint16, uint32, int32 or int64.")
    ] = None,
    pad_id: Annotated[
        int | None, Option(help="The token id that pads tokenized sequences with no attention mask, or -1 for none.")
    ] = None,
    splits: Annotated[bool, Option(help="Keep a folder's validation and test files out of training.")] = True,
    subset: Annotated[str | None, Option(help="Which config of a Hugging Face data set to read.")] = None,
    input_rules: Annotated[int, Option(help="With 1, files are chosen and read as in release 1.")] = 2,
    eos: Annotated[bool, Option(help="End each document with the end-of-text token.")] = True,
    bos: Annotated[bool, Option(help="Start each document with the start-of-text token.")] = False,
    eos_token: Annotated[str | None, Option(help="The end-of-text token, if it is not the tokenizer's own.")] = None,
    skip_bad_records: Annotated[
        bool, Option("--skip-bad-records", help="Skip and count unreadable records, instead of stopping at the first.")
    ] = False,
    max_record_size: Annotated[str, Option(help="The size of the largest record to read.")] = "512mib",
    shard_size: Annotated[str, Option(help="The size of each shard.")] = "32mib",
    part: Annotated[
        str, Option(metavar="I/N", help="Prepare only part I of N, to share the work. Then run `dalsegno merge`.")
    ] = "1/1",
    workers: Annotated[
        int | None, Option(min=1, help="The number of tokenizing threads; by default one for each core.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace any data set that is already at --out.")] = False,
    append: Annotated[
        bool,
        Option("--append", help="Add the files that the data set at --out does not hold yet, and keep all it has."),
    ] = False,
    messages_field: Annotated[
        str | None, Option(help="The field that holds a conversation, if it is not `messages` or `conversations`.")
    ] = None,
    chat_template: Annotated[
        str | None, Option(help="For conversations: a Jinja file, or another tokenizer whose chat template to use.")
    ] = None,
    pack: Annotated[
        bool, Option(help="Pack several conversations or examples into each sequence, with no attention across them.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Tokenize documents into shards for training.

    If it is interrupted, run the same command again to finish.
    """
    options = dict(locals())
    from llm.data.prepare import pipeline
    from llm.data.prepare.append import append as append_files
    from llm.data.prepare.job import WHOLE_INPUT, PrepareJob

    config = _build_prepare_config(options)
    gc.freeze()  # reading makes many small objects, and each collection would walk through all that is imported
    with _progress_bar() as update_progress:
        if append:
            if overwrite or _parse_part(part) != WHOLE_INPUT:
                raise UserError("--append cannot be combined with --overwrite or --part.")
            result = append_files(inputs, out, config, seq_len, val or (), workers=workers, progress=update_progress)
        elif tokenizer is None or seq_len is None:
            raise UserError(f"Missing option {'--tokenizer' if tokenizer is None else '--seq-len'}.")
        else:
            job = PrepareJob(inputs, seq_len, config, val or (), _parse_part(part), out=out)
            result = pipeline.prepare(job, out, workers=workers, overwrite=overwrite, progress=update_progress)
    show(result, as_json)


def _build_prepare_config(options: dict[str, Any]) -> "PrepareConfig":
    """Build the config from the options that have its fields' names. An error names the option, not the field."""
    from pydantic import ValidationError

    from llm.config.data import PrepareConfig

    try:
        return PrepareConfig(**{name: options[name] for name in PrepareConfig.model_fields})
    except ValidationError as error:
        lines = []
        for problem in error.errors():
            message = problem["msg"].removeprefix("Value error, ")
            line = ": ".join([*map(str, problem["loc"]), message])
            lines.append("--" + line.replace("_", "-"))
        raise UserError("\n".join(lines)) from None


def _parse_part(text: str) -> "Part":
    from llm.data.prepare.job import Part

    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise UserError(f"--part {text}: give I/N with I from 1 to N, as in 2/8.")
    return Part(int(index), int(count))


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[int, int], None]]:
    """Show a progress bar if stderr is a terminal. Yields a function that takes the bytes read and their total."""
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("Tokenizing", total=None)
        yield lambda bytes_read, total_bytes: bar.update(task, completed=bytes_read, total=total_bytes)


def merge(
    folder: Annotated[str, Argument(help="The --out to which all the parts were written.")], as_json: AsJson = False
) -> None:
    """Join the parts from `prepare --part` into one data set."""
    from llm.data.prepare.merge import merge as merge_parts

    show(merge_parts(folder), as_json)


def inspect(
    path: Annotated[str, Argument(help="A data set, a run folder, a checkpoint or an exported model.")],
    rows: Annotated[int, Option(min=0, help="How many of a data set's first sequences to show as text.")] = 2,
    max_shards: Annotated[
        int | None, Option(min=1, help="Verify only this many shards of each split, evenly spread. By default, all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Describe a data set, run or model, and verify its checksums.

    The exit code is 1 if anything is damaged.
    """
    from dalsegno.commands import inspection

    result = inspection.inspect(path, rows, max_shards)
    show(result, as_json)
    raise typer.Exit(0 if result["ok"] else EXIT_FAILED)
