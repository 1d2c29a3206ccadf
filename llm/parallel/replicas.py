"""Comparing the copies that several ranks hold of one tensor, by exact checksums that are computed on the device."""

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from llm.host_copy import HostCopy
from llm.parallel.mesh import ParallelDims
from llm.parallel.shards import local_shard, shard_replicas

_CHUNK_WORDS = 2**22  # a checksum needs three temporaries of this many int64s


class Mismatch(NamedTuple):
    """A tensor whose copies differ."""

    name: str
    suspects: list[int]  # the ranks that differ from the majority, or all holders if there is none
    majority: list[int]


class Checksums:
    """The checksums of this rank's replicated tensors, as they are now. Computing them does not wait for the device."""

    def __init__(self, tensors: Mapping[str, Tensor], parallel_dims: ParallelDims) -> None:
        self.ranks = parallel_dims.ranks
        self._groups: dict[str, Hashable] = {}  # by name; the same on all ranks that must hold the same values
        self._chunks: dict[str, tuple[torch.device, slice]] = {}  # by name: where its chunks' sums are

        multipliers: dict[torch.device, Tensor] = {}
        sums: dict[torch.device, list[Tensor]] = defaultdict(list)
        for name, tensor in tensors.items():
            shard = local_shard(tensor)
            if not shard.numel() or shard_replicas(tensor, self.ranks.world_size, self.ranks.rank).number == 1:
                continue
            device = shard.device
            if device not in multipliers:
                multipliers[device] = torch.arange(1, 2 * _CHUNK_WORDS, 2, device=device)
            start = len(sums[device])
            sums[device] += chunk_sums(shard, multipliers[device])
            self._chunks[name] = (device, slice(start, len(sums[device])))
            self._groups[name] = _replica_group(tensor, parallel_dims)
        self._sums = {device: HostCopy(torch.stack(values)) for device, values in sums.items()}

    def compare(self) -> list[Mismatch]:
        """The tensors whose copies differ. Every rank must call this, and gets the same answer."""
        sums = {device: copy.read() for device, copy in self._sums.items()}
        by_group: dict[Hashable, dict[str, bytes]] = defaultdict(dict)
        for name, (device, chunks) in self._chunks.items():
            by_group[self._groups[name]][name] = sums[device][chunks].tobytes()

        # One digest for each group is enough to see that all is well, and keeps the message small.
        digests = {
            group: hashlib.sha256(repr(sorted(each.items())).encode()).digest() for group, each in by_group.items()
        }
        distinct = {item for rank_digests in self.ranks.all_gather(digests) for item in rank_digests.items()}
        if len(distinct) == len({group for group, _ in distinct}):
            return []
        return find_mismatches(self.ranks.all_gather(dict(by_group)))


def chunk_sums(tensor: Tensor, multipliers: Tensor) -> list[Tensor]:
    """For each chunk of a tensor, the sum of its bit patterns times `multipliers`, which are distinct odd int64s.

    Integer sums wrap around and never round, so they do not depend on the order in which a kernel adds. Any change to
    one value changes the sum, and so does an exchange of two.
    """
    word_type = torch.int32 if tensor.element_size() % 4 == 0 else torch.uint8
    words = tensor.contiguous().view(-1).view(word_type)
    return [(chunk * multipliers[: len(chunk)]).sum() for chunk in words.split(len(multipliers))]


def _replica_group(tensor: Tensor, parallel_dims: ParallelDims) -> Hashable:
    """A value that is equal on the ranks whose shards of this tensor must be bitwise equal."""
    if not isinstance(tensor, DTensor):
        return None
    mesh = tensor.device_mesh
    coordinates = [
        None if placement.is_replicate() else mesh.get_local_rank(dim)
        for dim, placement in enumerate(tensor.placements)
    ]
    tp_rank = None if tensor_parallel_copies_are_exact(parallel_dims) else parallel_dims.tp_mesh.get_local_rank()
    return mesh.mesh_dim_names, tuple(coordinates), tp_rank


def tensor_parallel_copies_are_exact(parallel_dims: ParallelDims) -> bool:
    """Whether the ranks of a tensor-parallel group get bitwise the same gradient for a weight that all of them hold.

    Each sums it over a data-parallel group of its own. NCCL orders each group's ranks by their network links, and a
    sum of three or more floats depends on that order. gloo always goes by rank.
    """
    largest_sum = max(parallel_dims.dp_shard_size, parallel_dims.dp_replicate_size)
    return parallel_dims.device.type == "cpu" or largest_sum <= 2


def find_mismatches(checksums_by_rank: list[dict[Hashable, dict[str, bytes]]]) -> list[Mismatch]:
    """Given each rank's checksums by group and by name, find the ranks that disagree with their group."""
    holders: dict[tuple[Hashable, str], dict[bytes, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, by_group in enumerate(checksums_by_rank):
        for group, checksums in by_group.items():
            for name, checksum in checksums.items():
                holders[group, name][checksum].append(rank)

    mismatches = []
    for (_, name), ranks_by_checksum in holders.items():
        if len(ranks_by_checksum) == 1:
            continue
        all_ranks = sorted(rank for ranks in ranks_by_checksum.values() for rank in ranks)
        majority = max(ranks_by_checksum.values(), key=len)
        if 2 * len(majority) <= len(all_ranks):
            majority = []
        mismatches.append(Mismatch(name, sorted(set(all_ranks) - set(majority)), majority))
    return mismatches
