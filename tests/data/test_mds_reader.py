"""Our decoder of shards, against Streaming's writer and reader, and against damaged and oversized input."""

import io
import json
import struct
import tempfile
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import MDSWriter
from streaming.base.compression import compress

from llm.data.dataset import open_split
from llm.data.index import Shard, ShardFile
from llm.data.mds_reader import MAX_ROW_BYTES, read_row_by_ranges
from llm.data.shard_files import copy_shard
from llm.data.stream.shards import ShardReader
from llm.errors import Corrupt, UserError
from tests.data.stored import stored_rows

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)
CODECS = ["br:1", "bz2", "gz:1", "snappy", "zstd"]
OTHER_COLUMNS = {"a": ("int", 7), "m": ("str", "naïve"), "u": ("bytes", b"xyz"), "z": ("float32", 0.5)}


def write(folder, columns, rows, **options):
    with MDSWriter(columns=columns, out=str(folder), **options) as out:
        for row in rows:
            out.write(row)
    return open_split(str(folder))


@seeded
@given(
    dtype=st.sampled_from(["uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]),
    encoding=st.sampled_from(["ndarray", "ndarray:{dtype}", "ndarray:{dtype}:{length}", "bytes"]),
    length=st.sampled_from([1, 2, 255, 256, 65_536]),
    has_labels=st.booleans(),
    others=st.sets(st.sampled_from(sorted(OTHER_COLUMNS))),
    compression=st.sampled_from([None, *CODECS]),
)
def test_whatever_streaming_writes_is_read_back(dtype, encoding, length, has_labels, others, compression):
    token_ids = np.random.default_rng(length).integers(256, size=(3, length))
    columns = {name: OTHER_COLUMNS[name][0] for name in others}
    columns["tokens"] = encoding.format(dtype=dtype, length=length)
    if has_labels:
        columns["labels"] = "ndarray:int64"
    other_values = {name: OTHER_COLUMNS[name][1] for name in others}
    rows = [
        {**other_values, "labels": -ids, "tokens": ids.tobytes() if encoding == "bytes" else ids.astype(dtype)}
        for ids in token_ids
    ]
    with tempfile.TemporaryDirectory() as folder:
        split = write(f"{folder}/data", columns, rows, compression=compression, size_limit=2000 + 20 * length)
        reader = ShardReader([split], None, 0.0)
        for index, ids in enumerate(token_ids):
            for sample in (reader.row(split, index), reader.peek(split, index)):
                assert np.array_equal(sample.token_ids, ids)
                assert np.array_equal(sample.labels, -ids) if has_labels else sample.labels is None


def test_our_own_shards_read_as_streaming_reads_them(dataset):
    split = open_split(str(dataset / "train"))
    reader = ShardReader([split], None, 0.0)
    assert [reader.row(split, row).token_ids.tolist() for row in range(split.rows)] == stored_rows(dataset / "train")
    for row in (-1, split.rows):
        with pytest.raises(IndexError):
            reader.row(split, row)


@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:uint16", "ndarray:uint16:4"])
def test_a_mangled_row_is_named_or_has_its_length(tmp_path, encoding):
    rows = [{"text": "abc", "tokens": np.arange(4, dtype=np.uint16)}] * 3
    split = write(tmp_path / "data", {"text": "str", "tokens": encoding}, rows)
    original = split.store.read("shard.00000.mds")
    random = np.random.default_rng(0)
    num_refused = 0
    for _ in range(1000):
        data = bytearray(original)
        data[random.integers(-60, 20)] = random.choice([0, 1, 4, 5, 8, 16, 128, 255])  # the rows, or their offsets
        for row in range(3):
            try:
                columns = read_row_by_ranges(lambda start, end, data=data: data[start:end], split.shards[0], row, "x")
            except Corrupt as error:
                assert f"Row {row} of the shard x/shard.00000.mds cannot be decoded" in str(error)
                num_refused += 1
            else:
                assert columns["tokens"].shape == (4,)
    assert num_refused > 100


def test_a_matrix_of_tokens_and_labels_of_another_length_are_refused(tmp_path):
    rows = [{"tokens": np.ones((2, 3)), "labels": np.ones(6)}, {"tokens": np.ones(6), "labels": np.ones(5)}]
    split = write(tmp_path / "data", {"labels": "ndarray", "tokens": "ndarray"}, rows)
    for row, problem in enumerate(["should be one sequence", "differ in length"]):
        with pytest.raises(Corrupt, match=problem):
            ShardReader([split], None, 0.0).row(split, row)


def test_a_row_past_the_limit_is_refused_before_it_is_read():
    shard = Shard(rows=1, layout=None, raw=ShardFile("big.mds", 2**31, {}), zip=None)

    def read_offsets(start, end):
        assert end - start == 8
        return struct.pack("<2I", 100, 101 + MAX_ROW_BYTES)

    with pytest.raises(UserError, match="a row may have up to 268,435,456"):
        read_row_by_ranges(read_offsets, shard, 0, "here")


@pytest.mark.parametrize("compression", CODECS)
@pytest.mark.parametrize("fault", ["bomb", "cut short"])
def test_a_compressed_shard_cannot_outgrow_its_entry(tmp_path, compression, fault):
    folder = tmp_path / "data"
    write(folder, {"tokens": "ndarray"}, [{"tokens": np.arange(100)}], compression=compression)
    index = json.loads((folder / "index.json").read_text())
    stored = index["shards"][0]["zip_data"]
    path = folder / stored["basename"]
    content = compress(compression, bytes(24 * 2**20)) if fault == "bomb" else path.read_bytes()[:-20]
    stored["bytes"] = path.write_bytes(content)
    (folder / "index.json").write_text(json.dumps(index))
    split = open_split(str(folder))

    import pyarrow  # noqa: F401 (so that importing it is not counted)

    target = io.BytesIO()
    tracemalloc.start()
    try:
        with pytest.raises(Corrupt, match=r"holds more than the [\d,]+ bytes|cannot be decompressed"):
            copy_shard(split.store, split.shards[0], target)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 12 * 2**20 and target.tell() <= split.shards[0].raw.bytes
