"""Reads token ids from a stream in bounded memory, and cuts them into documents."""

import io
from collections.abc import Iterable, Iterator

import numpy as np

from llm.data.prepare.records import BadRecord, Record, record_too_long
from llm.errors import UserError

BLOCK_SIZE = 2**20  # tokens read at once


def read_blocks(stream: io.BufferedReader, name: str, dtype: np.dtype, num_tokens: int | None) -> Iterator[np.ndarray]:
    """Yield the rest of the stream in blocks, then check its size against `num_tokens` from the header, if any."""
    num_bytes = 0
    while data := stream.read(BLOCK_SIZE * dtype.itemsize):
        num_bytes += len(data)
        yield as_token_ids(data, dtype, name)
    if num_tokens is not None and num_bytes != num_tokens * dtype.itemsize:
        raise UserError(
            f"{name} is damaged: its header promises {num_tokens:,} tokens, and {num_bytes:,} bytes follow."
        )
    if num_bytes % dtype.itemsize:
        amount = "an odd number of bytes" if num_bytes % 2 else f"{num_bytes:,} bytes"
        raise UserError(f"{name} has {amount}, so it does not hold {dtype.name} token ids. Check --token-dtype.")


def as_token_ids(data: bytes, dtype: np.dtype, name: str) -> np.ndarray:
    """Convert stored ids to int64. Megatron and LitGPT can store them as floats."""
    values = np.frombuffer(data, dtype, count=len(data) // dtype.itemsize)
    if dtype.kind == "f":
        with np.errstate(invalid="ignore"):
            are_whole = (np.abs(values) < 2**31) & (values == np.floor(values))
        if not are_whole.all():
            raise UserError(f"{name} holds {dtype.name} values that are not whole numbers, so they are not token ids.")
    return values.astype(np.int64)


def cut_at_delimiters(blocks: Iterable[np.ndarray], eos_id: int | None, bos_id: int | None) -> Iterator[Record]:
    """Yield the token ids unchanged, cut after each EOS token so that validation takes whole documents.

    A block that has no EOS token is cut before each BOS token.
    """
    position = 0
    unfinished_document = np.empty(0, np.int64)
    for block in blocks:
        token_ids = np.concatenate([unfinished_document, block])
        cuts = np.flatnonzero(token_ids == eos_id) + 1
        if len(cuts) == 0:
            cuts = np.flatnonzero(token_ids[1:] == bos_id) + 1
        documents = np.split(token_ids, cuts)
        unfinished_document = documents.pop()
        if len(unfinished_document) >= BLOCK_SIZE:  # or a file without delimiters would fill the memory
            documents.append(unfinished_document)
            unfinished_document = np.empty(0, np.int64)
        for document in documents:
            yield Record(f"token {position}", document)
            position += len(document)
    if len(unfinished_document):
        yield Record(f"token {position}", unfinished_document)


def read_documents(
    stream: io.BufferedReader, name: str, dtype: np.dtype, ends: Iterable[int], index_name: str, max_size: int
) -> Iterator[np.ndarray | BadRecord]:
    """Yield the documents of the rest of the stream, given the offset in tokens at which an index says each ends."""
    position = 0
    for end in ends:
        if end < position:
            raise UserError(f"{index_name} is damaged: its documents are out of order at token {position:,}.")
        num_bytes = (end - position) * dtype.itemsize
        if num_bytes > max_size:
            yield record_too_long(max_size)
            num_bytes_found = _skip(stream, num_bytes)
        else:
            data = stream.read(num_bytes)
            num_bytes_found = len(data)
            if data and num_bytes_found == num_bytes:
                yield as_token_ids(data, dtype, name)
        if num_bytes_found < num_bytes:
            raise _index_mismatch(name, index_name, "more")
        position = end
    if stream.read(1):
        raise _index_mismatch(name, index_name, "fewer")


def _index_mismatch(name: str, index_name: str, comparison: str) -> UserError:
    return UserError(
        f"{index_name} lists {comparison} tokens than {name} holds. One of the two is cut short, or is from other data."
    )


def _skip(stream: io.BufferedReader, num_bytes: int) -> int:
    """Read past `num_bytes`, and return how many there were."""
    skipped = 0
    while skipped < num_bytes and (data := stream.read(min(BLOCK_SIZE, num_bytes - skipped))):
        skipped += len(data)
    return skipped
