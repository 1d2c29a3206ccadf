"""Rows by number, from a StreamingDataset whose shards come through our stores and are checked before use."""

import functools
import json
import shutil
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from streaming import Stream, StreamingDataset
from streaming.base.dataset import _ShardState
from streaming.base.format import reader_from_json

from llm import compat
from llm.data.dataset import CURE, DECODING_ERRORS, Split, read_shard, shard_fault
from llm.errors import Corrupt, UserError
from llm.parallel.ranks import Ranks
from llm.stores import cache_root, patiently
from llm.stores.base import checksum
from llm.stores.local import writing

Row = tuple[np.ndarray, np.ndarray | None]  # ids, and labels where the row has its own


def is_read_in_place(split: Split) -> bool:
    return split.store.local_path() is not None and not any(shard["zip_data"] for shard in split.shards)


class _SplitStream(Stream):
    def __init__(self, split: Split, patience: float) -> None:
        self.source, self.patience, self.in_place = split, patience, is_read_in_place(split)
        key = checksum(json.dumps([str(split.store.local_path() or split.store.url), split.index]).encode())
        folder = split.store.local_path() if self.in_place else cache_root() / "shards" / key
        super().__init__(local=str(folder))

    def get_shards(self, world: Any, allow_unsafe_types: bool) -> list[Any]:
        # Only unpacked shards are ever kept, so Streaming is told of no others.
        plain = {"compression": None, "zip_data": None}
        return [reader_from_json(self.local, None, shard | plain) for shard in self.source.shards]

    def get_index_size(self) -> int:
        return 0

    def prepare_shard(self, shard: Any) -> int:
        """Bring a shard into the cache, and return its size."""
        entry = next(e for e in self.source.shards if e["raw_data"]["basename"] == shard.raw_data.basename)
        if self.in_place:
            raise Corrupt(f"The shard {self.local}/{shard.raw_data.basename} is missing. {CURE}")
        fetch = functools.partial(patiently, lambda: read_shard(self.source.store, entry), self.patience)
        try:
            data = fetch()
        except Corrupt:
            data = fetch()  # it may have been damaged on the way
        with writing(Path(self.local, shard.raw_data.basename)) as file:
            return file.write(data)


class _CheckedDataset(StreamingDataset):
    def __init__(self, splits: Sequence[Split], cache_limit: int | None, patience: float, ranks: Ranks) -> None:
        largest = max(shard["raw_data"]["bytes"] for split in splits for shard in split.shards)
        if cache_limit is not None and cache_limit < 4 * largest:
            raise UserError(f"data.cache_limit must hold at least four shards: {4 * largest:,} bytes.")
        folder = Path(tempfile.gettempdir(), f"dalsegno-{ranks.first(lambda: uuid.uuid4().hex)}")
        folder.mkdir(exist_ok=True)
        with compat.streaming_state_in(folder):
            super().__init__(streams=[_SplitStream(split, patience) for split in splits], cache_limit=cache_limit)
        # Every rank has mapped the state by now, so nothing needs to be left behind.
        shutil.rmtree(folder, ignore_errors=True)
        self._cache_filelock_path = str(cache_root() / "shards.lock")
        self._cache_filelock = FileLock(self._cache_filelock_path)
        self._entries = [shard for split in splits for shard in split.shards]
        self._checked: set[int] = set()

    def prepare_shard(self, shard_id: int, blocking: bool = True) -> None:
        try:
            super().prepare_shard(shard_id, blocking)
        except BaseException:
            self._shard_states[shard_id] = _ShardState.REMOTE  # or other readers would wait for it forever
            raise

    def get_item(self, sample_id: int, retry: int = 100) -> Any:
        shard_id = int(self.spanner[sample_id][0])
        if shard_id not in self._checked:
            self._check(shard_id)
            self._checked.add(shard_id)
        return super().get_item(sample_id, retry)

    def _check(self, shard_id: int) -> None:
        """A file that is already there has not been through the download's check."""
        stream, raw = self.streams[self.stream_per_shard[shard_id]], self._entries[shard_id]["raw_data"]
        path = Path(stream.local, raw["basename"])
        try:
            fault = shard_fault(path.read_bytes(), raw)
        except FileNotFoundError:
            fault = "is missing"
        if fault and stream.in_place:
            raise Corrupt(f"The shard {path} {fault}. {CURE}")
        if fault and path.exists():
            self.evict_shard(shard_id)


class ShardReader:
    """Every rank builds it with the same splits, in the same order."""

    def __init__(self, splits: Sequence[Split], cache_limit: int | None, patience: float, ranks: Ranks) -> None:
        unique = {split.store.url: split for split in splits}.values()
        self._places: dict[str, tuple[_CheckedDataset, int]] = {}
        # Streaming would evict from a folder that holds the only copy, so such splits never share its limit.
        for in_place, limit in ((True, None), (False, cache_limit)):
            if group := [split for split in unique if is_read_in_place(split) == in_place]:
                dataset = _CheckedDataset(group, limit, patience, ranks)
                for split, offset in zip(group, dataset.sample_offset_per_stream, strict=True):
                    self._places[split.store.url] = dataset, int(offset)

    def row(self, split: Split, number: int) -> Row:
        dataset, offset = self._places[split.store.url]
        try:
            sample = dataset.get_item(offset + number)
            ids = sample["tokens"]
            return np.frombuffer(ids, np.int64) if isinstance(ids, bytes) else ids, sample.get("labels")
        except DECODING_ERRORS as error:
            raise Corrupt(f"Row {number} of {split.store.url} cannot be decoded ({error}). {CURE}") from None
