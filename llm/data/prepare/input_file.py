"""One raw input file, local or remote, and its decompression."""

import contextlib
import dataclasses
import gzip
import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from llm.config.data import InputFormat

OnRead = Callable[[int], None]  # called with the offset reached in the stored, possibly compressed, file

_BUFFER_SIZE = 2**16
_GZIP_MAGIC = b"\x1f\x8b"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_FRAME_MAGIC = b"\x2a\x4d\x18"  # follows a first byte that varies


@dataclasses.dataclass(frozen=True)
class InputFile:
    """A file on disk, in an object store or on the Hugging Face hub."""

    name: str  # its path or URL
    size: int
    open_raw: Callable[[], BinaryIO]
    content_id: Callable[[], str]  # a checksum or a store's tag, which changes whenever the content does
    format: InputFormat = "text"

    @contextlib.contextmanager
    def open(self, on_read: OnRead | None = None) -> Iterator[io.BufferedReader]:
        """Open the file, decompressing it if its first bytes are those of gzip or zstd."""
        with self.open_raw() as raw_file:
            stream: io.BufferedReader = io.BufferedReader(_ProgressReader(raw_file, on_read), _BUFFER_SIZE)
            # A .bin file may have no header, so its first token id can look like any magic number.
            if self.format == "bin" and self.name.lower().endswith(".bin"):
                yield stream
            else:
                yield _decompress(stream)


def _decompress(stream: io.BufferedReader) -> Any:
    """Wrap the stream in the decompressor that its magic number calls for, if any."""
    magic = stream.peek(4)[:4]
    if magic.startswith(_GZIP_MAGIC):
        return io.BufferedReader(gzip.GzipFile(fileobj=stream), _BUFFER_SIZE)
    if magic == _ZSTD_MAGIC or magic[1:] == _ZSTD_SKIPPABLE_FRAME_MAGIC:
        import pyarrow

        return io.BufferedReader(pyarrow.CompressedInputStream(stream, "zstd"), _BUFFER_SIZE)
    return stream


class _ProgressReader(io.RawIOBase):
    """Wraps a binary file, and reports its offset after each read."""

    def __init__(self, file: BinaryIO, on_read: OnRead | None) -> None:
        self._file = file
        self._on_read = on_read

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        memoryview(buffer).cast("B")[: len(data)] = data
        if self._on_read is not None:
            self._on_read(self._file.tell())
        return len(data)


@contextlib.contextmanager
def temporary_copy(stream: BinaryIO) -> Iterator[str]:
    """Copy a stream to a temporary file and provide its path, for readers that need a real file."""
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        yield copy.name
