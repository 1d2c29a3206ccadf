"""Opens an input file, and hands it to the reader for its format."""

import contextlib
import io
import itertools
import zlib
from collections.abc import Iterator

from llm.config.data import PrepareConfig
from llm.data.prepare.columnar import COLUMNAR_FORMATS, read_columnar_records, read_columnar_rows
from llm.data.prepare.csv_files import read_csv
from llm.data.prepare.input_file import InputFile, OnRead
from llm.data.prepare.json_files import read_json
from llm.data.prepare.records import NUM_SAMPLE_ROWS, BadRecord, RawRow, Record, choose_fields
from llm.data.prepare.text_files import open_text, read_plain_text
from llm.data.prepare.token_files import TOKEN_FORMATS, read_token_file
from llm.errors import UserError


def read_records(
    file: InputFile, config: PrepareConfig, eos_id: int | None, on_read: OnRead | None = None
) -> Iterator[Record]:
    """Yield a file's documents or examples. `eos_id` ends the documents of a file that holds token ids.

    A fault within one record is yielded as a BadRecord. Damage that hides where the next record starts raises.
    """
    with _open(file, on_read) as stream:
        if file.format in TOKEN_FORMATS:
            yield from read_token_file(stream, file, eos_id)
        elif file.format in COLUMNAR_FORMATS:
            yield from read_columnar_records(stream, file, config)
        elif file.format == "text":
            text, _ = open_text(stream, config.encoding)
            yield from read_plain_text(text, config.text_unit, config.max_record_size)
        else:
            rows = _read_json_or_csv(stream, file, config)
            yield from _extract_records(rows, file, config)


def read_rows(file: InputFile) -> Iterator[RawRow]:
    """Yield the rows of a JSON, CSV, Parquet or Arrow file with all their fields."""
    with _open(file) as stream:
        if file.format in COLUMNAR_FORMATS:
            yield from read_columnar_rows(stream, file)
        else:
            yield from _read_json_or_csv(stream, file, PrepareConfig())


@contextlib.contextmanager
def _open(file: InputFile, on_read: OnRead | None = None) -> Iterator[io.BufferedReader]:
    """Open the file, and turn errors of reading, decompressing and decoding into a UserError that names it."""
    try:
        with file.open(on_read) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{file.name} is damaged or cut short: {error}.") from None


def _read_json_or_csv(stream: io.BufferedReader, file: InputFile, config: PrepareConfig) -> Iterator[RawRow]:
    text, preview = open_text(stream, config.encoding)
    if file.format == "csv":
        return read_csv(text, file.name, config.max_record_size)
    return read_json(text, preview, file, config.max_record_size)


def _extract_records(rows: Iterator[RawRow], file: InputFile, config: PrepareConfig) -> Iterator[Record]:
    """Choose the fields from the first rows, then pick the content out of every row."""
    first_rows = []
    for row in rows:
        first_rows.append(row)
        # A bad record is about to end the job, and the next row could take long to find.
        ends_job = isinstance(row.value, BadRecord) and not config.skip_bad_records
        if ends_job or len(first_rows) == NUM_SAMPLE_ROWS:
            break
    fields = choose_fields([row.value for row in first_rows], config, file.name, is_csv=file.format == "csv")
    for row in itertools.chain(first_rows, rows):
        yield Record(row.location, fields.extract(row.value))
