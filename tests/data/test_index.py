"""The index is parsed in pieces and held in arrays. It must still say what `json` says, and be checked whole."""

import io
import json
import shutil
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import MDSWriter

from dalsegno.commands.inspection import inspect
from llm.data import index, index_parser
from llm.data.dataset import open_dataset, open_split
from llm.data.index import ShardIndex
from llm.data.shard_files import read_content_sample
from llm.data.stream.shards import ShardReader
from llm.errors import AccessDenied, Corrupt, UserError
from llm.stores import open_store
from llm.stores.base import checksum
from tests.hooks import stop_after

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def entry(name="shard.mds", rows=3, hashes=None, **fields):
    return {
        "column_encodings": ["ndarray:uint16"],
        "column_names": ["tokens"],
        "column_sizes": [None],
        "compression": None,
        "format": "mds",
        "hashes": [],
        "raw_data": {"basename": name, "bytes": 1000 + rows, "hashes": hashes or {}},
        "samples": rows,
        "size_limit": 1000,
        "version": 2,
        "zip_data": None,
        **fields,
    }


def index_text(entries):
    return json.dumps({"shards": entries, "version": 2}).encode()


def parse(text, chunk_bytes=1000):
    with mock.patch.object(index_parser, "_CHUNK_BYTES", chunk_bytes):
        return ShardIndex("here", index_parser.parse_entries(io.BytesIO(text), "here/index.json"))


def as_dicts(shards):
    return json.loads(json.dumps([shard.entry() for shard in shards]))


def release_1_fingerprint(entries):
    contents = [(shard["samples"], shard["raw_data"]["bytes"], shard["raw_data"]["hashes"]) for shard in entries]
    return checksum(json.dumps(contents, sort_keys=True).encode())


# Names are made of text that looks like the structure around them.
pieces = st.sampled_from(["a", "part-1/b", "}, {", '"shards": [', "]}", "\\", "東", '"'])
names = st.lists(pieces, min_size=1, max_size=3).map("".join)
hashes = st.dictionaries(st.sampled_from(["xxh64", "sha1"]), names)
encodings = st.sampled_from([["ndarray:uint16"], ["bytes"]])
entry_lists = st.lists(
    st.builds(entry, names, st.integers(0, 9), hashes, column_encodings=encodings), min_size=1, max_size=12
)
other_keys = st.sampled_from([{}, {"notes": [{"a": 1}, {"b": 2}, {}]}, {"old": {"shards": [entry(), entry()]}}])


@seeded
@given(entry_lists, other_keys, st.sampled_from([None, 0, 2]), st.integers(20, 900), st.data())
def test_an_index_reads_as_json_reads_it_wherever_it_is_cut(entries, others, indent, chunk_bytes, data):
    document = dict(data.draw(st.permutations([("shards", entries), ("version", 2), *others.items()])))
    text = json.dumps(document, indent=indent, ensure_ascii=data.draw(st.booleans()))
    shards = parse(text.encode(data.draw(st.sampled_from(["utf-8", "utf-8-sig"]))), chunk_bytes)
    assert as_dicts(shards) == entries
    places = [(number, row) for number, shard in enumerate(entries) for row in range(shard["samples"])]
    assert [shards.locate(row) for row in range(shards.rows)] == places
    for count in range(len(entries) + 1):
        assert shards.checksum(count) == release_1_fingerprint(entries[:count])


@settings(seeded, max_examples=300)
@given(st.integers(20, 900), st.randoms(use_true_random=True))
def test_a_mangled_index_is_refused_or_read_as_json_reads_it(chunk_bytes, random):
    text = bytearray(index_text([entry(f"{number}.mds") for number in range(5)]))
    start = random.randrange(len(text))
    text[start : start + random.choice([0, 1, 1, 5, 2000])] = random.choice([b"", b"1", b"]", b"}, {", b'"', b"\xff"])
    try:
        shards = parse(bytes(text), chunk_bytes)
    except (UserError, Corrupt) as error:
        assert "here" in str(error)
    else:
        assert as_dicts(shards) == json.loads(text)["shards"]


@pytest.mark.parametrize("place", [0, 17, 39])
@pytest.mark.parametrize(
    ("bad_entry", "refusal"),
    [
        (entry(column_encodings=["pkl"]), "pickle"),
        (entry("../up.mds"), "outside its folder"),
        (entry(samples="3"), "shards.{place}.samples"),
        (entry(samples=10**9), "1,000,000,000 rows, which do not fit in its 1,003 bytes"),
        (entry(samples=10**30), "shards.{place}.samples"),
        (entry(raw_data={"basename": "a", "bytes": 2**32, "hashes": {}}), "under 4 GiB"),
        (entry("a" * 1025), "shards.{place}.raw_data.basename"),
        (entry(column_names=["a"] * 1001), "shards.{place}.column_names"),
    ],
)
def test_every_entry_of_every_piece_is_checked(place, bad_entry, refusal):
    entries = [entry()] * 40
    entries[place] = bad_entry
    with pytest.raises(UserError, match=refusal.format(place=place)):
        parse(index_text(entries))


def test_an_index_past_a_limit_is_refused(tmp_path, monkeypatch):
    with (tmp_path / "index.json").open("wb") as file:
        file.truncate(index.MAX_INDEX_BYTES + 1)
    with pytest.raises(UserError, match="an index may have up to 4,294,967,296"):
        open_split(str(tmp_path))
    with (tmp_path / "index.json").open("wb") as file:
        file.write(b'{"shards": [{"format": "')
        file.truncate(index.MAX_INDEX_BYTES)
    with pytest.raises(UserError, match="one of its entries has over 16,777,216 bytes"):
        open_split(str(tmp_path))
    with pytest.raises(Corrupt, match="is damaged"):
        parse(b'{"notes": ' + b"[" * 1_000_000, chunk_bytes=2**21)
    with pytest.raises(UserError, match="over 1,000 different column settings"):
        parse(index_text([entry(size_limit=size) for size in range(1001)]))
    monkeypatch.setattr(index, "MAX_SHARDS", 39)
    with pytest.raises(UserError, match="over 39 shards"):
        parse(index_text([entry()] * 40))


def test_opening_many_shards_takes_little_memory_and_touches_none(tmp_path):
    num_shards = 20_000
    entries = [entry(f"absent.{number:05}.mds", hashes={"xxh3_128": "f" * 32}) for number in range(num_shards)]
    (tmp_path / "index.json").write_bytes(index_text(entries))
    tracemalloc.start()
    try:
        with mock.patch.object(index_parser, "_CHUNK_BYTES", 2**16):
            split = open_split(str(tmp_path))
        ShardReader([split], None, 0.0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 200 * num_shards  # as dicts, they take over 1,500 bytes each
    assert split.fingerprint == release_1_fingerprint(entries)

    report = inspect(str(tmp_path))["splits"]["train"]
    assert len(report["faults"]) == 101 and report["verified_by"] == "checksum, for 100 of the shards"
    faults = inspect(str(tmp_path), max_shards=3)["splits"]["train"]["faults"]
    assert [fault.split("absent.")[1][:5] for fault in faults] == ["00000", "09999", "19999"]


def write_foreign(folder, seed, num_rows=200, **options):
    """Shards without checksums, of four rows each."""
    rows = (seed * np.arange(num_rows * 100) % 257).astype(np.uint16).reshape(num_rows, 100)
    with MDSWriter(columns={"tokens": "ndarray:uint16"}, out=str(folder), size_limit=1100, **options) as out:
        for row in rows:
            out.write({"tokens": row})
    return open_split(str(folder))


def test_foreign_sets_of_one_shape_differ_and_release_1s_fingerprint_still_matches(tmp_path):
    first = write_foreign(tmp_path / "first", seed=1)
    second = write_foreign(tmp_path / "second", seed=2)
    assert first.store.read("index.json") == second.store.read("index.json")
    assert first.fingerprint != second.fingerprint and not second.has_fingerprint(first.fingerprint)
    assert first.fingerprint == "83c71a6db3cf319e6563c1735214d6e7"  # checkpoints store it, so it may never change
    assert open_split(str(shutil.copytree(tmp_path / "first", tmp_path / "copy"))).has_fingerprint(first.fingerprint)
    assert first.has_fingerprint(release_1_fingerprint(first.store.read_json("index.json")["shards"]))

    shutil.rmtree(tmp_path / "first")
    assert first.has_fingerprint(first.fingerprint)  # it is not computed again


def test_a_resume_on_swapped_foreign_data_is_refused(new_run, tmp_path):
    folder = tmp_path / "data"
    write_foreign(folder, seed=1)
    run = new_run(f"data.path={folder}", "data.tokenizer=bytes", "max_seq_len=20")
    run.train(hooks=stop_after(2), code=75)
    shutil.rmtree(folder)
    write_foreign(folder, seed=2)
    assert "has other content" in run.train(code=2).output


def test_the_sample_of_a_large_shard_is_its_middle(tmp_path):
    content = np.arange(2**18, dtype=np.uint32).tobytes()
    (tmp_path / "a.mds").write_bytes(content)
    sample = read_content_sample(open_store(tmp_path), index.ShardFile("a.mds", 2**20, {}))
    assert sample == content[3 * 2**17 : 5 * 2**17]


@pytest.mark.parametrize("hashes", [[], ["xxh64"]])
def test_a_split_that_grew_keeps_the_fingerprint_of_its_start(tmp_path, hashes):
    before = write_foreign(tmp_path / "before", seed=1, num_rows=120, hashes=hashes)
    grown = write_foreign(tmp_path / "grown", seed=1, hashes=hashes)
    other = write_foreign(tmp_path / "other", seed=2, hashes=hashes)
    assert grown.fingerprint_of_first(before.num_shards) == before.fingerprint != grown.fingerprint
    assert grown.has_fingerprint(before.fingerprint, before.num_shards)
    assert not other.has_fingerprint(before.fingerprint, before.num_shards)
    assert not before.has_fingerprint(grown.fingerprint, grown.num_shards)


def allow_only_get_object(gate, url, folder):
    """Upload a folder, and then answer as S3 does without s3:ListBucket. Returns the paths that may be read."""
    names = list(open_store(folder).list())
    for name in names:
        open_store(url).upload(name, folder / name)
    readable = {f"{url.removeprefix('s3:/')}/{name}" for name in names}
    gate.on_request = lambda request: None if request.path in readable else "AccessDenied"
    return readable


def test_data_that_allows_only_get_object_is_read(dataset, gate, url):
    readable = allow_only_get_object(gate, url, dataset)
    assert inspect(url)["splits"] == inspect(str(dataset))["splits"]
    train = open_dataset(url).train
    assert len(ShardReader([train], None, 0.0).row(train, 0).token_ids) == 16

    prefix = url.removeprefix("s3:/")
    readable.remove(f"{prefix}/train/shard.00001.mds")
    with pytest.raises(AccessDenied, match=r"shard\.00001\.mds is missing, or may not be read.*s3:ListBucket"):
        ShardReader([train], None, 0.0).row(train, train.shard_rows[0])
    readable.remove(f"{prefix}/val/index.json")
    with pytest.raises(AccessDenied, match="/val refused"):  # the description says that there is one
        open_dataset(url)
    with pytest.raises(AccessDenied, match=r"Check the path.*s3:GetObject.*s3:ListBucket"):
        open_dataset(f"{url}/mistyped")


def test_foreign_data_that_allows_only_get_object_is_read_with_a_warning(tmp_path, gate, url, caplog):
    local = write_foreign(tmp_path / "data/train", seed=1, num_rows=8)
    allow_only_get_object(gate, url, tmp_path / "data")
    train, val = open_dataset(url)
    assert train.fingerprint == local.fingerprint and val is None
    assert "val/index.json is missing or may not be read" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-32"])
def test_an_index_in_any_encoding_of_json_is_read(encoding):
    entries = [entry(f"東京-{number}") for number in range(9)]
    text = json.dumps({"shards": entries, "version": 2}, ensure_ascii=False).encode(encoding)
    assert as_dicts(parse(text, chunk_bytes=101)) == entries
    with pytest.raises(Corrupt, match="is damaged"):
        parse(text[:-1])


@pytest.fixture
def cached_index(tmp_path, monkeypatch):
    """Writes an index that counts as large, reads it, and also returns whether it was parsed."""
    monkeypatch.setattr(index, "MIN_CACHED_INDEX_BYTES", 0)
    monkeypatch.setattr(index, "_CHECKSUM_BATCH_SIZE", 2)
    store = open_store(tmp_path / "data")

    def read(entries):
        store.write("index.json", index_text(entries))
        with mock.patch.object(index, "parse_entries", wraps=index.parse_entries) as parser:
            return index.read_index(store), parser.called

    return read


def test_a_large_index_is_parsed_once_and_its_copy_says_the_same(cached_index):
    zipped = {"compression": "zstd", "zip_data": {"basename": "z", "bytes": 5, "hashes": {}}}
    entries = [entry(f"s{rows}", rows, {"xxh64": "ab"}) for rows in range(6)] + [entry(**zipped)]
    parsed, was_parsed = cached_index(entries)
    loaded, was_parsed_again = cached_index(entries)
    assert was_parsed and not was_parsed_again
    assert list(loaded) == list(parsed) and as_dicts(loaded) == entries
    for name in ("rows", "largest_shard_bytes", "stored_bytes", "is_compressed", "has_checksum", "shard_rows"):
        assert np.array_equal(getattr(loaded, name), getattr(parsed, name)), name
    for count in (5, 7, 0, 3, 6):
        assert loaded.checksum(count) == release_1_fingerprint(entries[:count])


def test_the_copy_of_an_index_never_hides_a_change(cached_index):
    cached_index([entry("ab/c")])
    assert cached_index([entry("ab/d")])[0][0].raw.basename == "ab/d"
    with pytest.raises(UserError, match="outside its folder"):
        cached_index([entry("../d")])


def test_a_damaged_copy_of_an_index_is_made_again_and_none_is_needed(cached_index, tmp_path):
    entries = [entry()]
    cached_index(entries)
    (path,) = (tmp_path / "cache/indexes").iterdir()
    intact = path.read_bytes()
    for place in range(0, len(intact), 7):
        for damaged in (intact[:place], intact[:place] + bytes([intact[place] ^ 1]) + intact[place + 1 :]):
            path.write_bytes(damaged)
            shards, was_parsed = cached_index(entries)
            assert was_parsed and as_dicts(shards) == entries and path.read_bytes() == intact
    shutil.rmtree(path.parent)
    path.parent.write_text("in the way of the folder")
    assert as_dicts(cached_index(entries)[0]) == entries
