"""Reads the lists of document offsets that OLMo (Dolma) and datatrove write beside files of bare token ids.

OLMo's `NAME.csv.gz` has no header, and a row `start,end,id,source,line` for each document. datatrove's
`NAME.ds.index` has each document's end as a uint64, and its `NAME.ds.metadata` starts `TOKENIZER|BYTES PER ID`.
"""

import csv
import gzip
import io
import re
import zlib
from collections.abc import Iterator

import numpy as np

from llm.data.prepare.input_file import InputFile
from llm.data.prepare.limits import MAX_DESCRIPTION_SIZE
from llm.errors import UserError

_OLMO_FIRST_ROW = re.compile(rb"0,\d+,")
_DATATROVE_METADATA = re.compile(rb"[^\n]*\|([24])\r?(\n|$)")
_READ_SIZE = 2**19


def is_olmo_index(file: InputFile) -> bool:
    """Tell OLMo's list of documents from a table of text with the same name. A damaged file is taken for the list."""
    try:
        with file.open() as stream:
            return _OLMO_FIRST_ROW.match(stream.read(64)) is not None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        return True


def olmo_document_ends(index: InputFile) -> Iterator[int]:
    """Yield the offset in tokens at which each document ends."""
    csv.field_size_limit(max(csv.field_size_limit(), _READ_SIZE))
    previous_end = 0
    try:
        with index.open() as stream:
            text = io.TextIOWrapper(stream, "latin-1", newline="")
            for row in csv.reader(iter(lambda: text.readline(_READ_SIZE), "")):
                if not row:
                    continue
                if int(row[0]) != previous_end:
                    raise ValueError(f"no document starts at token {previous_end:,}")
                previous_end = int(row[1])
                yield previous_end
    except (csv.Error, ValueError, IndexError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise UserError(f"{index.name} is damaged or cut short: {error}.") from None


def datatrove_document_ends(index: InputFile) -> Iterator[int]:
    """Yield the offset in tokens at which each document ends."""
    if index.size % 8:
        raise UserError(f"{index.name} is damaged or cut short: {index.size:,} bytes are no whole number of offsets.")
    with index.open_raw() as stream:
        while data := stream.read(_READ_SIZE):
            yield from np.frombuffer(data, "<u8").tolist()


def datatrove_dtype(metadata: InputFile) -> np.dtype | None:
    """Return the type of the ids. Early versions of datatrove do not record it."""
    match = _DATATROVE_METADATA.match(metadata.read_whole(MAX_DESCRIPTION_SIZE))
    return None if match is None else np.dtype(f"<u{int(match[1])}")


def check_datatrove_loss_mask(mask: InputFile) -> None:
    """Refuse a `NAME.ds.loss` that leaves any token out of the loss, since packed documents have no labels."""
    with mask.open_raw() as stream:
        while data := stream.read(_READ_SIZE):
            if b"\0" in data:
                raise UserError(
                    f"{mask.name} leaves some tokens out of the loss, which is not supported for token files. "
                    "To train on all of them, move it away."
                )
