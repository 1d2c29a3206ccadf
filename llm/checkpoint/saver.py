"""Saving in the background. Training waits only for the copy to host memory."""

import dataclasses
import json
import logging
import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import Tensor

from llm.checkpoint.folder import RunFolder
from llm.checkpoint.manifest import FileRecord, Manifest
from llm.checkpoint.retention import CheckpointHistory
from llm.checkpoint.tensors import Index, Part, describe, merge_indexes, own_parts, plan_files, write_file
from llm.checkpoint.uploader import Uploader, discard
from llm.errors import RunError
from llm.parallel.ranks import Ranks
from llm.stores.base import checksum

log = logging.getLogger("dalsegno")
SmallFiles = Callable[[], dict[str, bytes]]  # called in the background, on rank 0


class Saver:
    def __init__(self, folder: RunFolder, history: CheckpointHistory) -> None:
        self.folder, self.history, self.ranks = folder, history, Ranks()
        self.uploader = Uploader(folder, history) if folder.remote else None
        self._host: dict[str, Tensor] = {}
        self._pool = ThreadPoolExecutor(1, "saver")
        self._writing: Future[None] | None = None

    @property
    def error(self) -> BaseException | None:
        """A failure in the background that must end the run."""
        if self._writing is not None and self._writing.done() and self._writing.exception():
            return self._writing.exception()
        return self.uploader.error if self.uploader else None

    def reserve(self, tensors: dict[str, Tensor]) -> None:
        """Map the host memory ahead of the first save, which would otherwise wait for every page."""
        parts = own_parts(tensors, self.ranks.world, self.ranks.rank)
        self._writing = self._pool.submit(self._allocate, parts)

    def save(self, tensors: dict[str, Tensor], small_files: SmallFiles, tags: Manifest, last: bool = False) -> None:
        """Start to save. With `last`, the tensors will not change again, so those in host memory are not copied."""
        self.wait()
        parts = own_parts(tensors, self.ranks.world, self.ranks.rank)
        moving = {name: part for name, part in parts.items() if not (last and part.values.is_cpu)}
        self._allocate(moving)
        for name, part in moving.items():
            parts[name] = part._replace(values=self._host[name].copy_(part.values, non_blocking=True))
        for device in {part.values.device for part in moving.values() if part.values.is_cuda}:
            torch.cuda.synchronize(device)
        self._writing = self._pool.submit(self._write, parts, small_files, tags, last)

    def wait(self) -> None:
        """Until the last save is on local disk."""
        if self._writing is not None:
            self._writing.result()

    def finish(self, patience: float) -> RunError | None:
        """Wait for disk and store. Returns the store's failure if checkpoints are still waiting for it."""
        self.wait()
        self._pool.shutdown()
        self._host.clear()
        if self.uploader is None:
            return None
        self.uploader.finish(patience)
        if self.uploader.error:
            raise self.uploader.error
        return self.uploader.outage

    def _allocate(self, parts: dict[str, Part]) -> None:
        for name, (values, _, _) in parts.items():
            if name not in self._host:
                with torch.cuda.device(values.device if values.is_cuda else -1):
                    self._host[name] = torch.zeros(values.shape, dtype=values.dtype, pin_memory=values.is_cuda)

    def _write(self, parts: dict[str, Part], small_files: SmallFiles, tags: Manifest, last: bool) -> None:
        ranks, disk, id, uploader = self.ranks, self.folder.disk, tags.id, self.uploader
        files: dict[str, FileRecord] = {}
        indexes: list[Index] = []

        def write_tensors() -> None:
            for name, group in plan_files(parts, ranks.rank).items():
                tensors = {key: part.values for key, part in group.items()}
                files[id.file(name)] = FileRecord(*write_file(disk.local_path(id.key(name)), tensors), ranks.rank)
                indexes.append(describe(id.file(name), group))

        def write_rest() -> Manifest:
            index = json.dumps(merge_indexes(index for _, own in written for index in own)).encode()
            for name, data in (small_files() | {"tensors.json": index}).items():
                disk.write(id.key(name), data)
                files[id.file(name)] = FileRecord(len(data), checksum(data), 0)
            return dataclasses.replace(
                tags, files={n: record for own, _ in written for n, record in own.items()} | files
            )

        ranks.each(lambda: _check_finite(parts, id.step))
        if uploader and (dropped := ranks.first(lambda: uploader.make_room(tags, last))):
            discard(self.folder, dropped)
        try:
            ranks.each(write_tensors)
            written = ranks.collect((files, indexes))
            manifest = ranks.first(write_rest)
        except RunError:
            discard(self.folder, id)
            raise
        if uploader is None:
            ranks.first(lambda: self.history.commit(manifest))
        else:
            ranks.each(lambda: None if ranks.local_rank else disk.write(manifest.key, manifest.to_bytes()))
            ranks.first(lambda: uploader.add(manifest))


def _check_finite(parts: dict[str, Part], step: int) -> None:
    for name, part in parts.items():
        if part.values.is_floating_point() and not all(map(math.isfinite, torch.aminmax(part.values))):
            cure = "Earlier checkpoints are unharmed; resume from them with a lower learning rate."
            raise RunError(f"{name} is not finite at step {step}, so that step is not saved. {cure}")
