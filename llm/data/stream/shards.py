"""Reads rows by index through a StreamingDataset, which keeps the shard cache within its limit.

Streaming only decodes and evicts. Shards are downloaded through our stores, and are checked before their first use.
"""

import json
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.format import reader_from_json

from llm.compat.streaming import streaming_state_in
from llm.data.dataset import DECODING_ERRORS, REPAIR_ADVICE, Split, as_token_ids, find_shard_problem, read_shard
from llm.data.stream.sample import Sample, sample_of_examples
from llm.errors import Corrupt, UserError
from llm.parallel.ranks import Ranks
from llm.stores import cache_root, retry
from llm.stores.base import checksum
from llm.stores.local import atomic_write


def is_read_in_place(split: Split) -> bool:
    """Whether the shards are local and uncompressed, so that they need no copy in the cache."""
    is_local = split.store.local_path() is not None
    is_compressed = any(shard["zip_data"] for shard in split.shards)
    return is_local and not is_compressed


class _SplitStream(Stream):
    """One split as a Streaming `Stream`, with our index and our downloads in place of Streaming's."""

    def __init__(self, split: Split, store_timeout: float) -> None:
        self.stored_split = split  # `Stream.split` is taken: it names a subfolder
        self.store_timeout = store_timeout
        self.is_read_in_place = is_read_in_place(split)
        if self.is_read_in_place:
            folder = split.store.local_path()
        else:
            location = str(split.store.local_path() or split.store.url)
            folder = cache_root() / "shards" / checksum(json.dumps([location, split.index]).encode())
        super().__init__(local=str(folder))

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[Any]:
        # The cache holds only decompressed shards, so Streaming is not told of any compression.
        uncompressed = {"compression": None, "zip_data": None}
        return [reader_from_json(self.local, None, shard | uncompressed) for shard in self.stored_split.shards]

    def get_index_size(self) -> int:
        return 0  # the index is not copied into the cache

    def prepare_shard(self, shard: Any) -> int:
        """Download a shard into the cache, and return its size."""
        name = shard.raw_data.basename
        if self.is_read_in_place:
            raise Corrupt(f"The shard {self.local}/{name} is missing. {REPAIR_ADVICE}")
        entry = next(entry for entry in self.stored_split.shards if entry["raw_data"]["basename"] == name)
        try:
            data = self._download(entry)
        except Corrupt:
            data = self._download(entry)  # it may have been damaged on the way
        with atomic_write(Path(self.local, name)) as file:
            return file.write(data)

    def _download(self, entry: dict[str, Any]) -> bytes:
        return retry(lambda: read_shard(self.stored_split.store, entry), self.store_timeout)


class _CheckedDataset(StreamingDataset):
    """A StreamingDataset that verifies each shard before its first use. It is only indexed, never iterated."""

    def __init__(self, splits: Sequence[Split], cache_limit: int | None, store_timeout: float, ranks: Ranks) -> None:
        shard_entries = [shard for split in splits for shard in split.shards]
        min_cache_limit = 4 * max(shard["raw_data"]["bytes"] for shard in shard_entries)
        if cache_limit is not None and cache_limit < min_cache_limit:
            raise UserError(f"data.cache_limit must hold at least four shards: {min_cache_limit:,} bytes.")

        # The ranks of a node share Streaming's state through memory-mapped files in this folder.
        job_id = ranks.on_rank_zero(lambda: uuid.uuid4().hex)
        state_folder = Path(tempfile.gettempdir(), f"dalsegno-{job_id}")
        state_folder.mkdir(exist_ok=True)
        with streaming_state_in(state_folder):
            streams = [_SplitStream(split, store_timeout) for split in splits]
            super().__init__(streams=streams, cache_limit=cache_limit)
        # Every rank has mapped the state by now, so nothing needs to be left behind.
        shutil.rmtree(state_folder, ignore_errors=True)

        self._cache_filelock_path = str(cache_root() / "shards.lock")
        self._cache_filelock = FileLock(self._cache_filelock_path)
        self._shard_entries = shard_entries
        self._verified_shard_ids: set[int] = set()

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        try:
            super().prepare_shard(shard_id, blocking)
        except BaseException:
            self._shard_states[shard_id] = _ShardState.REMOTE  # or other readers would wait for it forever
            raise

    def get_item(self, sample_id: int, retry: int = 100) -> Any:
        shard_id = int(self.spanner[sample_id][0])
        if shard_id not in self._verified_shard_ids:
            self._verify_existing_file(shard_id)
            self._verified_shard_ids.add(shard_id)
        return super().get_item(sample_id, retry)

    def _verify_existing_file(self, shard_id: int) -> None:
        """Check a shard that is on disk already, and so skips the download's check. A bad cached copy is evicted."""
        stream = self.streams[self.stream_per_shard[shard_id]]
        file_entry = self._shard_entries[shard_id]["raw_data"]
        path = Path(stream.local, file_entry["basename"])
        try:
            problem = find_shard_problem(path.read_bytes(), file_entry)
        except FileNotFoundError:
            problem = "is missing"
        if problem is None:
            return
        if stream.is_read_in_place:
            raise Corrupt(f"The shard {path} {problem}. {REPAIR_ADVICE}")
        if path.exists():
            self.evict_shard(shard_id)


class _SplitLocation(NamedTuple):
    """The StreamingDataset that holds a split, and the id of the split's first row in it."""

    dataset: _CheckedDataset
    first_sample_id: int


class ShardReader:
    """Random access to the rows of all of a run's splits.

    Building it is a collective operation: every rank must pass the same splits, in the same order.
    """

    def __init__(self, splits: Sequence[Split], cache_limit: int | None, store_timeout: float, ranks: Ranks) -> None:
        unique_splits = {split.store.url: split for split in splits}.values()
        in_place_splits = [split for split in unique_splits if is_read_in_place(split)]
        cached_splits = [split for split in unique_splits if not is_read_in_place(split)]

        self._locations: dict[str, _SplitLocation] = {}
        # Streaming would evict the only copy of a local shard, so those are in a dataset of their own with no limit.
        if in_place_splits:
            self._register(in_place_splits, _CheckedDataset(in_place_splits, None, store_timeout, ranks))
        if cached_splits:
            self._register(cached_splits, _CheckedDataset(cached_splits, cache_limit, store_timeout, ranks))

    def _register(self, splits: list[Split], dataset: _CheckedDataset) -> None:
        for split, first_sample_id in zip(splits, dataset.sample_offset_per_stream, strict=True):
            self._locations[split.store.url] = _SplitLocation(dataset, int(first_sample_id))

    def row(self, split: Split, index: int) -> Sample:
        """Read one row, downloading its shard first if need be."""
        dataset, first_sample_id = self._locations[split.store.url]
        try:
            columns = dataset.get_item(first_sample_id + index)
            if split.description is not None and "example_starts" in columns:
                return sample_of_examples(columns["tokens"], columns["labels"], columns["example_starts"])
            return Sample(as_token_ids(columns["tokens"]), columns.get("labels"))
        except DECODING_ERRORS as error:
            raise Corrupt(f"Row {index} of {split.store.url} cannot be decoded ({error}). {REPAIR_ADVICE}") from None
