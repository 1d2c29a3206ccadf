"""Reads JSON lines, JSON arrays, and indented objects that follow each other."""

import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

from llm.data.prepare.input_file import InputFile
from llm.data.prepare.records import BadRecord, RawRow, record_too_long
from llm.data.prepare.text_files import READ_SIZE, ZERO_BYTE, read_lines
from llm.errors import UserError

_BRACE_ALONE_ON_LINE = re.compile(r"\{\s*\n")
_OBJECT_OPEN_AT_END_OF_LINE = re.compile(r"\{(?!.*\}\s*\n)(?=.*\n)")
_NOT_WHITE_SPACE = re.compile(r"\S")
# A syntax error this close to the end of the buffer may be only a literal or an escape that the buffer cuts off.
_CUT_OFF_MARGIN = 16


def read_json(text: io.TextIOWrapper, preview: str, file: InputFile, max_size: int) -> Iterator[RawRow]:
    """Yield a file's values. Its start, `preview`, shows the layout, since `.json` and `.jsonl` get mixed up."""
    if preview.startswith("["):
        return _read_array(_JsonScanner(text, file.name, max_size))
    # In a .jsonl file, an object that is not closed on its line is more likely a bad record than indented.
    indented_object = _BRACE_ALONE_ON_LINE if file.format == "jsonl" else _OBJECT_OPEN_AT_END_OF_LINE
    if indented_object.match(preview):
        return _read_consecutive_values(_JsonScanner(text, file.name, max_size))
    return _read_json_lines(text, max_size)


def _read_json_lines(text: io.TextIOWrapper, max_size: int) -> Iterator[RawRow]:
    for line_number, line in read_lines(text, max_size):
        location = f"line {line_number}"
        if isinstance(line, BadRecord):
            yield RawRow(location, line)
            continue
        line = line.removeprefix("\ufeff")  # files joined with `cat` keep their byte-order marks
        if line and not line.isspace():
            line = _parse_line(line)  # rebinding frees the text, which may be huge
            yield RawRow(location, line)


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line, strict=False)
    except json.JSONDecodeError as error:
        if "\0" in line:
            return BadRecord(ZERO_BYTE)
        return BadRecord(f"not valid JSON ({error.msg} at column {error.pos + 1})")
    except (ValueError, RecursionError) as error:
        return BadRecord(_limit_passed(error))


def _limit_passed(error: ValueError | RecursionError) -> str:
    """Say which of the limits of Python's parser a value is over."""
    if isinstance(error, RecursionError):
        return "the value is nested too deeply (500 levels are always read)"
    return f"a number is over the limit of {sys.get_int_max_str_digits():,} digits"


class _JsonScanner:
    """Parses one JSON value at a time from a stream, so that a large file is never in memory as a whole."""

    def __init__(self, text: io.TextIOWrapper, file_name: str, max_size: int) -> None:
        self.line_number = 1
        self._text = text
        self._file_name = file_name
        self._max_size = max_size
        self._decoder = json.JSONDecoder(strict=False)
        self._buffer = ""
        self._offset = 0  # of the first character in the buffer that is not yet consumed

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end of the file."""
        while True:
            match = _NOT_WHITE_SPACE.search(self._buffer, self._offset)
            if match:
                self._advance_to(match.start())
                return match[0]
            self._advance_to(len(self._buffer))
            if not self._read_more():
                return ""

    def skip_character(self) -> None:
        self._advance_to(self._offset + 1)

    def read_value(self) -> Any:
        """Parse the value that `peek` has stopped at. One that is over the size limit comes as a BadRecord."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._buffer, self._offset)
                break
            except json.JSONDecodeError as error:
                self._read_more_or_raise(error)
            except (ValueError, RecursionError) as error:
                raise self.error(_limit_passed(error)) from None
        size = end - self._offset
        self._advance_to(end)
        if size > self._max_size:
            return record_too_long(self._max_size)
        return value

    def error(self, problem: str) -> UserError:
        """Make an error that names the file and the current line."""
        return UserError(f"{self._file_name}, line {self.line_number}: {problem}.")

    def _read_more_or_raise(self, error: json.JSONDecodeError) -> None:
        """Extend the buffer if parsing may have failed only because the buffer ends within the value."""
        # An unterminated string is reported at its start, and has no error type of its own.
        may_be_cut_off = error.pos >= len(self._buffer) - _CUT_OFF_MARGIN or error.msg.startswith("Unterminated")
        if may_be_cut_off and len(self._buffer) - self._offset > self._max_size:
            raise self.error(record_too_long(self._max_size).reason) from None
        error_line = self.line_number + self._buffer.count("\n", self._offset, error.pos)
        if not may_be_cut_off or not self._read_more():
            raise UserError(f"{self._file_name}, line {error_line}: not valid JSON ({error.msg}).") from None

    def _read_more(self) -> bool:
        """Extend the buffer, or return False at the end of the file."""
        # The unconsumed text doubles, up to the size limit, so a long value is parsed again only a few times.
        unconsumed = len(self._buffer) - self._offset
        more_text = self._text.read(max(READ_SIZE, min(unconsumed, self._max_size - unconsumed)))
        self._buffer = self._buffer[self._offset :] + more_text
        self._offset = 0
        return bool(more_text)

    def _advance_to(self, offset: int) -> None:
        self.line_number += self._buffer.count("\n", self._offset, offset)
        self._offset = offset


def _read_consecutive_values(scanner: _JsonScanner) -> Iterator[RawRow]:
    while scanner.peek():
        location = f"line {scanner.line_number}"
        yield RawRow(location, scanner.read_value())


def _read_array(scanner: _JsonScanner) -> Iterator[RawRow]:
    if scanner.peek() != "[":
        raise scanner.error("not valid JSON (undecodable bytes come before the array)")
    scanner.skip_character()
    for item_number in itertools.count(1):
        if scanner.peek() == "]":
            break
        location = f"line {scanner.line_number} (item {item_number})"
        yield RawRow(location, scanner.read_value())
        if scanner.peek() == ",":
            scanner.skip_character()
        elif scanner.peek() != "]":
            raise scanner.error(f"the array breaks off after item {item_number}")
    scanner.skip_character()
    if scanner.peek():
        raise scanner.error("more follows the array. Each line of JSONL must be an object")
