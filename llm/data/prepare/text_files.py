"""Decodes input files, reads them line by line in bounded memory, and splits plain text into documents."""

import codecs
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from llm.data.prepare.limits import MAX_BLANK_LINES
from llm.data.prepare.records import BadRecord, Record, checked_text, record_too_long
from llm.data.prepare.surrogates import DECODING_ERRORS
from llm.errors import UserError
from llm.text import SAMPLE_SIZE, detect_encoding

READ_SIZE = 2**20  # characters
ZERO_BYTE = "there is a zero byte, so this is not text (if it is UTF-16, give --encoding utf-16-le or utf-16-be)"
_ENCODINGS_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


class OpenedText(NamedTuple):
    """The result of `open_text`."""

    text: io.TextIOWrapper
    preview: str  # how the text starts, without leading white space


def open_text(stream: io.BufferedReader, declared_encoding: str | None) -> OpenedText:
    """Decode a stream, reading CRLF and CR as LF. `declared_encoding` applies unless there is a byte-order mark.

    Undecodable bytes leave a mark, which `checked_text` reports.
    """
    first_bytes = stream.peek(SAMPLE_SIZE)[:SAMPLE_SIZE]
    encoding = detect_encoding(first_bytes)
    if declared_encoding and encoding not in _ENCODINGS_WITH_BYTE_ORDER_MARK:
        try:
            encoding = codecs.lookup(declared_encoding).name
        except LookupError:
            raise UserError(
                f"{declared_encoding!r} is not an encoding; examples are utf-8, cp1252 and shift_jis."
            ) from None
    text = io.TextIOWrapper(stream, encoding, errors=DECODING_ERRORS)
    preview = first_bytes.decode(encoding, errors="ignore").lstrip()
    return OpenedText(text, preview)


class TooManyBlankLines(ValueError):
    """Raised by `read_lines`, which does not know the file's name."""


def read_lines(text: io.TextIOWrapper, max_size: int) -> Iterator[tuple[int, str | BadRecord]]:
    """Enumerate the lines from 1. A line over `max_size` comes as a BadRecord, and is never held in memory."""
    last_filled_line = 0
    for line_number in itertools.count(1):
        line = text.readline(max_size + 1)
        if not line:
            return
        if not line.isspace():
            last_filled_line = line_number
        elif line_number - last_filled_line > MAX_BLANK_LINES:
            raise TooManyBlankLines(f"line {line_number}: over the limit of {MAX_BLANK_LINES:,} blank lines in a row")
        if len(line) <= max_size or line.endswith("\n"):
            yield line_number, line
            continue
        yield line_number, record_too_long(max_size)
        while line and not line.endswith("\n"):
            line = text.readline(READ_SIZE)


def read_plain_text(text: io.TextIOWrapper, unit: str, max_size: int) -> Iterator[Record]:
    """Yield one document for the `file`, or one for each `paragraph` or `line`.

    A bad document is reported at its first bad line, without reading on to its end.
    """
    if unit == "file":
        yield _read_whole_file(text, max_size)
        return

    document = _Document(max_size)
    for line_number, line in read_lines(text, max_size):
        is_blank = isinstance(line, str) and line.isspace()
        if not is_blank:
            problem = document.add_line(line_number, line)
            if problem is not None:
                yield Record(f"line {line_number}", problem)

        if (unit == "line" or is_blank) and document.has_lines:
            if not document.is_bad:
                yield document.finish()
            document = _Document(max_size)

    if document.has_lines and not document.is_bad:
        yield document.finish()


def _read_whole_file(text: io.TextIOWrapper, max_size: int) -> Record:
    """Read a file as one document, in large pieces, which is many times faster than line by line."""
    pieces = []
    size = 0
    line_number = 1
    # Each piece runs to the end of a line, unless that is far away.
    while piece := text.read(READ_SIZE) + text.readline(READ_SIZE):
        if size + len(piece) > max_size:
            line_number += piece.count("\n", 0, max_size - size)
            return Record(f"line {line_number}", record_too_long(max_size))
        if _find_problem(piece):
            for offset, line in enumerate(piece.split("\n")):
                problem = _find_problem(line)
                if problem:
                    return Record(f"line {line_number + offset}", problem)
        pieces.append(piece)
        size += len(piece)
        line_number += piece.count("\n")
    return Record("line 1", "".join(pieces))


def _find_problem(text: str) -> BadRecord | None:
    if "\0" in text:
        return BadRecord(ZERO_BYTE)
    checked = checked_text(text)
    return checked if isinstance(checked, BadRecord) else None


class _Document:
    """Collects the lines of one plain-text document."""

    def __init__(self, max_size: int) -> None:
        self.has_lines = False
        self.is_bad = False
        self._max_size = max_size
        self._size = 0
        self._first_line_number = 1
        self._buffer = io.StringIO()

    def add_line(self, line_number: int, line: str | BadRecord) -> BadRecord | None:
        """Append a line. If it is the one that makes the document bad, return the reason."""
        if self.is_bad:
            return None
        if not self.has_lines:
            self.has_lines = True
            self._first_line_number = line_number
        line = self._check(line)
        if isinstance(line, BadRecord):
            self.is_bad = True
            return line
        self._buffer.write(line)
        self._size += len(line)
        return None

    def _check(self, line: str | BadRecord) -> str | BadRecord:
        if isinstance(line, BadRecord):
            return line
        if self._size + len(line) > self._max_size:
            return record_too_long(self._max_size)
        return _find_problem(line) or line

    def finish(self) -> Record:
        content = self._buffer.getvalue()
        self._buffer.close()  # frees its copy of a text that may be huge
        return Record(f"line {self._first_line_number}", content.removesuffix("\n"))
