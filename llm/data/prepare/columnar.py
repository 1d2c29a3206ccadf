"""Reads Parquet and Arrow files."""

import contextlib
import io
from collections.abc import Iterator
from typing import Any

from llm.config.data import PrepareConfig
from llm.data.prepare.input_file import InputFile, temporary_copy
from llm.data.prepare.limits import MAX_COLUMNS
from llm.data.prepare.records import NUM_SAMPLE_ROWS, RawRow, Record, record_too_long
from llm.data.prepare.row_reader import choose_row_reader
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

COLUMNAR_FORMATS = ("parquet", "arrow")
_ROWS_PER_BATCH = 256
_BYTES_PER_BATCH = 2**26
_UNUSUAL_COMPRESSION_RATIO = 50
_ARROW_FILE_MAGIC = b"ARROW1"  # Arrow's streaming format has none


def read_columnar_records(
    stream: io.BufferedReader, file: InputFile, config: PrepareConfig, tokenizer: Tokenizer | None
) -> Iterator[Record]:
    """Yield each row's content. Only the columns that hold it are read."""
    with _open_seekable(stream, file) as source:
        reader = choose_row_reader(_first_rows(source, file), config, tokenizer, file.name)
        for location, row in _read_rows(source, file, reader.columns):
            text_size = sum(len(value) for value in row.values() if isinstance(value, str))
            if text_size > config.max_record_size:
                yield Record(location, record_too_long(config.max_record_size))
            else:
                yield reader.record(location, row, from_table=True)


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
    except (pyarrow.ArrowException, OverflowError, ValueError, KeyError) as error:
        raise UserError(f"{file.name} is not a readable {file.format.title()} file: {error}") from None


def _read_batches(source: io.BufferedReader, file: InputFile, columns: list[str] | None) -> Iterator[Any]:
    """Yield pyarrow's record batches from the start of the file. Only Parquet can leave out columns as it reads."""
    import pyarrow
    import pyarrow.parquet

    source.seek(0)
    if file.format == "parquet":
        parquet_file = pyarrow.parquet.ParquetFile(source, buffer_size=2**20)
        _check_columns(parquet_file.schema_arrow.names, file)
        yield from parquet_file.iter_batches(_parquet_batch_size(parquet_file.metadata), columns=columns)
    elif source.peek(len(_ARROW_FILE_MAGIC)).startswith(_ARROW_FILE_MAGIC):
        arrow_file = pyarrow.ipc.open_file(source)
        _check_columns(arrow_file.schema.names, file)
        for index in range(arrow_file.num_record_batches):
            yield arrow_file.get_batch(index)
    else:
        arrow_stream = pyarrow.ipc.open_stream(source)
        _check_columns(arrow_stream.schema.names, file)
        yield from arrow_stream


def _check_columns(names: list[str], file: InputFile) -> None:
    if len(names) > MAX_COLUMNS:
        raise UserError(f"{file.name} has {len(names):,} columns, which is over the limit of {MAX_COLUMNS:,}.")


def _parquet_batch_size(metadata: Any) -> int:
    """Choose how many rows to decode at once, so that large rows do not fill the memory."""
    largest_row = 1
    for index in range(metadata.num_row_groups):
        group = metadata.row_group(index)
        row_size = group.total_byte_size // max(group.num_rows, 1)
        compressed_size = sum(group.column(column).total_compressed_size for column in range(group.num_columns))
        if group.total_byte_size > max(_UNUSUAL_COMPRESSION_RATIO * compressed_size, _BYTES_PER_BATCH // 64):
            row_size = group.total_byte_size  # one huge value may be stored once, for every row
        largest_row = max(largest_row, row_size)
    return max(1, min(_ROWS_PER_BATCH, _BYTES_PER_BATCH // largest_row))


def _first_rows(source: io.BufferedReader, file: InputFile) -> list[dict[str, Any]]:
    for batch in _read_batches(source, file, columns=None):
        if len(batch):
            batch.validate(full=True)
            return batch[:NUM_SAMPLE_ROWS].to_pylist()
    return []


def _read_rows(source: io.BufferedReader, file: InputFile, columns: list[str] | None) -> Iterator[RawRow]:
    row_number = 0
    for batch in _read_batches(source, file, columns):
        if columns is not None:
            batch = batch.select(columns)
        batch.validate(full=True)  # pyarrow trusts the offsets in an Arrow file, and would read beyond its buffers
        # An Arrow file's batches can have any size, so only a slice at a time becomes Python objects.
        for start in range(0, len(batch), _ROWS_PER_BATCH):
            for row in batch[start : start + _ROWS_PER_BATCH].to_pylist():
                row_number += 1
                yield RawRow(f"row {row_number}", row)
