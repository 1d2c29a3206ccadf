"""Fetching ahead, and the cache that the ranks and jobs of a node share. Readers here stand for separate processes."""

import fcntl
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from streaming import MDSWriter

from llm.data.dataset import open_split
from llm.data.stream import shards
from llm.data.stream.cache import ShardCache
from llm.data.stream.shards import ShardReader
from llm.errors import Corrupt, Unavailable, UserError
from llm.stores import cache_root, open_store
from tests.harness import ROOT

NUM_SHARDS = 12
PATIENCE = 120  # seconds; reached only if a test fails


def write_shards(folder, first_id=0, **options):
    """One row in each shard, which holds its own number plus `first_id`."""
    with MDSWriter(columns={"tokens": "ndarray:int32"}, out=str(folder), size_limit=900, **options) as out:
        for row in range(NUM_SHARDS):
            out.write({"tokens": np.full(100, first_id + row, np.int32)})
    split = open_split(str(folder))
    assert split.num_shards == NUM_SHARDS
    return split


@pytest.fixture
def split(tmp_path):
    """Compressed, so that it goes through the cache."""
    return write_shards(tmp_path / "data", compression="gz", hashes=["xxh64"])


def reader_with_room_for(num_shards, split):
    return ShardReader([split], num_shards * split.shards.largest_shard_bytes, 0.0)


def cached():
    return sorted(int(path.stem.rpartition("-")[2]) for path in cache_root().glob("shards/*/*.mds"))


def fetch(reader, split, rows):
    reader.fetch_ahead(split, rows)
    reader.wait_for_fetches()


def upload(folder, url):
    for name in open_store(folder).list():
        open_store(url).upload(name, folder / name)
    return open_split(url)


def test_shards_are_fetched_side_by_side_while_the_caller_goes_on(tmp_path, gate, url):
    write_shards(tmp_path / "data", hashes=["xxh64"])
    split = upload(tmp_path / "data", url)
    reader = ShardReader([split], None, 0.0)
    assert not any(".mds" in request and not request.startswith("PUT") for request in gate.requests)

    everyone = threading.Barrier(4, timeout=PATIENCE)  # three downloads, and this thread

    def hold_downloads(request):
        if request.method == "GET":
            everyone.wait()

    gate.on_request = hold_downloads
    reader.fetch_ahead(split, [7, 2, 7, 9])
    everyone.wait()
    reader.wait_for_fetches()
    gate.on_request = None
    gate.requests.clear()
    assert [reader.row(split, row).token_ids[0] for row in (7, 2, 9)] == [7, 2, 9]
    assert gate.requests == []
    assert reader.peek(split, 5).token_ids[0] == 5 and cached() == [2, 7, 9]


def test_fetching_ahead_pauses_in_an_outage_and_goes_on_at_the_next_call(split, monkeypatch):
    reader = ShardReader([split], None, 3600.0)
    with monkeypatch.context() as patch:
        patch.setattr(shards, "copy_shard", mock.Mock(side_effect=[Unavailable("The store is down."), None]))
        fetch(reader, split, [4])
    assert cached() == []
    fetch(reader, split, [4])
    assert cached() == [4]


@pytest.mark.parametrize("compression", [None, "gz"])
def test_a_failure_ahead_surfaces_only_when_its_row_is_read(tmp_path, compression):
    split = write_shards(tmp_path / "data", compression=compression, hashes=["xxh64"])
    split.store.delete([split.shards[1].stored.basename])
    split.store.write(split.shards[2].stored.basename, bytes(split.shards[2].stored.bytes))
    reader = ShardReader([split], None, 0.0)
    fetch(reader, split, [0, 1, 2, 3])
    assert [reader.row(split, row).token_ids[0] for row in (0, 3)] == [0, 3]
    with pytest.raises(Corrupt, match=r"shard\.00001\.mds\S* is missing"):
        reader.row(split, 1)
    with pytest.raises(Corrupt, match=r"shard\.00002\.mds\S* does not match its checksum"):
        reader.row(split, 2)
    assert not list(cache_root().glob("shards/*/*.partial"))


def test_fetching_ahead_evicts_nothing_that_any_reader_is_about_to_use(split, monkeypatch):
    monkeypatch.setattr(shards, "FETCH_THREADS", 1)
    first = reader_with_room_for(4, split)
    second = reader_with_room_for(4, split)
    fetch(first, split, [0, 1, 2])
    fetch(second, split, [5, 6, 7])
    assert cached() == [0, 1, 2, 5]

    assert second.row(split, 6).token_ids[0] == 6  # a row that is needed now displaces the shard that is needed last
    assert cached() == [0, 1, 5, 6]

    fetch(first, split, [1])
    fetch(second, split, [5, 6, 7, 8])
    assert cached() == [1, 5, 6, 7]


def test_the_limit_covers_what_other_jobs_left_and_add(split):
    unlimited = ShardReader([split], None, 0.0)
    limited = reader_with_room_for(4, split)
    limited.row(split, 0)
    fetch(unlimited, split, range(10))
    limited.row(split, 10)
    assert len(cached()) <= 4
    with pytest.raises(UserError, match="at least four shards"):
        reader_with_room_for(3, split)


def test_many_readers_get_their_rows_within_one_limit(split, monkeypatch):
    copy_shard = shards.copy_shard
    readers = [reader_with_room_for(4, split) for _ in range(6)]
    sizes = []

    def copy_and_measure(*arguments):
        with readers[0]._cache._locked():
            sizes.append(sum(file.size for file in readers[0]._cache._list_files()))
        copy_shard(*arguments)

    def read_all(seed):
        rows = np.random.default_rng(seed).permutation(NUM_SHARDS)
        for place, row in enumerate(rows):
            readers[seed].fetch_ahead(split, rows[place : place + 3])
            assert readers[seed].row(split, row).token_ids[0] == row
        fetch(readers[seed], split, [])

    monkeypatch.setattr(shards, "copy_shard", copy_and_measure)
    with ThreadPoolExecutor(len(readers)) as pool:
        list(pool.map(read_all, range(len(readers))))
    assert len(sizes) >= NUM_SHARDS and max(sizes) <= 4 * split.shards.largest_shard_bytes


def test_data_that_is_replaced_at_its_path_is_not_read_from_the_old_copy(tmp_path, url):
    for first_id in (0, 100):
        write_shards(tmp_path / str(first_id), first_id)
        split = upload(tmp_path / str(first_id), url)
        assert ShardReader([split], None, 0.0).row(split, 3).token_ids[0] == first_id + 3


STALLED_DOWNLOAD = """
import sys
from pathlib import Path
from llm.data.stream.cache import ShardCache
import llm.data.stream.shards

assert not {"torch", "composer", "streaming"} & set(sys.modules)

def stall(file):
    file.write(b"half")
    file.flush()
    print("downloading", flush=True)
    sys.stdin.read()

cache = ShardCache(Path(sys.argv[1]), ["split"], 8)
cache.set_wanted(["split/a.mds", "split/b.mds"])
cache.fetch("split/a.mds", 8, stall, is_urgent=True)
"""


@pytest.mark.parametrize("needed", ["a.mds", "b.mds"], ids=["the same shard", "its room"])
def test_a_process_that_dies_in_a_download_blocks_no_other(tmp_path, monkeypatch, needed):
    command = [sys.executable, "-c", STALLED_DOWNLOAD, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=ROOT) as other:
        assert other.stdout.readline() == b"downloading\n"
        flock = fcntl.flock

        def kill_the_holder_once_blocked(file, operation):
            try:
                flock(file, operation | fcntl.LOCK_NB)
            except BlockingIOError:
                if operation & fcntl.LOCK_NB:
                    raise
                other.kill()
                other.wait()
                flock(file, operation)

        monkeypatch.setattr(fcntl, "flock", kill_the_holder_once_blocked)
        cache = ShardCache(tmp_path, ["split"], 8)
        assert cache.fetch(f"split/{needed}", 8, lambda file: file.write(b"complete"), is_urgent=True)
        assert other.returncode == -9
    assert {path.name for path in (tmp_path / "split").iterdir()} == {needed, "usage"}
    assert (tmp_path / "split" / needed).read_bytes() == b"complete"

    # Nor does it keep its claim on the shards that it wanted.
    assert cache.fetch("split/c.mds", 8, lambda file: file.write(b"complete"), is_urgent=False)
