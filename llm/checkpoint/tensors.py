"""Sharded tensors to safetensors files, and back on any layout.

Each rank writes the parts it holds, a replicated part once. An index gives each tensor's type, shape and parts,
from which torch.distributed.checkpoint works out what every rank of a new layout must read.
"""

import contextlib
import json
import struct
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import torch.distributed.checkpoint as dcp
import xxhash
from torch import Tensor
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner

from llm.errors import Corrupt
from llm.parallel.local import copies, local, offsets
from llm.stores.local import atomic_write

FILE_BYTES = 2**30
_TYPES = {torch.float64: "F64", torch.float32: "F32", torch.bfloat16: "BF16", torch.float16: "F16"}
_TYPES |= {torch.int64: "I64", torch.int32: "I32", torch.uint8: "U8", torch.bool: "BOOL"}
Index = dict[str, dict[str, Any]]  # name: {dtype, shape, parts: [{file, offsets, sizes}]}


class Part(NamedTuple):
    values: Tensor
    shape: tuple[int, ...]  # of the whole
    offsets: tuple[int, ...]


def own_parts(tensors: dict[str, Tensor], world: int, rank: int) -> dict[str, Part]:
    """The parts that this rank writes. Ranks that hold the same part take turns."""
    parts = {}
    for turn, (name, tensor) in enumerate(sorted(tensors.items())):
        count, index = copies(tensor, world, rank)
        if turn % count == index and (values := local(tensor)).numel():
            parts[name] = Part(values, tuple(tensor.shape), offsets(tensor))
    return parts


def plan_files(parts: dict[str, Part], rank: int) -> dict[str, dict[str, Part]]:
    """Model, optimizer and averages go to different files, so that reading the weights fetches nothing else."""
    files: dict[str, dict[str, Part]] = {}
    written: dict[str, int] = {}
    for name, part in parts.items():
        group = name.partition("/")[0]
        files.setdefault(f"{group}-{rank:05}-{written.get(group, 0) // FILE_BYTES:03}.safetensors", {})[name] = part
        written[group] = written.get(group, 0) + part.values.nbytes
    return files


def write_file(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> tuple[int, str]:
    """Write safetensors, and return size and checksum.

    Written here because this takes one pass, copies nothing, and leaves the interpreter to the training thread.
    """
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    ordered, end = sorted(tensors.items(), key=lambda item: -item[1].itemsize), 0  # keeps every tensor aligned
    for name, tensor in ordered:
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    blocks: Iterable[Any] = (tensor.reshape(-1).view(torch.uint8).numpy().data for _, tensor in ordered)
    digest = xxhash.xxh3_128()
    with atomic_write(path) as file:
        for block in (struct.pack("<Q", len(text)) + text, *blocks):
            digest.update(block)
            file.write(block)
    return 8 + len(text) + end, digest.hexdigest()


def describe(file: str, parts: dict[str, Part]) -> Index:
    return {
        name: {
            "dtype": str(part.values.dtype).removeprefix("torch."),
            "shape": part.shape,
            "parts": [{"file": file, "offsets": part.offsets, "sizes": tuple(part.values.shape)}],
        }
        for name, part in parts.items()
    }


def merge_indexes(indexes: Iterable[Index]) -> Index:
    merged: Index = {}
    for index in indexes:
        for name, entry in index.items():
            merged.setdefault(name, entry | {"parts": []})["parts"].extend(entry["parts"])
    return merged


Fetch = Callable[[str], contextlib.AbstractContextManager[Path]]


def read_into(tensors: dict[str, Tensor], index: Index, fetch: Fetch) -> None:
    """Fill this rank's part of each tensor. `fetch` is asked only for the files that hold some of it."""
    try:
        with warnings.catch_warnings(action="ignore"):  # that it is loading without other ranks
            dcp.load(tensors, storage_reader=_Reader({name: index[name] for name in tensors}, fetch), no_dist=True)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None


class _Reader(dcp.StorageReader):
    def __init__(self, index: Index, fetch: Fetch) -> None:
        self.index, self.fetch = index, fetch

    def read_metadata(self, *_: Any, **__: Any) -> meta.Metadata:
        return meta.Metadata({
            name: meta.TensorStorageMetadata(
                meta.TensorProperties(dtype=getattr(torch, entry["dtype"])),
                torch.Size(entry["shape"]),
                [meta.ChunkStorageMetadata(torch.Size(p["offsets"]), torch.Size(p["sizes"])) for p in entry["parts"]],
            )
            for name, entry in self.index.items()
        })  # fmt: skip

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        by_file: dict[str, list[Any]] = {}
        for item in plan.items:
            if all(item.lengths):
                part = self.index[item.storage_index.fqn]["parts"][item.storage_index.index]
                by_file.setdefault(part["file"], []).append(item)
        for file, items in by_file.items():
            try:
                with self.fetch(file) as path, safetensors.safe_open(path, "pt") as stored:
                    for item in items:
                        window = tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))
                        planner.resolve_tensor(item).detach().copy_(stored.get_tensor(item.storage_index.fqn)[window])
            except safetensors.SafetensorError:
                raise Corrupt(f"{file} is not a safetensors file, and nothing else is ever loaded") from None
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        """The index is all it needs."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """It reads one checkpoint."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
