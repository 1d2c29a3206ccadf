"""Reads Parquet and Arrow files."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from llm.config.data import PrepareConfig
from llm.data.prepare.input_file import InputFile, temporary_copy
from llm.data.prepare.records import NUM_SAMPLE_ROWS, RawRow, Record, choose_fields, record_too_long
from llm.errors import UserError

COLUMNAR_FORMATS = ("parquet", "arrow")
_ROWS_PER_BATCH = 256
_ARROW_FILE_MAGIC = b"ARROW1"  # Arrow's streaming format has none


def read_columnar_records(stream: io.BufferedReader, file: InputFile, config: PrepareConfig) -> Iterator[Record]:
    """Yield each row's content. Only the columns that hold it are read."""
    with _open_seekable(stream, file) as source:
        fields = choose_fields(_first_rows(source, file), config, file.name)
        for location, row in _read_rows(source, file, list(fields.names)):
            text_size = sum(len(value) for value in row.values() if isinstance(value, str))
            if text_size > config.max_record_size:
                yield Record(location, record_too_long(config.max_record_size))
            else:
                yield Record(location, fields.extract(row))


def read_columnar_rows(stream: io.BufferedReader, file: InputFile) -> Iterator[RawRow]:
    """Yield each row with all its columns."""
    with _open_seekable(stream, file) as source:
        yield from _read_rows(source, file, columns=None)


@contextlib.contextmanager
def _open_seekable(stream: io.BufferedReader, file: InputFile) -> Iterator[io.BufferedReader]:
    """Provide the stream, or a temporary copy if it cannot seek, and turn pyarrow's errors into a UserError."""
    import pyarrow

    try:
        if stream.seekable():
            yield stream
        else:
            with temporary_copy(stream) as path, open(path, "rb") as copy:
                yield copy
    except pyarrow.ArrowException as error:
        raise UserError(f"{file.name} is not a readable {file.format.title()} file: {error}") from None


def _read_batches(source: io.BufferedReader, file: InputFile, columns: list[str] | None) -> Iterator[Any]:
    """Yield pyarrow's record batches from the start of the file. Only Parquet can leave out columns as it reads."""
    import pyarrow
    import pyarrow.parquet

    source.seek(0)
    if file.format == "parquet":
        parquet_file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20)
        yield from parquet_file.iter_batches(_ROWS_PER_BATCH, columns=columns)
    elif source.peek(len(_ARROW_FILE_MAGIC)).startswith(_ARROW_FILE_MAGIC):
        arrow_file = pyarrow.ipc.open_file(source)
        for index in range(arrow_file.num_record_batches):
            yield arrow_file.get_batch(index)
    else:
        yield from pyarrow.ipc.open_stream(source)


def _first_rows(source: io.BufferedReader, file: InputFile) -> list[dict[str, Any]]:
    for batch in _read_batches(source, file, columns=None):
        if len(batch):
            return batch[:NUM_SAMPLE_ROWS].to_pylist()
    return []


def _read_rows(source: io.BufferedReader, file: InputFile, columns: list[str] | None) -> Iterator[RawRow]:
    row_number = 0
    for batch in _read_batches(source, file, columns):
        if columns is not None:
            batch = batch.select(columns)
        # An Arrow file's batches can have any size, so only a slice at a time becomes Python objects.
        for start in range(0, len(batch), _ROWS_PER_BATCH):
            for row in batch[start : start + _ROWS_PER_BATCH].to_pylist():
                row_number += 1
                yield RawRow(f"row {row_number}", row)
