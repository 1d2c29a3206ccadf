"""Asynchronous checkpointing: training waits only for the copy to host memory."""

import dataclasses
import json
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import CheckpointId, FileRecord, Manifest
from llm.checkpoint.retention import CheckpointHistory
from llm.checkpoint.tensors import (
    TensorIndex,
    TensorShard,
    assign_to_files,
    index_of_file,
    merge_indexes,
    shards_to_write,
    write_safetensors,
)
from llm.checkpoint.uploader import Uploader
from llm.errors import RunError
from llm.parallel.ranks import Ranks
from llm.stores.base import checksum

# Returns the content of a checkpoint's files other than tensors, by name. Called in the background, on rank 0.
SmallFiles = Callable[[], dict[str, bytes]]


class _RankFiles(NamedTuple):
    """The safetensors files that one rank wrote, and the shards in them."""

    records: dict[str, FileRecord]
    indexes: list[TensorIndex]


class Saver:
    """Writes checkpoints to disk in a background thread, one at a time. All ranks call its methods together.

    If the run folder is remote, an `Uploader` then copies them to the store.
    """

    def __init__(self, folder: RunFolder, history: CheckpointHistory) -> None:
        self.folder = folder
        self.history = history
        self.ranks = Ranks()  # a process group for the background thread
        self.uploader = Uploader(folder, history) if folder.remote else None
        self._host_buffers: dict[str, Tensor] = {}
        self._pool = ThreadPoolExecutor(1, "saver")
        self._pending: Future[None] | None = None

    @property
    def error(self) -> BaseException | None:
        """A failure in the background that must end the run."""
        if self._pending is not None and self._pending.done() and self._pending.exception():
            return self._pending.exception()
        return self.uploader.error if self.uploader else None

    @property
    def is_busy(self) -> bool:
        """On rank 0: whether a checkpoint is still being written or uploaded."""
        if self._pending is not None and not self._pending.done():
            return True
        return self.uploader is not None and self.uploader.is_busy

    @property
    def store_is_down(self) -> bool:
        return self.uploader is not None and self.uploader.outage is not None

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Allocate the host buffers ahead of the first save, which would otherwise wait for every page fault."""
        shards = shards_to_write(tensors, self.ranks.world_size, self.ranks.rank)
        self._pending = self._pool.submit(self._allocate_host_buffers, shards)

    def save(self, tensors: dict[str, Tensor], small_files: SmallFiles, manifest: Manifest, last: bool = False) -> None:
        """Start a save, once the previous one is on disk. `manifest` lists no files yet.

        With `last`, the tensors will not change again, so those already in host memory are not copied.
        """
        self.wait()
        shards = shards_to_write(tensors, self.ranks.world_size, self.ranks.rank)
        to_copy = {name: shard for name, shard in shards.items() if not (last and shard.values.is_cpu)}
        shards |= self._copy_to_host(to_copy)
        self._pending = self._pool.submit(self._write, shards, small_files, manifest, last)

    def wait(self) -> None:
        """Wait until the last save is on local disk."""
        if self._pending is not None:
            self._pending.result()

    def finish(self, timeout: float, grace_left: float = math.inf) -> RunError | None:
        """Wait for all writes and uploads. Returns the store's error if some checkpoints could not be uploaded.

        After a stop signal, `grace_left` is the seconds until the job is killed.
        """
        called_at = time.monotonic()
        self.wait()
        self._pool.shutdown()
        self._host_buffers.clear()
        if self.uploader is None:
            return None
        self.uploader.finish(timeout, grace_left - (time.monotonic() - called_at))
        if self.uploader.error:
            raise self.uploader.error
        return self.uploader.outage

    def _allocate_host_buffers(self, shards: dict[str, TensorShard]) -> None:
        for name, shard in shards.items():
            values = shard.values
            buffer = self._host_buffers.get(name)
            # The state of a user's optimizer may change its shape or dtype between saves.
            if buffer is not None and buffer.shape == values.shape and buffer.dtype == values.dtype:
                continue
            with torch.cuda.device(values.device if values.is_cuda else -1):  # -1 selects no device
                self._host_buffers[name] = torch.zeros(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)

    def _copy_to_host(self, shards: dict[str, TensorShard]) -> dict[str, TensorShard]:
        self._allocate_host_buffers(shards)
        copies = {}
        for name, shard in shards.items():
            buffer = self._host_buffers[name]
            buffer.copy_(shard.values, non_blocking=True)
            copies[name] = shard._replace(values=buffer)
        for device in {shard.values.device for shard in shards.values() if shard.values.is_cuda}:
            torch.cuda.synchronize(device)
        return copies

    def _write(self, shards: dict[str, TensorShard], small_files: SmallFiles, manifest: Manifest, last: bool) -> None:
        """The background thread's part of a save."""
        self.ranks.on_every_rank(lambda: _check_finite(shards, manifest.step))
        uploader = self.uploader
        if uploader is not None:
            dropped = self.ranks.on_rank_zero(lambda: uploader.make_room(manifest, last))
            if dropped is not None:
                self.folder.delete_from_disk(dropped)
                self.history.abandon(dropped)
        try:
            complete = self._write_files(shards, small_files, manifest)
        except RunError:
            self.folder.delete_from_disk(manifest.id)
            raise
        if uploader is None:
            self.ranks.on_rank_zero(lambda: self.history.commit(complete))
        else:
            self.ranks.on_every_rank(lambda: self._stage_manifest(complete))
            self.ranks.on_rank_zero(lambda: uploader.add(complete))

    def _write_files(self, shards: dict[str, TensorShard], small_files: SmallFiles, manifest: Manifest) -> Manifest:
        """Write all files but the manifest, and return the manifest that lists them."""
        rank_files = _RankFiles(records={}, indexes=[])
        self.ranks.on_every_rank(lambda: self._write_shards(shards, manifest.id, rank_files))
        all_rank_files = self.ranks.gather_to_rank_zero(rank_files)
        records = self.ranks.on_rank_zero(lambda: self._write_small_files(small_files, manifest.id, all_rank_files))
        return dataclasses.replace(manifest, files=records)

    def _write_shards(self, shards: dict[str, TensorShard], checkpoint_id: CheckpointId, written: _RankFiles) -> None:
        """Write this rank's safetensors files. They are noted in `written`: a result would be sent to every rank."""
        for name, file_shards in assign_to_files(shards, self.ranks.rank).items():
            path = self.folder.disk.local_path(checkpoint_id.key(name))
            digest = write_safetensors(path, {key: shard.values for key, shard in file_shards.items()})
            file = checkpoint_id.file(name)
            written.records[file] = FileRecord(digest.bytes, digest.xxh3_128, self.ranks.rank)
            written.indexes.append(index_of_file(file, file_shards))

    def _write_small_files(
        self, small_files: SmallFiles, checkpoint_id: CheckpointId, all_rank_files: list[_RankFiles]
    ) -> dict[str, FileRecord]:
        """On rank 0: write the small files and the tensor index, and return the records of all ranks' files."""
        records: dict[str, FileRecord] = {}
        indexes: list[TensorIndex] = []
        for rank_files in all_rank_files:
            records |= rank_files.records
            indexes += rank_files.indexes
        contents = small_files() | {"tensors.json": json.dumps(merge_indexes(indexes)).encode()}
        for name, data in contents.items():
            self.folder.disk.write(checkpoint_id.key(name), data)
            records[checkpoint_id.file(name)] = FileRecord(len(data), checksum(data), rank=0)
        return records

    def _stage_manifest(self, manifest: Manifest) -> None:
        """Put the manifest on each node's disk, so that the next launch can finish an interrupted upload."""
        if self.ranks.local_rank == 0:
            self.folder.disk.write(manifest.key, manifest.to_bytes())


def _check_finite(shards: dict[str, TensorShard], step: int) -> None:
    for name, shard in shards.items():
        if not shard.values.is_floating_point():
            continue
        lowest, highest = torch.aminmax(shard.values)  # propagates NaN, and allocates no mask as isfinite() would
        if not (math.isfinite(lowest) and math.isfinite(highest)):
            raise RunError(
                f"{name} is not finite at step {step}, so that step is not saved. "
                "Earlier checkpoints are unharmed; resume from them with a lower learning rate."
            )
