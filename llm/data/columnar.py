"""Parquet and Arrow files."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from llm.config.data import PrepareConfig
from llm.data.inputs import InputFile, on_disk
from llm.data.records import SAMPLE_ROWS, Record, choose_fields, too_long
from llm.errors import UserError

_AT_ONCE = 256  # rows


def read_columnar(stream: io.BufferedReader, file: InputFile, config: PrepareConfig) -> Iterator[Record]:
    """Only the columns that hold the content are read."""
    with _seekable(stream, file) as source:
        first = (batch[:SAMPLE_ROWS].to_pylist() for batch in _batches(source, file, None) if len(batch))
        fields = choose_fields(next(first, []), config, file.name)
        for place, row in _rows(source, file, list(fields.names)):
            fits = sum(len(value) for value in row.values() if isinstance(value, str)) <= config.max_record_size
            yield place, fields.content(row) if fits else too_long(config.max_record_size)


def columnar_rows(stream: io.BufferedReader, file: InputFile) -> Iterator[tuple[str, Any]]:
    with _seekable(stream, file) as source:
        yield from _rows(source, file, None)


@contextlib.contextmanager
def _seekable(stream: io.BufferedReader, file: InputFile) -> Iterator[Any]:
    import pyarrow

    try:
        if stream.seekable():
            yield stream
        else:
            with on_disk(stream) as path, open(path, "rb") as copy:
                yield copy
    except pyarrow.ArrowException as error:
        raise UserError(f"{file.name} is not a readable {file.format.title()} file: {error}") from None


def _batches(source: Any, file: InputFile, columns: list[str] | None) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    source.seek(0)
    if file.format == "parquet":
        yield from pyarrow.parquet.ParquetFile(source, buffer_size=2**20).iter_batches(_AT_ONCE, columns=columns)
    elif source.peek(6)[:6] == b"ARROW1":
        table = pyarrow.ipc.open_file(source)
        yield from (table.get_batch(index) for index in range(table.num_record_batches))
    else:
        yield from pyarrow.ipc.open_stream(source)


def _rows(source: Any, file: InputFile, columns: list[str] | None) -> Iterator[tuple[str, Any]]:
    batches = (batch if columns is None else batch.select(columns) for batch in _batches(source, file, columns))
    slices = (batch[at : at + _AT_ONCE] for batch in batches for at in range(0, len(batch), _AT_ONCE))
    for number, row in enumerate((row for part in slices for row in part.to_pylist()), 1):
        yield f"row {number}", row
