"""Reads CSV and TSV files that have a header."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from llm.data.prepare.limits import MAX_BLANK_LINES, MAX_COLUMNS, MAX_CSV_HEADER_SIZE
from llm.data.prepare.records import BadRecord, RawRow, record_too_long
from llm.data.prepare.text_files import ZERO_BYTE, read_lines
from llm.errors import UserError

_EXCEL_DELIMITER_LINE = re.compile(r'sep=([^"\0\n])\n', re.IGNORECASE)
_QUOTED_TEXT = re.compile(r'"[^"]*(?:"|$)')


class _HeaderLine(NamedTuple):
    """The header's unparsed first line, and the delimiter that it shows."""

    text: str
    line_number: int
    delimiter: str

    @property
    def has_space_after_delimiter(self) -> bool:
        """Whether a space follows every delimiter, as in "id, text"."""
        num_delimiters = self.text.count(self.delimiter)
        return num_delimiters > 0 and num_delimiters == self.text.count(f"{self.delimiter} ")


def read_csv(text: io.TextIOWrapper, file_name: str, max_size: int) -> Iterator[RawRow]:
    """Yield each row below the header as a dict. Rows of empty cells are skipped."""
    csv.field_size_limit(max_size)
    header_line = _find_header(text, file_name)
    reader = csv.reader(
        _lines_from_header(text, header_line, file_name, max_size),
        delimiter=header_line.delimiter,
        skipinitialspace=header_line.has_space_after_delimiter,
        strict=True,
    )
    line_number = header_line.line_number  # where the row being parsed starts; a quoted cell can span lines
    try:
        header = next(reader, [])
        column_names = [cell.strip().lower() for cell in header if cell.strip()]
        if len(set(column_names)) < len(column_names):
            raise UserError(
                f"{file_name}, line {line_number}: two columns have the same name. The first row must be the header."
            )
        line_number = header_line.line_number + reader.line_num
        for cells in reader:
            row = _parse_row(cells, header, header_line.line_number)
            if row is not None:
                yield RawRow(f"line {line_number}", row)
            line_number = header_line.line_number + reader.line_num
    except csv.Error as error:
        reason = f"not valid CSV ({error}); check the quotes"
        if "limit" in str(error):  # the csv module has one error type for everything
            reason = record_too_long(max_size).reason
        raise UserError(f"{file_name}, line {line_number}: {reason}.") from None


def _find_header(text: io.TextIOWrapper, file_name: str) -> _HeaderLine:
    """Read up to the header, past empty rows and the `sep=;` line that Excel understands."""
    line_number = 1
    line = _read_header_line(text, file_name, line_number)
    while line and not line.strip(" \t\n,;|") and line_number <= MAX_BLANK_LINES:
        line_number += 1
        line = _read_header_line(text, file_name, line_number)

    declaration = _EXCEL_DELIMITER_LINE.fullmatch(line)
    if declaration:
        line_number += 1
        return _HeaderLine(_read_header_line(text, file_name, line_number), line_number, delimiter=declaration[1])

    # The most frequent candidate wins, and the first one wins a tie.
    candidates = "\t,;|" if ".tsv" in file_name.lower() else ",\t;|"
    return _HeaderLine(line, line_number, delimiter=max(candidates, key=line.count))


def _read_header_line(text: io.TextIOWrapper, file_name: str, line_number: int) -> str:
    line = text.readline(MAX_CSV_HEADER_SIZE + 1)
    if "\0" in line:
        raise UserError(f"{file_name}, line {line_number}: {ZERO_BYTE}.")
    if len(line) > MAX_CSV_HEADER_SIZE:
        raise UserError(
            f"{file_name}, line {line_number}: the header is over the limit of {MAX_CSV_HEADER_SIZE:,} characters."
        )
    return line


def _lines_from_header(
    text: io.TextIOWrapper, header_line: _HeaderLine, file_name: str, max_size: int
) -> Iterator[str]:
    """Yield the header and the lines below it. Too many cells are refused here, before they fill the memory."""
    starts_in_quotes = False
    for lines_below_header, line in itertools.chain([(0, header_line.text)], read_lines(text, max_size)):
        location = f"{file_name}, line {header_line.line_number + lines_below_header}"
        if isinstance(line, BadRecord):
            raise UserError(f"{location}: {line.reason}.")
        if len(line) >= MAX_COLUMNS and _count_cells(line, header_line.delimiter, starts_in_quotes) > MAX_COLUMNS:
            raise UserError(f"{location}: the row is over the limit of {MAX_COLUMNS:,} columns.")
        if line.count('"') % 2:
            starts_in_quotes = not starts_in_quotes
        yield line


def _count_cells(line: str, delimiter: str, starts_in_quotes: bool) -> int:
    if starts_in_quotes:
        line = line.partition('"')[2]
    return _QUOTED_TEXT.sub("", line).count(delimiter) + 1


def _parse_row(cells: list[str], header: list[str], header_line_number: int) -> dict[str, str] | BadRecord | None:
    """Pair the cells with the column names. Returns None for a blank row."""
    if cells == header:
        return BadRecord("the header is repeated")
    has_content = any(cell.strip() for cell in cells)
    is_quoted_empty_document = cells == [""]
    if len(cells) == len(header) and (has_content or is_quoted_empty_document):
        return dict(zip(header, cells, strict=True))
    if has_content:
        return BadRecord(f"{len(cells)} cells, but the header (line {header_line_number}) has {len(header)}")
    return None
