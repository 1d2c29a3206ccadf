"""One raw input file, local or remote, and its decompression."""

import contextlib
import dataclasses
import gzip
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from backports import zstd

from llm.config.data import InputFormat
from llm.data.prepare import limits
from llm.errors import UserError

OnRead = Callable[[int], None]  # called with the offset reached in the stored, possibly compressed, file

_BUFFER_SIZE = 2**16
_GZIP_MAGIC = b"\x1f\x8b\x08"
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_ZSTD_SKIPPABLE_FRAME_MAGIC = b"\x2a\x4d\x18"  # follows a first byte that varies
_UNCOMPRESSED_TOKEN_FILE = re.compile(r"(?<!\.zstd)\.(bin|ds)$", re.IGNORECASE)  # litdata writes NAME.zstd.bin


@dataclasses.dataclass(frozen=True)
class InputFile:
    """A file on disk, in an object store or on the Hugging Face hub."""

    name: str  # its path or URL
    size: int
    open_raw: Callable[[], BinaryIO]
    content_id: Callable[[], str]  # a checksum or a store's tag, which changes whenever the content does
    format: InputFormat = "text"
    companions: tuple["InputFile", ...] = ()  # files beside it that describe it, such as Megatron's .idx

    def companion(self, suffix: str) -> "InputFile | None":
        """Return the companion whose name ends in `suffix`, if there is one."""
        return next((file for file in self.companions if file.name.endswith(suffix)), None)

    def read_whole(self, max_size: int) -> bytes:
        """Read a small file that describes the data, and refuse it if it is larger than `max_size`."""
        if self.size > max_size:
            raise UserError(f"{self.name} is over the limit of {max_size:,} bytes for such a file.")
        with self.open_raw() as file:
            return file.read()

    @contextlib.contextmanager
    def open(self, on_read: OnRead | None = None) -> Iterator[io.BufferedReader]:
        """Open the file, decompressing it if its first bytes are those of gzip or zstd."""
        with self.open_raw() as raw_file:
            stream: io.BufferedReader = io.BufferedReader(_ProgressReader(raw_file, on_read), _BUFFER_SIZE)
            # A token file may have no header, so its first token id can look like any magic number.
            if self.format == "bin" and _UNCOMPRESSED_TOKEN_FILE.search(self.name):
                yield stream
                return
            decompressor = _open_decompressor(stream)
            if decompressor is None:
                yield stream
                return
            with decompressor:
                yield io.BufferedReader(_DecompressedReader(decompressor, raw_file, self.name), _BUFFER_SIZE)


def _open_decompressor(stream: io.BufferedReader) -> Any:
    """Return the decompressor that the stream's magic number calls for, or None."""
    magic = stream.peek(4)[:4]
    if magic.startswith(_GZIP_MAGIC):
        return gzip.GzipFile(fileobj=stream)
    if magic == _ZSTD_MAGIC or magic[1:] == _ZSTD_SKIPPABLE_FRAME_MAGIC:
        return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: limits.ZSTD_MAX_WINDOW_LOG})
    return None


class _DecompressedReader(io.RawIOBase):
    """Reads from a decompressor, and stops a small file from unpacking without end. It cannot seek."""

    def __init__(self, decompressor: Any, compressed_file: BinaryIO, name: str) -> None:
        self._decompressor = decompressor
        self._compressed_file = compressed_file
        self._name = name
        self._num_bytes = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            num_bytes: int = self._decompressor.readinto(buffer)
        except zstd.ZstdError as error:
            raise UserError(
                f"{self._name} cannot be decompressed: {error}. Either it is damaged, or its window is over "
                "the limit of 2 GiB or does not fit in memory."
            ) from None
        self._num_bytes += num_bytes
        limit = limits.DECOMPRESSION_ALLOWANCE + limits.MAX_COMPRESSION_RATIO * self._compressed_file.tell()
        if self._num_bytes > limit:
            raise UserError(
                f"{self._name} unpacks to over {limits.MAX_COMPRESSION_RATIO:,} times its size, which is the limit. "
                "If it is what you expect, decompress it first."
            )
        return num_bytes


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
