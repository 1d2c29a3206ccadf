"""Where each rank stands."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from llm.compat.torch import use_blocking_nccl_calls
from llm.config.parallel import ParallelConfig
from llm.parallel.ranks import NO_TIMEOUT, Ranks


@dataclass(frozen=True)
class ParallelDims:
    config: ParallelConfig
    device: torch.device
    ranks: Ranks
    mesh: DeviceMesh  # (replicate, shard, tensor)
    expert_mesh: DeviceMesh | None  # the same ranks as (replicate, shard, expert)
    replica_group: dist.ProcessGroup | None  # the ranks that hold one copy of the model between them

    @property
    def dp_size(self) -> int:
        """How many ranks see different rows."""
        return self.ranks.world_size // self.config.tensor_degree

    @property
    def dp_rank(self) -> int:
        return self.ranks.rank // self.config.tensor_degree

    @property
    def is_tp_rank_zero(self) -> bool:
        """True on one of the ranks that share their rows."""
        return self.ranks.rank % self.config.tensor_degree == 0

    @property
    def fsdp_enabled(self) -> bool:
        return self.config.strategy != "ddp"

    def dp_sum(self, values: Sequence[float]) -> list[float]:
        """Over the ranks that see different rows. Those that share their rows must give the same values."""
        return self.ranks.sum([value if self.is_tp_rank_zero else 0 for value in values])

    def describe(self) -> str:
        world, (replicas, shards, _) = self.ranks.world_size, self.mesh.shape
        hardware = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else "CPU"
        how = {"ddp": "DDP" if world > 1 else "", "fsdp": "FSDP", "hybrid": f"{replicas} replicas of {shards} shards"}
        degrees = {"layers": self.config.tensor_degree, "experts": self.config.expert_degree}
        splits = [f"{what} over {degree} ranks" for what, degree in degrees.items() if degree > 1]
        return ", ".join(filter(None, [f"{world} x {hardware}", how[self.config.strategy], *splits]))


def init_distributed(config: ParallelConfig, device: torch.device) -> ParallelDims:
    """Meet the other ranks, as the launcher's environment describes them."""
    world = int(os.environ.get("WORLD_SIZE", 1))
    if world == 1:  # perhaps with no launcher; Composer and Streaming read these once torch.distributed is up
        os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1", LOCAL_RANK=os.environ.get("LOCAL_RANK", "0"))
    os.environ.setdefault("NODE_RANK", os.environ.get("GROUP_RANK", "0"))
    if not dist.is_initialized():
        _init_process_group(device, world)
    replicas, shards = config.degrees(world, int(os.environ.get("LOCAL_WORLD_SIZE", world)))
    return build_meshes(config, device, replicas, shards, Ranks())


def _init_process_group(device: torch.device, world: int) -> None:
    options: dict[str, Any] = {"timeout": NO_TIMEOUT}
    if world == 1:
        options.update(store=dist.HashStore(), rank=0, world_size=1)
    if device.type == "cuda":
        use_blocking_nccl_calls()
        # Without `device_id`, a barrier guesses this rank's GPU, and a wrong guess hangs.
        dist.init_process_group("nccl", device_id=device, **options)
    else:
        dist.init_process_group("gloo", **options)


def build_meshes(
    config: ParallelConfig, device: torch.device, replicas: int, shards: int, ranks: Ranks
) -> ParallelDims:
    tensor, experts = config.tensor_degree, config.expert_degree
    mesh = init_device_mesh(device.type, (replicas, shards, tensor), mesh_dim_names=("replicate", "shard", "tensor"))
    groups, expert_mesh, replica_group = mesh.get_all_groups(), None, mesh["shard"].get_group()
    if experts > 1 or tensor > 1:
        shape = replicas, shards * tensor // experts, experts
        expert_mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard", "expert"))
        groups += expert_mesh.get_all_groups()
    if tensor > 1:
        replica_group = init_device_mesh(device.type, (replicas, shards * tensor)).get_group(1)
    for group in [*groups, replica_group]:
        dist.distributed_c10d._set_pg_timeout(NO_TIMEOUT, group)  # a mesh's groups do not inherit it
    return ParallelDims(config, device, ranks, mesh, expert_mesh, replica_group)
