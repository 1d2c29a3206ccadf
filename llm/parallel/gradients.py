"""The gradient's global norm, on any layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from llm.parallel.shards import local_shard, shard_replicas


def local_squared_norm(tensors: Sequence[Tensor], world: int, rank: int) -> Tensor:
    """This rank's term of the squared norm: summed over all ranks, each element counts once."""
    by_copies: dict[int, list[Tensor]] = {}
    for tensor in tensors:
        by_copies.setdefault(shard_replicas(tensor, world, rank)[0], []).append(local_shard(tensor))
    return torch.stack([_squared_norm(parts) / count for count, parts in by_copies.items()]).sum()


def _squared_norm(parts: list[Tensor]) -> Tensor:
    if parts[0].is_cpu:
        # A dot product is several times faster than the CPU's norm kernel, and loses less on long vectors.
        return torch.stack([torch.dot(part.flatten(), part.flatten()) for part in parts]).sum()
    return torch.stack(torch._foreach_norm(parts)).square().sum()
