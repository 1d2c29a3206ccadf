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
from llm.data.prepare.records import NUM_SAMPLE_ROWS, REPLACED_CHARACTERS, BadRecord, RawRow, Record
from llm.data.prepare.row_reader import choose_row_reader
from llm.data.prepare.surrogates import replace_surrogates
from llm.data.prepare.text_files import TooManyBlankLines, open_text, read_plain_text
from llm.data.prepare.token_files import TOKEN_FORMATS, read_token_file
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError


def read_records(
    file: InputFile, config: PrepareConfig, tokenizer: Tokenizer | None, on_read: OnRead | None = None
) -> Iterator[Record]:
    """Yield a file's documents or examples. `tokenizer` is the one that made the token ids, if the file holds any.

    A fault within one record is yielded as a BadRecord. Damage that hides where the next record starts raises.
    """
    with _open(file, on_read) as stream:
        if file.format in TOKEN_FORMATS:
            yield from read_token_file(stream, file, config, tokenizer)
            return
        if file.format in COLUMNAR_FORMATS:
            records = read_columnar_records(stream, file, config, tokenizer)
        elif file.format == "text":
            text, _ = open_text(stream, config.encoding)
            records = read_plain_text(text, config.text_unit, config.max_record_size)
        else:
            rows = _read_json_or_csv(stream, file, config)
            records = _extract_records(rows, file, config, tokenizer)
        for record in records:
            yield _without_surrogates(record, config)


def _without_surrogates(record: Record, config: PrepareConfig) -> Record:
    if isinstance(record.content, BadRecord):
        return record
    content, num_replaced = replace_surrogates(record.content)
    if config.input_rules == 1 and num_replaced:
        return Record(record.location, BadRecord("the text has half of a surrogate pair"))
    if num_replaced:
        return Record(record.location, content, {REPLACED_CHARACTERS: num_replaced})
    return Record(record.location, content, record.changes)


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
    except TooManyBlankLines as error:
        raise UserError(f"{file.name}, {error}.") from None
    except MemoryError:
        raise UserError(
            f"A record of {file.name} does not fit in memory. Split it, or lower --max-record-size."
        ) from None


def _read_json_or_csv(stream: io.BufferedReader, file: InputFile, config: PrepareConfig) -> Iterator[RawRow]:
    text, preview = open_text(stream, config.encoding)
    if file.format == "csv":
        return read_csv(text, file.name, config.max_record_size)
    return read_json(text, preview, file, config.max_record_size)


def _extract_records(
    rows: Iterator[RawRow], file: InputFile, config: PrepareConfig, tokenizer: Tokenizer | None
) -> Iterator[Record]:
    """Choose the fields from the first rows, then pick the content out of every row."""
    first_rows = []
    for row in rows:
        first_rows.append(row)
        # A bad record is about to end the job, and the next row could take long to find.
        ends_job = isinstance(row.value, BadRecord) and not config.skip_bad_records
        if ends_job or len(first_rows) == NUM_SAMPLE_ROWS:
            break
    first_values = [row.value for row in first_rows]
    reader = choose_row_reader(first_values, config, tokenizer, file.name, is_csv=file.format == "csv")
    for row in itertools.chain(first_rows, rows):
        yield reader.record(row.location, row.value)
