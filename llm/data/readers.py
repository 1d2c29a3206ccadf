"""One reader for each format of raw input."""

import contextlib
import csv
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from llm.config.data import PrepareConfig
from llm.data.columnar import columnar_rows, read_columnar
from llm.data.inputs import InputFile
from llm.data.records import SAMPLE_ROWS, Bad, Record, checked_text, choose_fields, too_long
from llm.data.token_files import TOKEN_FORMATS, read_token_file
from llm.errors import UserError
from llm.text import detect_encoding

Rows = Iterator[tuple[str, Any]]
_BLOCK = 2**20


def read_records(
    file: InputFile, config: PrepareConfig, eos_id: int | None, on_read: Callable[[int], None] = lambda position: None
) -> Iterator[Record]:
    """A record that is wrong by itself comes as `Bad`; damage that hides where the next one starts raises."""
    with _opened(file, on_read) as stream:
        if file.format in TOKEN_FORMATS:
            yield from read_token_file(stream, file, eos_id)
        elif file.format in ("parquet", "arrow"):
            yield from read_columnar(stream, file, config)
        else:
            yield from _textual(stream, file, config)


def read_rows(file: InputFile) -> Rows:
    """Whole records of JSON, CSV, Parquet or Arrow, each with its place."""
    with _opened(file, lambda position: None) as stream:
        if file.format in ("parquet", "arrow"):
            yield from columnar_rows(stream, file)
        else:
            yield from _rows(*_as_text(stream, None), file, PrepareConfig().max_record_size)


@contextlib.contextmanager
def _opened(file: InputFile, on_read: Callable[[int], None]) -> Iterator[io.BufferedReader]:
    try:
        with file.open(on_read) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise UserError(f"{file.name} is damaged or cut short: {error}.") from None


def _as_text(stream: io.BufferedReader, declared: str | None) -> tuple[io.TextIOWrapper, str]:
    """The text, and how it starts."""
    head = stream.peek(4096)[:4096]
    encoding = detect_encoding(head, declared)
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")  # also turns CRLF and CR into LF
    return text, head.decode(encoding, errors="ignore").lstrip()


def _rows(text: io.TextIOWrapper, start: str, file: InputFile, limit: int) -> Rows:
    if file.format == "csv":
        return _csv(text, file.name, limit)
    if start.startswith("[") or re.match(r"\{\s*\n" if file.format == "jsonl" else r"\{(?!.*\}\s*\n)(?=.*\n)", start):
        return _json_stream(text, file.name, limit)
    return _json_lines(text, limit)


def _textual(stream: io.BufferedReader, file: InputFile, config: PrepareConfig) -> Iterator[Record]:
    text, start = _as_text(stream, config.encoding)
    if file.format == "text":
        yield from _plain_text(text, config)
        return
    rows = _rows(text, start, file, config.max_record_size)
    sample: list[tuple[str, Any]] = []
    for place, row in rows:
        sample.append((place, row))
        if len(sample) == SAMPLE_ROWS or (isinstance(row, Bad) and not config.skip_bad_records):
            break
    fields = choose_fields([row for _, row in sample], config, file.name, any_name=file.format != "csv")
    for place, row in itertools.chain(sample, rows):
        yield place, fields.content(row)


def _lines(text: io.TextIOWrapper, limit: int) -> Iterator[tuple[int, str | Bad]]:
    for number in itertools.count(1):
        line = text.readline(limit + 1)
        if not line:
            return
        if len(line) <= limit or line.endswith("\n"):
            yield number, line
            continue
        yield number, too_long(limit)
        while line and not line.endswith("\n"):
            line = text.readline(_BLOCK)


def _plain_text(text: io.TextIOWrapper, config: PrepareConfig) -> Iterator[Record]:
    unit, limit = config.text_unit, config.max_record_size
    document, size, first = io.StringIO(), 0, 1
    bad: Bad | None = None
    for number, line in _lines(text, limit):
        blank = isinstance(line, str) and line.isspace()
        if unit == "file" or not blank:
            first = first if size else number
            size += len(line)
            line = checked_text(line) if isinstance(line, str) else line
            if isinstance(line, str) and "\0" in line:
                line = Bad("there is a zero byte, so this is not text")
            if bad is None and (isinstance(line, Bad) or size > limit):
                bad = line if isinstance(line, Bad) else too_long(limit)
                yield f"line {number}", bad
            if bad is None and isinstance(line, str):
                document.write(line)
        if size and (unit == "line" or (unit == "paragraph" and blank)):
            if bad is None:
                yield f"line {first}", document.getvalue().removesuffix("\n")
            document, size, bad = io.StringIO(), 0, None
    if bad is None and (size or unit == "file"):
        whole = document.getvalue()
        document.close()
        yield f"line {first}", whole if unit == "file" else whole.removesuffix("\n")


def _json_lines(text: io.TextIOWrapper, limit: int) -> Rows:
    for number, line in _lines(text, limit):
        if isinstance(line, str):
            line = line.removeprefix("\ufeff")  # files joined with `cat` keep their marks
            if not line or line.isspace():
                continue
            try:
                line = json.loads(line, strict=False)
            except (ValueError, RecursionError) as error:
                column = f" at column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else ""
                line = Bad(f"not valid JSON ({getattr(error, 'msg', error)}{column})")
        yield f"line {number}", line


def _json_stream(text: io.TextIOWrapper, name: str, limit: int) -> Rows:
    """The items of an array, or objects that follow each other, without holding more than one."""
    decoder, space = json.JSONDecoder(strict=False), re.compile(r"\s*")
    buffer, at, line = "", 0, 1

    def refill() -> bool:
        nonlocal buffer, at
        more = text.read(max(_BLOCK, len(buffer) - at))
        buffer, at = buffer[at:] + more, 0
        return bool(more)

    def advance(to: int) -> None:
        nonlocal at, line
        at, line = to, line + buffer.count("\n", at, to)

    def peek() -> str:
        while True:
            advance(space.match(buffer, at).end())  # type: ignore[union-attr]
            if at < len(buffer) or not refill():
                return buffer[at : at + 1]

    def value() -> Any:
        while True:
            try:
                item, end = decoder.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_off = error.pos >= len(buffer) - 16 or error.msg.startswith("Unterminated")
                wrong = line + buffer.count("\n", at, error.pos)
                if len(buffer) - at > limit and cut_off:
                    raise UserError(f"{name}, line {line}: {too_long(limit).reason}.") from None
                if not (cut_off and refill()):
                    raise UserError(f"{name}, line {wrong}: not valid JSON ({error.msg}).") from None
            else:
                size = end - at
                advance(end)
                return item if size <= limit else too_long(limit)

    if peek() != "[":
        while peek():
            yield f"line {line}", value()
        return
    advance(at + 1)
    for index in itertools.count(1):
        if peek() == "]":
            break
        yield f"line {line} (item {index})", value()
        if peek() == ",":
            advance(at + 1)
        elif peek() != "]":
            raise UserError(f"{name}, line {line}: the array breaks off after item {index}.")
    advance(at + 1)
    if peek():
        raise UserError(f"{name}, line {line}: more follows the array. Each line of JSONL must be an object.")


def _csv(text: io.TextIOWrapper, name: str, limit: int) -> Rows:
    csv.field_size_limit(limit)
    skipped, first = 0, text.readline(limit)
    while first and not first.strip(" \t\n,;|"):
        skipped, first = skipped + 1, text.readline(limit)
    if declared := re.fullmatch(r"sep=(.)\n", first, re.IGNORECASE):
        skipped, first, delimiter = skipped + 1, text.readline(limit), declared[1]
    else:
        delimiter = max("\t,;|" if ".tsv" in name.lower() else ",\t;|", key=first.count)

    def lines() -> Iterator[str]:
        yield first
        for number, line in _lines(text, limit):
            if isinstance(line, Bad):
                raise UserError(f"{name}, line {skipped + 1 + number}: {line.reason}.")
            yield line

    spaced = first.count(delimiter) == first.count(f"{delimiter} ") > 0  # as in "id, text"
    reader, line = csv.reader(lines(), delimiter=delimiter, skipinitialspace=spaced, strict=True), skipped + 1
    try:
        header = next(reader, [])
        named = [cell.strip().lower() for cell in header if cell.strip()]
        if len(set(named)) < len(named):
            raise UserError(f"{name}, line {line}: two columns have the same name. The first row must be the header.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if cells == header:
                yield f"line {line}", Bad("the header is repeated")
            elif len(cells) == len(header) and (any(cell.strip() for cell in cells) or cells == [""]):
                yield f"line {line}", dict(zip(header, cells, strict=True))
            elif any(cell.strip() for cell in cells):
                yield f"line {line}", Bad(f"{len(cells)} cells, but the header (line {skipped + 1}) has {len(header)}")
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        reason = too_long(limit).reason if "limit" in str(error) else f"not valid CSV ({error}); check the quotes"
        raise UserError(f"{name}, line {line}: {reason}.") from None
