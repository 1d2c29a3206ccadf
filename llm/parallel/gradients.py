"""The global norm of sharded or replicated tensors, such as the gradients."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from llm.parallel.shards import local_shard, shard_replicas


def local_squared_norm(tensors: Sequence[Tensor], world_size: int, rank: int) -> Tensor:
    """This rank's term of the squared norm. Summed over all ranks, each element counts once, however replicated."""
    shards_by_replicas: dict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        num_replicas = shard_replicas(tensor, world_size, rank).number
        shards_by_replicas[num_replicas].append(local_shard(tensor))
    terms = [_squared_norm(shards) / num_replicas for num_replicas, shards in shards_by_replicas.items()]
    return torch.stack(terms).sum()


def _squared_norm(shards: list[Tensor]) -> Tensor:
    if shards[0].is_cpu:
        # A dot product is several times faster than the CPU's norm kernel, and loses less on long vectors.
        return torch.stack([torch.dot(shard.flatten(), shard.flatten()) for shard in shards]).sum()
    return torch.stack(torch._foreach_norm(shards)).square().sum()
