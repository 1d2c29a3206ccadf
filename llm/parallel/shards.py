"""This rank's shard of a tensor. Each function takes a DTensor or a plain tensor, which counts as replicated."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from llm.compat.torch import dtensor_offsets


class ShardReplicas(NamedTuple):
    """The ranks that hold the same shard as this one."""

    number: int
    position: int  # this rank's, among them


def local_shard(tensor: Tensor) -> Tensor:
    """This rank's shard as a detached view: writing to it changes the tensor."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():  # a DTensor's own detach() goes through its slow dispatch
            tensor = tensor.to_local()
    return tensor.detach()


def shard_offsets(tensor: Tensor) -> tuple[int, ...]:
    """Where this rank's shard starts in the full tensor."""
    if isinstance(tensor, DTensor):
        return dtensor_offsets(tensor)
    return (0,) * tensor.ndim


def shard_slices(tensor: Tensor) -> tuple[slice, ...]:
    """The slices that cut this rank's shard out of the full tensor."""
    offsets = shard_offsets(tensor)
    sizes = local_shard(tensor).shape
    return tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))


@torch.no_grad()
def copy_from_full(tensor: Tensor, full: Tensor) -> None:
    """Fill this rank's shard from a full tensor that every rank has."""
    local_shard(tensor).copy_(full[shard_slices(tensor)])


def shard_replicas(tensor: Tensor, world_size: int, rank: int) -> ShardReplicas:
    """How many ranks hold this rank's shard, and which of them this one is."""
    if not isinstance(tensor, DTensor):
        return ShardReplicas(world_size, rank)
    mesh = tensor.device_mesh
    number = 1
    position = 0
    for mesh_dim, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            number *= mesh.size(mesh_dim)
            position = position * mesh.size(mesh_dim) + mesh.get_local_rank(mesh_dim)
    return ShardReplicas(number, position)
