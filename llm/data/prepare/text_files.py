"""Decodes input files, reads them line by line in bounded memory, and splits plain text into documents."""

import codecs
import io
import itertools
import json
from collections.abc import Iterator
from typing import NamedTuple

from llm.data.prepare.records import BadRecord, Record, checked_text, record_too_long
from llm.errors import UserError

READ_SIZE = 2**20  # characters
_PREVIEW_SIZE = 4096  # bytes
_ENCODINGS_WITH_BYTE_ORDER_MARK = ("utf-8-sig", "utf-16", "utf-32")


class OpenedText(NamedTuple):
    """The result of `open_text`."""

    text: io.TextIOWrapper
    preview: str  # how the text starts, without leading white space


def open_text(stream: io.BufferedReader, declared_encoding: str | None) -> OpenedText:
    """Decode a stream, reading CRLF and CR as LF. `declared_encoding` applies unless there is a byte-order mark.

    Undecodable bytes become lone surrogates, which `checked_text` reports.
    """
    first_bytes = stream.peek(_PREVIEW_SIZE)[:_PREVIEW_SIZE]
    encoding: str = json.detect_encoding(first_bytes)
    if declared_encoding and encoding not in _ENCODINGS_WITH_BYTE_ORDER_MARK:
        try:
            encoding = codecs.lookup(declared_encoding).name
        except LookupError:
            raise UserError(
                f"{declared_encoding!r} is not an encoding; examples are utf-8, cp1252 and shift_jis."
            ) from None
    text = io.TextIOWrapper(stream, encoding, errors="surrogateescape")
    preview = first_bytes.decode(encoding, errors="ignore").lstrip()
    return OpenedText(text, preview)


def read_lines(text: io.TextIOWrapper, max_size: int) -> Iterator[tuple[int, str | BadRecord]]:
    """Enumerate the lines from 1. A line over `max_size` comes as a BadRecord, and is never held in memory."""
    for line_number in itertools.count(1):
        line = text.readline(max_size + 1)
        if not line:
            return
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
    document = _Document(max_size)
    for line_number, line in read_lines(text, max_size):
        is_blank = isinstance(line, str) and line.isspace()
        if unit == "file" or not is_blank:
            problem = document.add_line(line_number, line)
            if problem is not None:
                yield Record(f"line {line_number}", problem)

        ends_document = unit == "line" or (unit == "paragraph" and is_blank)
        if ends_document and document.has_lines:
            if not document.is_bad:
                yield document.finish(keep_last_newline=False)
            document = _Document(max_size)

    # An empty file is still one document.
    if not document.is_bad and (document.has_lines or unit == "file"):
        yield document.finish(keep_last_newline=unit == "file")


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
        if isinstance(line, str):
            line = checked_text(line)
        if isinstance(line, BadRecord):
            return line
        if "\0" in line:
            return BadRecord("there is a zero byte, so this is not text (if it is UTF-16, give --encoding)")
        if self._size + len(line) > self._max_size:
            return record_too_long(self._max_size)
        return line

    def finish(self, keep_last_newline: bool) -> Record:
        content = self._buffer.getvalue()
        self._buffer.close()  # frees its copy of a text that may be huge
        if not keep_last_newline:
            content = content.removesuffix("\n")
        return Record(f"line {self._first_line_number}", content)
