"""Reads CSV and TSV files that have a header."""

import csv
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from llm.data.prepare.records import BadRecord, RawRow, record_too_long
from llm.data.prepare.text_files import read_lines
from llm.errors import UserError

_EXCEL_DELIMITER_LINE = re.compile(r"sep=(.)\n", re.IGNORECASE)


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
    header_line = _find_header(text, file_name, max_size)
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


def _find_header(text: io.TextIOWrapper, file_name: str, max_size: int) -> _HeaderLine:
    """Read up to the header, past empty rows and the `sep=;` line that Excel understands."""
    line_number = 1
    line = text.readline(max_size)
    while line and not line.strip(" \t\n,;|"):
        line_number += 1
        line = text.readline(max_size)

    declaration = _EXCEL_DELIMITER_LINE.fullmatch(line)
    if declaration:
        return _HeaderLine(text.readline(max_size), line_number + 1, delimiter=declaration[1])

    # The most frequent candidate wins, and the first one wins a tie.
    candidates = "\t,;|" if ".tsv" in file_name.lower() else ",\t;|"
    return _HeaderLine(line, line_number, delimiter=max(candidates, key=line.count))


def _lines_from_header(
    text: io.TextIOWrapper, header_line: _HeaderLine, file_name: str, max_size: int
) -> Iterator[str]:
    yield header_line.text
    for lines_below_header, line in read_lines(text, max_size):
        if isinstance(line, BadRecord):
            raise UserError(f"{file_name}, line {header_line.line_number + lines_below_header}: {line.reason}.")
        yield line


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
