"""Play rank 0 of a larger job in one process.

Device collectives go through torch's real NCCL process group. On the host, the other ranks answer as rank 0 does.
"""

import functools
import os
from unittest import mock

import torch.distributed as dist
from torch.distributed.tensor import DTensor, _utils

from llm.parallel.matrices import ShardedMatrixMap
from llm.parallel.ranks import Ranks


def play_rank_zero_of(world):
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world))
    if world == 1:
        return
    dist.init_process_group = functools.partial(
        dist.init_process_group, store=dist.HashStore(), rank=0, world_size=world
    )
    dist._verify_params_across_processes = lambda *arguments: None  # DDP compares shapes on the device

    def without_a_group(ranks):
        ranks.rank = ranks.local_rank = 0
        ranks.world_size = world

    Ranks.__init__ = without_a_group
    Ranks.all_gather = lambda ranks, value: [value] * world
    Ranks.gather_to_rank_zero = lambda ranks, value: [value]
    Ranks.sum = lambda ranks, values: [float(value) * world for value in values]
    _tell_muon_the_other_shards(world)


def _tell_muon_the_other_shards(world):
    """Muon asks every rank which block of each matrix it holds. That is the one answer that differs by rank."""
    initialize = ShardedMatrixMap.__init__

    def with_true_blocks(work, stacks, parallel_dims):
        blocks = [[_block_on(rank, tensor) for tensor, _ in stacks] for rank in range(world)]
        with mock.patch.object(Ranks, "all_gather", return_value=blocks):
            initialize(work, stacks, parallel_dims)

    ShardedMatrixMap.__init__ = with_true_blocks


def _block_on(rank, tensor):
    """The first row, first column, rows and columns that `rank` holds."""
    if not isinstance(tensor, DTensor):
        return (0, 0, *tensor.shape)
    mesh = tensor.device_mesh
    coordinate = []
    for axis, size in enumerate(mesh.shape):
        # Along an axis, ranks are evenly spaced from rank 0.
        spacing = dist.get_process_group_ranks(mesh.get_group(axis))[1] if size > 1 else 1
        coordinate.append(rank // spacing % size)
    if at_coordinate := getattr(_utils, "_compute_local_shape_and_global_offset", None):
        shape, offsets = at_coordinate(tensor.shape, mesh.shape, coordinate, tensor.placements)
    else:  # torch 2.7 asks the mesh
        with mock.patch.object(type(mesh), "get_coordinate", return_value=coordinate):
            shape, offsets = _utils.compute_local_shape_and_global_offset(tensor.shape, mesh, tensor.placements)
    return (*offsets, *shape)
