"""Reads rows by index. A shard is downloaded if need be, and verified, before its first use."""

import functools
import os
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from llm.data.dataset import Split
from llm.data.index import Shard
from llm.data.mds_reader import read_row, read_row_by_ranges
from llm.data.shard_files import copy_shard, damaged_shard, find_problem, is_read_in_place, open_shard
from llm.data.stream.cache import ShardCache
from llm.data.stream.fetch_queue import FetchQueue
from llm.data.stream.sample import Sample, sample_of_examples
from llm.errors import Corrupt, Unavailable, UserError
from llm.stores import cache_root, retry
from llm.stores.base import checksum

FETCH_THREADS = 16  # by default a shuffle block spans about as many shards, all of which are needed at once


class _ShardId(NamedTuple):
    split: Split
    number: int


class _LocalFile(NamedTuple):
    """The file that a shard's rows are read from."""

    shard: Shard
    path: str
    cache_name: str | None  # None for a shard that is read in place


class ShardReader:
    """Random access to the rows of all of a run's splits, from any thread.

    Remote and compressed shards go through the node's cache. Local ones are read in place, and never deleted.
    """

    def __init__(self, splits: Sequence[Split], cache_limit: int | None, store_timeout: float | None) -> None:
        self._store_timeout = store_timeout
        cached_splits = [split for split in splits if split.shards.is_compressed or split.store.local_path() is None]
        min_cache_limit = 4 * max((split.shards.largest_shard_bytes for split in cached_splits), default=0)
        if cache_limit is not None and cache_limit < min_cache_limit:
            raise UserError(f"data.cache_limit must hold at least four shards: {min_cache_limit:,} bytes.")

        # Files are named by the fingerprint, so data that is replaced at its URL is never read from an old copy.
        self._cache_prefixes = {split: f"{_cache_folder(split)}/{split.fingerprint}" for split in cached_splits}
        self._cache = ShardCache(cache_root() / "shards", map(_cache_folder, cached_splits), cache_limit)
        self._is_verified = {split: bytearray(split.num_shards) for split in splits}
        self._upcoming: dict[Split, list[int]] = {split: [] for split in splits}
        self._upcoming_lock = threading.Lock()
        self._queue = FetchQueue(self._fetch_in_background, FETCH_THREADS)
        self._local_file = functools.lru_cache(maxsize=4096)(self._find_local_file)

    def row(self, split: Split, index: int) -> Sample:
        """Read one row, waiting for its shard if that is not here yet."""
        number, row = split.shards.locate(index)
        shard_id = _ShardId(split, number)
        file = self._local_file(shard_id)
        descriptor = self._open(shard_id, file)
        try:
            if file.cache_name is not None:
                self._cache.record_use(descriptor)
            columns = read_row(descriptor, file.shard, row, split.store.url)
        finally:
            os.close(descriptor)
        return _as_sample(split, columns)

    def peek(self, split: Split, index: int) -> Sample:
        """Read one row's own bytes straight from the store, with no download, and so with no check of the checksum.

        It is for showing rows, never for training. A compressed shard can only be read whole, as `row` does.
        """
        number, row = split.shards.locate(index)
        shard = split.shards[number]
        if shard.zip is not None:
            return self.row(split, index)

        def read_range(start: int, end: int) -> bytes:
            return bytes(split.store.read_range(shard.raw.basename, start, end))

        try:
            columns = retry(lambda: read_row_by_ranges(read_range, shard, row, split.store.url), self._store_timeout)
        except FileNotFoundError:
            raise damaged_shard(split.store, shard.raw, "is missing") from None
        return _as_sample(split, columns)

    def fetch_ahead(self, split: Split, row_indices: Sequence[int] | np.ndarray) -> None:
        """Start to download and verify the shards of the rows that will be read next, and return at once.

        The rows come soonest first, and replace those of the last call for this split. Their shards are the last to be
        evicted. A failure is not reported until `row` needs that shard.
        """
        numbers = split.shards.shards_of(np.asarray(row_indices, np.int64))
        with self._upcoming_lock:
            self._upcoming[split] = numbers
            shard_ids = self._upcoming_shards()
            if self._cache.limit is None:
                shard_ids = [each for each in shard_ids if not self._is_verified[each.split][each.number]]
            else:
                cached = [each for each in shard_ids if each.split in self._cache_prefixes]
                self._cache.set_wanted(map(self._cache_name, cached))
            self._queue.replace(shard_ids)

    def wait_for_fetches(self) -> None:
        """Block until `fetch_ahead` has done all that it can."""
        self._queue.wait()

    def _upcoming_shards(self) -> list[_ShardId]:
        """Merge the splits' lists. They cover the same steps, so a shard's relative place says when it is due."""
        due_shards = []
        for split, numbers in self._upcoming.items():
            for place, number in enumerate(numbers):
                due_shards.append((place / len(numbers), _ShardId(split, number)))
        due_shards.sort(key=lambda pair: pair[0])
        return [shard_id for _, shard_id in due_shards]

    def _cache_name(self, shard_id: _ShardId) -> str:
        return f"{self._cache_prefixes[shard_id.split]}-{shard_id.number}.mds"

    def _find_local_file(self, shard_id: _ShardId) -> _LocalFile:
        store = shard_id.split.store
        shard = shard_id.split.shards[shard_id.number]
        if is_read_in_place(store, shard):
            return _LocalFile(shard, str(store.local_path(shard.raw.basename)), cache_name=None)
        cache_name = self._cache_name(shard_id)
        return _LocalFile(shard, str(self._cache.root / cache_name), cache_name)

    def _open(self, shard_id: _ShardId, file: _LocalFile) -> int:
        """Return a descriptor of the verified shard. It stays readable even if the shard is then evicted."""
        if not self._is_verified[shard_id.split][shard_id.number]:
            self._prepare(shard_id, is_urgent=True)
        while True:
            try:
                return os.open(file.path, os.O_RDONLY)
            except FileNotFoundError:
                if file.cache_name is None:
                    raise damaged_shard(shard_id.split.store, file.shard.raw, "is missing") from None
                self._prepare(shard_id, is_urgent=True)

    def _fetch_in_background(self, shard_id: _ShardId) -> bool:
        """It does not wait out an outage, since it would hold the shard's lock and so prolong an urgent wait."""
        try:
            return self._prepare(shard_id, is_urgent=False)
        except Unavailable:
            return False

    def _prepare(self, shard_id: _ShardId, is_urgent: bool) -> bool:
        """Make sure that a shard's local file exists and is intact. Returns False if the cache has no room for it."""
        split, number = shard_id
        file = self._local_file(shard_id)
        is_verified = self._is_verified[split]
        if file.cache_name is None:
            if not is_verified[number]:
                with open_shard(split.store, file.shard):
                    is_verified[number] = True
            return True

        if not is_verified[number]:
            _remove_if_damaged(file)
        try:
            is_cached = self._download(split, file.shard, file.cache_name, is_urgent)
        except Corrupt:  # it may have been damaged on the way
            is_cached = self._download(split, file.shard, file.cache_name, is_urgent)
        if is_cached:
            is_verified[number] = True
        return is_cached

    def _download(self, split: Split, shard: Shard, cache_name: str, is_urgent: bool) -> bool:
        write = functools.partial(copy_shard, split.store, shard)
        fetch = functools.partial(self._cache.fetch, cache_name, shard.raw.bytes, write, is_urgent=is_urgent)
        return retry(fetch, self._store_timeout if is_urgent else 0)


def _as_sample(split: Split, columns: dict[str, np.ndarray]) -> Sample:
    if split.description is not None and "example_starts" in columns:
        return sample_of_examples(columns["tokens"], columns["labels"], columns["example_starts"])
    return Sample(columns["tokens"], columns.get("labels"))


def _cache_folder(split: Split) -> str:
    return checksum(str(split.store.local_path() or split.store.url).encode())


def _remove_if_damaged(file: _LocalFile) -> None:
    """Check a copy that another process or an earlier job left in the cache."""
    try:
        with open(file.path, "rb") as copy:
            if find_problem(copy, file.shard.raw) is not None:
                os.unlink(file.path)
    except FileNotFoundError:
        pass
