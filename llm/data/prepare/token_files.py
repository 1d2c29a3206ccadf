"""Reads files that already hold token ids, and finds their documents by an index or by the EOS tokens."""

import io
import itertools
import math
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from llm.config.data import PrepareConfig
from llm.data.prepare import bare_tokens, lightning_chunks, offset_indexes
from llm.data.prepare.input_file import InputFile, temporary_copy
from llm.data.prepare.limits import MAX_NPY_HEADER_SIZE
from llm.data.prepare.megatron_index import read_megatron_index
from llm.data.prepare.padding import find_padding
from llm.data.prepare.pt_files import read_pt
from llm.data.prepare.records import NUM_SAMPLE_ROWS, PADDING_REMOVED, SPECIAL_TOKENS_ADDED, BadRecord, Record
from llm.data.prepare.token_arrays import BLOCK_SIZE, cut_at_delimiters, read_blocks, read_documents
from llm.data.tokenizer import Tokenizer
from llm.errors import UserError

TOKEN_FORMATS = ("bin", "npy", "pt")
_NPY_MAGIC = b"\x93NUMPY"
_MIN_FILLING = 16  # equal ordinary tokens at the end of a LitGPT chunk, from which on they are taken for its filling


class _LlmcFormat(NamedTuple):
    """One of llm.c's two layouts of a `.bin` file."""

    version: int
    dtype: str


_LLMC_FORMAT_BY_MAGIC = {
    20240520: _LlmcFormat(version=1, dtype="<u2"),
    20240801: _LlmcFormat(version=7, dtype="<u4"),
}
_LLMC_HEADER_SIZE = 1024
_LLMC_HEADER_FIELDS = struct.Struct("<3i")  # magic number, version, number of tokens


def read_token_file(
    stream: io.BufferedReader, file: InputFile, config: PrepareConfig, tokenizer: Tokenizer | None
) -> Iterator[Record]:
    """Yield the file's documents. Its layout comes from an index beside it, or its header, or else its content."""
    return _TokenFileReader(stream, file, config, tokenizer).records()


class _TokenFileReader:
    """Reads one token file, of any layout."""

    def __init__(
        self, stream: io.BufferedReader, file: InputFile, config: PrepareConfig, tokenizer: Tokenizer | None
    ) -> None:
        self.stream = stream
        self.file = file
        self.name = file.name
        self.config = config
        self.tokenizer = tokenizer
        self.eos_id = None if tokenizer is None else tokenizer.eos_id
        self.bos_id = None if tokenizer is None or config.input_rules == 1 else tokenizer.bos_id
        self.start = stream.peek(bare_tokens.SAMPLE_SIZE)[: bare_tokens.SAMPLE_SIZE]

    def records(self) -> Iterator[Record]:
        if self.file.format == "pt":
            return self._read_pt()
        if self.config.input_rules == 1:
            return self._read_as_release_1()
        if self.start.startswith(_NPY_MAGIC):
            return self._read_npy()
        if self.start.startswith(lightning_chunks.PACKED_MAGIC):
            return self._read_packed_chunk()

        if index := self.file.companion(".idx"):
            dtype, document_ends = read_megatron_index(index, self.file.size)
            return self._read_indexed(dtype, document_ends, index)
        if index := self.file.companion(lightning_chunks.LITDATA_INDEX):
            max_size = self.config.max_record_size
            return self._delimit(lightning_chunks.read_litdata_chunk(self.stream, self.name, index, max_size))
        if index := self.file.companion(".csv.gz"):
            return self._read_by_offsets(index, offset_indexes.olmo_document_ends, dtype=None)

        if loss_mask := self.file.companion(".loss"):
            offset_indexes.check_datatrove_loss_mask(loss_mask)
        metadata = self.file.companion(".metadata")
        recorded_dtype = None if metadata is None else offset_indexes.datatrove_dtype(metadata)
        if index := self.file.companion(".index"):
            return self._read_by_offsets(index, offset_indexes.datatrove_document_ends, recorded_dtype)
        return self._read_llmc_or_bare(recorded_dtype)

    def _read_as_release_1(self) -> Iterator[Record]:
        """That release knew no index, and read a headerless .bin file only as 16-bit ids."""
        if self.file.format == "npy":
            return self._read_npy()
        needs_wide_ids = self.tokenizer is not None and self.tokenizer.vocab_size > 2**16
        return self._read_llmc_or_bare(None if needs_wide_ids else np.dtype("<u2"))

    def _read_llmc_or_bare(self, dtype: np.dtype | None) -> Iterator[Record]:
        magic, version, num_tokens = _LLMC_HEADER_FIELDS.unpack_from(self.start.ljust(_LLMC_HEADER_FIELDS.size, b"\0"))
        llmc_format = _LLMC_FORMAT_BY_MAGIC.get(magic)
        if llmc_format is None:
            if dtype is None:
                dtype = bare_tokens.choose_dtype(self.start, self.name, self.config, self.tokenizer)
            return self._cut(read_blocks(self.stream, self.name, dtype, num_tokens=None))
        if version != llmc_format.version:
            raise UserError(f"{self.name} has an llm.c header of version {version}, which is not known.")
        self.stream.read(_LLMC_HEADER_SIZE)
        return self._cut(read_blocks(self.stream, self.name, np.dtype(llmc_format.dtype), num_tokens))

    def _read_npy(self) -> Iterator[Record]:
        shape, dtype = _read_npy_header(self.stream, self.name)
        if index := self.file.companion(".csv.gz"):
            return self._read_indexed(dtype, offset_indexes.olmo_document_ends(index), index)
        return self._read_array(read_blocks(self.stream, self.name, dtype, math.prod(shape)), shape)

    def _read_pt(self) -> Iterator[Record]:
        with temporary_copy(self.stream) as path:
            tensor = read_pt(path, self.name)
            starts = range(0, tensor.size, BLOCK_SIZE)
            blocks = (tensor.flat[start : start + BLOCK_SIZE].astype(np.int64) for start in starts)
            yield from self._read_array(blocks, tensor.shape)

    def _read_array(self, blocks: Iterator[np.ndarray], shape: tuple[int, ...]) -> Iterator[Record]:
        """Read an array as one run of tokens, unless it has rows that are padded."""
        if self.config.input_rules == 1 or len(shape) < 2 or not 0 < shape[-1] <= BLOCK_SIZE:
            yield from self._cut(blocks)
            return
        first_block = next(blocks, np.empty(0, np.int64))
        blocks = itertools.chain([first_block], blocks)
        first_rows = list(itertools.islice(_rows_of([first_block], shape[-1]), NUM_SAMPLE_ROWS))
        padding = find_padding(first_rows, self.config, self.tokenizer, self.name)
        if padding is None:
            yield from self._cut(blocks)
            return
        for number, row in enumerate(_rows_of(blocks, shape[-1]), 1):
            token_ids = row[padding.real_span(row)]
            yield Record(f"row {number}", token_ids, {PADDING_REMOVED: len(row) - len(token_ids)})

    def _read_by_offsets(
        self, index: InputFile, read_ends: Callable[[InputFile], Iterator[int]], dtype: np.dtype | None
    ) -> Iterator[Record]:
        """Read bare ids by an index of offsets in tokens, which does not say what type the ids have."""
        is_compressed = not self.stream.seekable()
        if dtype is None and (is_compressed or self.config.token_dtype):
            dtype = bare_tokens.choose_dtype(self.start, self.name, self.config, self.tokenizer)
        if dtype is None:
            dtype = self._dtype_from_size(num_tokens=max(read_ends(index), default=0), index_name=index.name)
        return self._read_indexed(dtype, read_ends(index), index)

    def _dtype_from_size(self, num_tokens: int, index_name: str) -> np.dtype:
        # A file that has lost just half of its bytes fits a narrower type, so the content must agree.
        wide_dtype = bare_tokens.wide_dtype(self.start, self.tokenizer)
        narrowest = 2 if wide_dtype is None else wide_dtype.itemsize
        for item_size in (2, 4, 8):
            if num_tokens * item_size == self.file.size and item_size >= narrowest:
                return np.dtype(f"<u{item_size}")
        raise UserError(
            f"{index_name} lists {num_tokens:,} tokens, which does not fit the {self.file.size:,} bytes of "
            f"{self.name}. One of the two is cut short, or is from other data. If neither is, give --token-dtype."
        )

    def _read_indexed(self, dtype: np.dtype, document_ends: Iterator[int], index: InputFile) -> Iterator[Record]:
        max_size = self.config.max_record_size
        return self._delimit(read_documents(self.stream, self.name, dtype, document_ends, index.name, max_size))

    def _delimit(self, documents: Iterator[np.ndarray | BadRecord]) -> Iterator[Record]:
        """Give an index's documents the special tokens that the config asks for, where they lack them.

        Otherwise their boundaries would be lost in packing.
        """
        first_documents = _take_sample(documents)
        are_packed = self._are_packed_sequences(first_documents)
        for number, document in enumerate(itertools.chain(first_documents, documents), 1):
            location = f"document {number}"
            if isinstance(document, BadRecord) or are_packed:
                yield Record(location, document)
                continue
            prefix = []
            if self.config.bos and self.bos_id is not None and document[0] != self.bos_id:
                prefix.append(self.bos_id)
            suffix = []
            # Some writers put the EOS token before each document, which separates them just as well.
            if self.config.eos and self.eos_id is not None and self.eos_id not in (document[0], document[-1]):
                suffix.append(self.eos_id)
            if prefix or suffix:
                document = np.concatenate([np.array(prefix, np.int64), document, np.array(suffix, np.int64)])
            yield Record(location, document, {SPECIAL_TOKENS_ADDED: len(prefix) + len(suffix)})

    def _are_packed_sequences(self, first_items: list[np.ndarray | BadRecord]) -> bool:
        """Whether an index lists sequences of one length that cut across documents, as Pythia's does."""
        items = [item for item in first_items if isinstance(item, np.ndarray)]
        has_one_length = len({len(item) for item in items[:-1]}) == 1 and len(items) > 2  # the last may be short
        return has_one_length and any(self.eos_id in item[1:-1] for item in items)

    def _cut(self, blocks: Iterable[np.ndarray]) -> Iterator[Record]:
        return cut_at_delimiters(blocks, self.eos_id, self.bos_id)

    def _read_packed_chunk(self) -> Iterator[Record]:
        """Read a chunk of LitGPT's, without the run of one token that fills up the last chunk of a data set."""
        num_removed = 0

        def without_filling(blocks: Iterator[np.ndarray]) -> Iterator[np.ndarray]:
            nonlocal num_removed
            run = np.empty(0, np.int64)  # the equal ids at the end of what has been read
            for block in blocks:
                token_ids = np.concatenate([run, block])
                others = np.flatnonzero(token_ids != token_ids[-1:])
                run_start = others[-1] + 1 if len(others) else 0
                yield token_ids[:run_start]
                run = token_ids[run_start:]
            num_kept = len(run)
            if self.eos_id in run[:1]:
                num_kept = 1  # it ends the last document
            elif self.bos_id in run[:1] or len(run) >= _MIN_FILLING:
                num_kept = 0
            num_removed = len(run) - num_kept
            yield run[:num_kept]

        last_record = None  # held back, to carry the count
        for record in self._cut(without_filling(lightning_chunks.read_packed_chunk(self.stream, self.name))):
            if last_record is not None:
                yield last_record
            last_record = record
        if last_record is not None:
            yield last_record._replace(changes={PADDING_REMOVED: num_removed})


def _take_sample(documents: Iterator[np.ndarray | BadRecord]) -> list[np.ndarray | BadRecord]:
    """Take the first documents, but few if they are long, and none after a bad one."""
    sample = []
    num_tokens = 0
    for document in documents:
        sample.append(document)
        num_tokens += len(document)
        if isinstance(document, BadRecord) or num_tokens >= BLOCK_SIZE or len(sample) == NUM_SAMPLE_ROWS:
            break
    return sample


def _rows_of(blocks: Iterable[np.ndarray], row_length: int) -> Iterator[np.ndarray]:
    rest = np.empty(0, np.int64)
    for block in blocks:
        token_ids = np.concatenate([rest, block])
        size = len(token_ids) - len(token_ids) % row_length
        yield from token_ids[:size].reshape(-1, row_length)
        rest = token_ids[size:]


def _read_npy_header(stream: io.BufferedReader, name: str) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and the type of an array of integers, and refuse any other."""
    npy_format: Any = np.lib.format
    try:
        is_version_1 = npy_format.read_magic(stream) == (1, 0)
        size_field = stream.read(2 if is_version_1 else 4)
        size = int.from_bytes(size_field, "little")
        if size > MAX_NPY_HEADER_SIZE:
            raise ValueError(f"its header is over the limit of {MAX_NPY_HEADER_SIZE:,} bytes")
        parse = npy_format.read_array_header_1_0 if is_version_1 else npy_format.read_array_header_2_0
        header = io.BytesIO(size_field + stream.read(size))
    except ValueError as error:
        raise UserError(f"{name} is not a .npy file: {error}.") from None
    try:
        with warnings.catch_warnings(action="ignore"):
            shape, fortran_order, dtype = parse(header)
    except Exception:  # The header is a Python literal, whose parsing raises errors of many types.
        raise UserError(f"{name} is damaged: its .npy header cannot be parsed.") from None

    is_column_major = fortran_order and len(shape) > 1
    if dtype.kind not in "iu" or is_column_major:
        raise UserError(f"{name} must hold integers in row order, and holds {dtype}. Pickled objects are never read.")
    return shape, dtype
