"""Reads shard files from a store and checks them against the index, in pieces, so that memory does not limit size."""

import contextlib
import io
import tempfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from llm.data.index import HASH_FUNCTIONS, Shard, ShardFile
from llm.errors import AccessDenied, Corrupt
from llm.stores import Store

REPAIR_ADVICE = "Restore it from a copy, or prepare the data again with --overwrite."

_CHUNK_BYTES = 4 * 2**20
_RANGE_BYTES = 8 * 2**20  # of one request to a store
_SAMPLE_BYTES = 256 * 2**10
_MAX_SNAPPY_RATIO = 32  # the format cannot compress by more than 64 to 3
_ARROW_CODECS = {"br": "brotli", "bz2": "bz2", "gz": "gzip", "zstd": "zstd"}


def damaged_shard(store: Store, file: ShardFile, problem: str) -> Corrupt:
    return Corrupt(f"The shard {store.url}/{file.basename} {problem}. {REPAIR_ADVICE}")


def is_read_in_place(store: Store, shard: Shard) -> bool:
    """Whether the shard is local and uncompressed, so that rows can be read from it without a copy."""
    return shard.zip is None and store.local_path() is not None


def find_problem(source: BinaryIO, file: ShardFile) -> str | None:
    """Compare an open file with its size and checksum in the index, and say what is wrong, if anything."""
    problem = _size_problem(source.seek(0, io.SEEK_END), file)
    if problem or not file.hashes:
        return problem
    return _copy_and_check(_chunks(source), file, target=None)


def copy_shard(store: Store, shard: Shard, target: BinaryIO) -> None:
    """Write a shard to `target`, decompressed if need be. Raises Corrupt unless it matches the index."""
    chunks = _stored_chunks(store, shard.stored)
    if shard.zip is None:
        problem = _copy_and_check(chunks, shard.raw, target)
    else:
        with tempfile.TemporaryFile() as compressed:
            problem = _copy_and_check(chunks, shard.zip, compressed)
            if problem is None:
                problem = _decompress(compressed, shard, target)
    if problem is not None:
        raise damaged_shard(store, shard.stored, problem)
    target.flush()


@contextlib.contextmanager
def open_shard(store: Store, shard: Shard) -> Iterator[BinaryIO]:
    """Open a shard, verified and decompressed, as a local file. One that is not read in place is a temporary copy."""
    if is_read_in_place(store, shard):
        with _open_stored(store, shard.raw) as file:
            problem = find_problem(file, shard.raw)
            if problem is not None:
                raise damaged_shard(store, shard.raw, problem)
            yield file
    else:
        with tempfile.TemporaryFile() as copy:
            copy_shard(store, shard, copy)
            yield copy


def read_content_sample(store: Store, file: ShardFile) -> bytes:
    """Read a piece from the middle of a stored file, or all of a small one. Fingerprints depend on this choice."""
    start = max(file.bytes - _SAMPLE_BYTES, 0) // 2
    end = min(start + _SAMPLE_BYTES, file.bytes)
    with _open_stored(store, file):
        return bytes(store.read_range(file.basename, start, end)) if end else b""


@contextlib.contextmanager
def _open_stored(store: Store, file: ShardFile) -> Iterator[BinaryIO]:
    """Open a shard's file in the store. One of the wrong size is refused before any of it is read."""
    try:
        source = store.open(file.basename)
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise damaged_shard(store, file, "is missing") from None
    except AccessDenied:
        raise AccessDenied(
            f"The shard {store.url}/{file.basename} is missing, or may not be read. Without the right to list the "
            "bucket (s3:ListBucket), a store gives one answer for both. Restore it, or check the credentials' rights."
        ) from None
    with source:
        problem = _size_problem(source.seek(0, io.SEEK_END), file)
        if problem is not None:
            raise damaged_shard(store, file, problem)
        yield source


def _stored_chunks(store: Store, file: ShardFile) -> Iterator[memoryview]:
    """Read by ranges, since a buffered file would copy each of them twice."""
    with _open_stored(store, file):
        for start in range(0, file.bytes, _RANGE_BYTES):
            yield memoryview(store.read_range(file.basename, start, min(start + _RANGE_BYTES, file.bytes)))


def _chunks(source: BinaryIO) -> Iterator[bytes]:
    source.seek(0)
    while chunk := source.read(_CHUNK_BYTES):
        yield chunk


def _size_problem(size: int, file: ShardFile) -> str | None:
    return None if size == file.bytes else f"has {size:,} bytes in place of {file.bytes:,}"


def _copy_and_check(chunks: Iterable[bytes | memoryview], file: ShardFile, target: BinaryIO | None) -> str | None:
    """Pass a file's content on to `target`, and say what is wrong with it. It stops at the size in the index."""
    algorithm = max(file.hashes, default=None)  # one is enough, and the fast xxhash family sorts last
    digest = HASH_FUNCTIONS[algorithm]() if algorithm else None
    size = 0
    for chunk in chunks:
        size += len(chunk)
        if size > file.bytes:
            return f"holds more than the {file.bytes:,} bytes that the index gives it"
        if digest is not None:
            digest.update(chunk)
        if target is not None:
            target.write(chunk)
        del chunk  # or two would be in memory while the next one arrives
    problem = _size_problem(size, file)
    if problem is None and algorithm and digest is not None and digest.hexdigest() != file.hashes[algorithm]:
        return "does not match its checksum"
    return problem


class _CannotDecompress(Exception):
    """Tells a codec's error from one of the disk that the result is written to. Arrow raises OSError for both."""


def _decompress(compressed: BinaryIO, shard: Shard, target: BinaryIO) -> str | None:
    try:
        return _copy_and_check(_decompressed_chunks(compressed, shard), shard.raw, target)
    except _CannotDecompress:
        return "cannot be decompressed"


def _decompressed_chunks(compressed: BinaryIO, shard: Shard) -> Iterator[bytes]:
    """Decompress with Arrow's codecs. Streaming's return the whole result at once, however large it turns out."""
    import pyarrow  # here, because only compressed shards need it

    codec = (shard.layout.compression or "").partition(":")[0]
    compressed.seek(0)
    try:
        if codec == "snappy":  # a single block, which cannot be read in pieces
            if shard.raw.bytes > _MAX_SNAPPY_RATIO * shard.stored.bytes:
                raise _CannotDecompress
            block = compressed.read()
            if _snappy_size(block) != shard.raw.bytes:
                raise _CannotDecompress
            yield pyarrow.decompress(block, shard.raw.bytes, codec, asbytes=True)
        else:
            stream = pyarrow.CompressedInputStream(compressed, _ARROW_CODECS[codec])
            while chunk := stream.read(_CHUNK_BYTES):
                yield chunk
    except (OSError, pyarrow.ArrowException):
        raise _CannotDecompress from None


def _snappy_size(block: bytes) -> int:
    """Read the decompressed size from the start of a Snappy block: seven bits to a byte, lowest first."""
    size = 0
    for position, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << (7 * position)
        if byte < 0x80:
            break
    return size
