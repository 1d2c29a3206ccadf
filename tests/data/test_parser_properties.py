"""For each parser: what was written is read back, and damaged bytes give a clear error, never a traceback."""

import csv
import dataclasses
import gzip
import io
import json
import random

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import torch
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from llm.config.data import PrepareConfig
from llm.data.prepare import json_files, megatron_index, text_files, token_arrays
from llm.data.prepare.companions import with_companions
from llm.data.prepare.input_file import InputFile
from llm.data.prepare.inputs import format_of
from llm.data.prepare.readers import read_records
from llm.data.prepare.records import BadRecord
from llm.data.tokenizer import load_tokenizer
from llm.errors import UserError
from tests.data import token_writers as writers

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
TOKENIZER = load_tokenizer("bytes")
EOS = 256
# Characters that mean something to a parser come up often. CR is left out, since it is read as LF.
CHARACTERS = st.sampled_from('ab ,;|\t\n"\\[]{}:é一🙂\u2028') | st.characters(
    exclude_categories=["Cs"], exclude_characters="\r\0\ufeff"
)
TEXTS = st.lists(st.text(CHARACTERS, max_size=30), min_size=1, max_size=6)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])
DOCUMENTS = st.lists(st.lists(st.integers(1, 255), min_size=3, max_size=20), min_size=2, max_size=6)


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """So that values straddle the ends of buffers."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "READ_SIZE", 7)
        patch.setattr(text_files, "READ_SIZE", 7)
        patch.setattr(megatron_index, "_ENTRIES_PER_BLOCK", 3)
        patch.setattr(token_arrays, "BLOCK_SIZE", 23)
        yield


def read(files, **options):
    """Return the contents of the first file's records. The other files lie beside it."""
    by_name = {
        name: InputFile(name, len(data), lambda data=data: io.BytesIO(data), str) for name, data in files.items()
    }
    name = next(iter(files))
    file = with_companions(dataclasses.replace(by_name[name], format=format_of(name)), by_name.get)
    contents = []
    for record in read_records(file, PrepareConfig(**options), TOKENIZER):
        if isinstance(record.content, BadRecord):
            raise UserError(f"{name}: {record.content.reason}")
        contents.append(record.content.tolist() if isinstance(record.content, np.ndarray) else record.content)
    return contents


def written(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


@seeded
@given(TEXTS, ENCODINGS, st.sampled_from([None, 0, 2]), st.booleans())
def test_json_round_trips(texts, encoding, indent, ensure_ascii):
    rows = [{"n": [1.5e3, None, {"a": True}], "text": text} for text in texts]
    array = json.dumps(rows, indent=indent, ensure_ascii=ensure_ascii)
    objects = "\n".join(json.dumps(row, indent=indent, ensure_ascii=ensure_ascii) for row in rows)
    assert read({"a.json": array.encode(encoding)}) == read({"a.json": objects.encode(encoding)}) == texts


@seeded
@given(TEXTS, ENCODINGS, st.sampled_from(",;|\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_csv_round_trips(texts, encoding, delimiter, quoting):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter, quoting=quoting).writerows([["id", "text"], *enumerate(texts)])
    assert read({"a.csv": buffer.getvalue().encode(encoding)}) == texts


@seeded
@given(TEXTS, ENCODINGS, st.sampled_from(["\n", "\r\n"]))
def test_text_round_trips(texts, encoding, newline):
    text = "\n".join(texts)
    files = {"a.txt": text.replace("\n", newline).encode(encoding)}
    filled_lines = [line for line in text.split("\n") if line.strip()]
    assert read(files) == [text]
    assert read(files, text_unit="line") == filled_lines
    assert [line for part in read(files, text_unit="paragraph") for line in part.split("\n")] == filled_lines


@seeded
@given(st.text("ab 一开é“🙂", min_size=1, max_size=20), st.sampled_from(["utf-16-le", "utf-16-be"]))
def test_lines_of_utf16_with_no_mark_are_never_misread(text, encoding):
    try:
        assert read({"a.txt": f"{text}\n".encode(encoding)}) == [f"{text}\n"]
    except UserError as error:
        assert "--encoding" in str(error)


def saved_tensor(documents, zipped):
    tensor = torch.tensor([token for document in documents for token in document])
    return {"a.pt": written(lambda buffer: torch.save(tensor, buffer, _use_new_zipfile_serialization=zipped))}


TOKEN_WRITERS = {
    "megatron": lambda documents: writers.megatron(documents, "int32", sentence_length=4),
    "megatron lazy": writers.megatron_lazy,
    "olmo": lambda documents: writers.olmo(documents, "uint32"),
    "datatrove": writers.datatrove,
    "litdata": writers.litdata,
    "litdata, default loader": lambda documents: writers.litdata(documents, tokens_loader=False),
    "litgpt": writers.litgpt_packed,
    "llm.c": writers.llmc,
    "npy": lambda documents: {"a.npy": written(lambda buffer: np.save(buffer, np.concatenate(documents)))},
    "pt": lambda documents: saved_tensor(documents, zipped=True),
    "legacy pt": lambda documents: saved_tensor(documents, zipped=False),
}


@seeded
@given(DOCUMENTS)
def test_token_files_round_trip(bodies):
    documents = [[*body, EOS] for body in bodies]
    for layout, write in TOKEN_WRITERS.items():
        assert read(write(documents)) == documents, layout
    for dtype in ("uint16", "uint32", "int64"):
        assert read({"a.bin": writers.flat(documents, dtype)}) == documents, dtype


def damaged_copies(data, positions):
    """Yield `data` cut short, and with a byte changed, at up to 60 of the positions."""
    generator = random.Random(0)
    for position in generator.sample(list(positions), min(60, len(positions))):
        if position:
            yield data[:position]
        changed_byte = data[position] ^ generator.choice([1, 2, 4, 0x20, 0x80, 0xFF])
        yield data[:position] + bytes([changed_byte]) + data[position + 1 :]


def read_or_none(files):
    """Any error but a UserError that names a file fails the test."""
    try:
        return read(files)
    except UserError as error:
        assert any(name in str(error) for name in files), error
        return None


SOME_DOCUMENTS = [[*range(200, 203 + 3 * number), EOS] for number in range(4)]


@pytest.mark.parametrize("layout", TOKEN_WRITERS)
def test_damage_to_a_header_or_an_index_never_gives_other_token_ids(layout):
    """Most formats have no checksum, so a changed id cannot be noticed. Everything around the ids can."""
    files = TOKEN_WRITERS[layout](SOME_DOCUMENTS)
    expected = [token for document in SOME_DOCUMENTS for token in document if token != EOS]
    num_refused = 0
    for name, data in files.items():
        positions = set(range(len(data)))
        if layout != "pt":  # its zip archive has checksums
            for dtype in ("uint16", "uint32", "int64"):
                for document in SOME_DOCUMENTS:
                    ids = writers.flat([document], dtype)
                    positions -= set(range(data.find(ids), data.find(ids) + len(ids))) if ids in data else set()
        if layout == "legacy pt":
            positions = {position for position in positions if position < data.index(b"QK")}  # not the shape
        for damaged in damaged_copies(data, sorted(positions)):
            documents = read_or_none(files | {name: damaged})
            num_refused += documents is None
            if documents is not None:
                assert [token for document in documents for token in document if token != EOS] == expected, damaged
    assert num_refused > 10


@pytest.mark.parametrize("layout", TOKEN_WRITERS)
def test_a_token_file_that_is_cut_short_is_refused(layout):
    files = TOKEN_WRITERS[layout](SOME_DOCUMENTS)
    name, data = next(iter(files.items()))
    for size in {len(data) // 2, *range(len(data) - 16, len(data))}:
        assert read_or_none(files | {name: data[:size]}) is None, size


ROWS = [{"id": number, "text": f'naïve "{number}",\n🙂'} for number in range(4)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()
TABLE = pyarrow.Table.from_pylist(ROWS)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.jsonl", JSONL),
        ("a.json", json.dumps(ROWS, indent=1).encode()),
        ("a.json", json.dumps(ROWS).encode("utf-16")),
        ("a.csv", 'sep=;\nid;text\n1;"a ""é"";\nb"\n2;c\n'.encode()),
        ("a.txt", "naïve\n\n🙂 text\n".encode("utf-32")),
        ("a.parquet", written(lambda buffer: pyarrow.parquet.write_table(TABLE, buffer))),
        ("a.arrow", written(lambda buffer: pyarrow.feather.write_feather(TABLE, buffer, "uncompressed"))),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_text_is_refused_by_name_or_gives_valid_text(name, data):
    results = [read_or_none({name: damaged}) for damaged in damaged_copies(data, range(len(data)))]
    assert None in results
    for texts in filter(None, results):
        assert len(texts) <= len(ROWS)
        "".join(texts).encode()  # which raises if a surrogate is left


@pytest.mark.parametrize(
    "data",
    [gzip.compress(JSONL, mtime=0), zstd.compress(JSONL, options={zstd.CompressionParameter.checksum_flag: 1})],
    ids=["gzip", "zstd"],
)
def test_damage_to_a_compressed_file_never_gives_other_text(data):
    for damaged in damaged_copies(data, range(len(data))):
        assert read_or_none({"a.jsonl": damaged}) in (None, [row["text"] for row in ROWS])
