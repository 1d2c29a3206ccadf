"""The part of a tensor that this rank holds."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.tensor import DTensor


def local_shard(tensor: Tensor) -> Tensor:
    """A view, without gradient: writing to it changes the tensor."""
    if isinstance(tensor, DTensor):
        with torch.no_grad():  # a DTensor's own detach() goes through its slow dispatch
            tensor = tensor.to_local()
    return tensor.detach()


def shard_offsets(tensor: Tensor) -> tuple[int, ...]:
    """Where the local part starts in the whole."""
    if not isinstance(tensor, DTensor):
        return (0,) * tensor.ndim
    with unset_fake_temporarily():  # torch works out a strided shard's offset with tensors, which need values
        return tuple(tensor.__create_chunk_list__()[0].offsets)


def shard_slices(tensor: Tensor) -> tuple[slice, ...]:
    """The slices that cut the local part out of the whole."""
    return tuple(
        slice(start, start + size) for start, size in zip(shard_offsets(tensor), local_shard(tensor).shape, strict=True)
    )


@torch.no_grad()
def copy_from_full(tensor: Tensor, whole: Tensor) -> None:
    """Fill the local part from a whole value that every rank has."""
    local_shard(tensor).copy_(whole[shard_slices(tensor)])


def shard_replicas(tensor: Tensor, world: int, rank: int) -> tuple[int, int]:
    """How many ranks hold this rank's part, and which of them this one is."""
    if not isinstance(tensor, DTensor):
        return world, rank
    mesh, count, index = tensor.device_mesh, 1, 0
    for axis, placement in enumerate(tensor.placements):
        if placement.is_replicate():
            count, index = count * mesh.size(axis), index * mesh.size(axis) + mesh.get_local_rank(axis)
    return count, index
