"""Reading a remote file by ranges, so that a dropped connection costs one range and not the whole file."""

import io
from collections.abc import Callable
from typing import Any, BinaryIO

from llm.stores.retries import current_timeout, retry

RANGE_BYTES = 8 * 2**20
# Returns the bytes from a start up to an end, as an object with the buffer protocol.
ReadRange = Callable[[int, int], Any]


def open_ranges(read_range: ReadRange, size: int) -> BinaryIO:
    """A buffered, seekable file. Each range is retried for the time-out that is current now, in whichever thread."""
    return io.BufferedReader(_RangeReader(read_range, size), buffer_size=RANGE_BYTES)


class _RangeReader(io.RawIOBase):
    def __init__(self, read_range: ReadRange, size: int) -> None:
        self._read_range = read_range
        self._size = size
        self._position = 0
        self._timeout = current_timeout()

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def readall(self) -> bytes:
        """Read in large ranges; the inherited method would send a request for every few kilobytes."""
        parts = []
        while part := self.read(2 * RANGE_BYTES):
            parts.append(part)
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        start = self._position
        end = min(start + len(buffer), start + 2 * RANGE_BYTES, self._size)
        if end <= start:
            return 0
        data = retry(lambda: self._read_range(start, end), self._timeout)
        memoryview(buffer).cast("B")[: end - start] = memoryview(data)
        self._position = end
        return end - start
