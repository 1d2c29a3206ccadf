"""Turn a one-device network into this rank's share of it. The order matters: split, compile, recompute, shard."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from llm.compat.torch import fix_cpu_sharding
from llm.model.feed_forwards.backends import choose_backend
from llm.model.feed_forwards.moe import Experts
from llm.model.transformer import Transformer
from llm.parallel.blocks import compile_and_checkpoint
from llm.parallel.experts import apply_expert_parallel
from llm.parallel.mesh import ParallelDims
from llm.parallel.shards import local_shard, shard_slices
from llm.parallel.tensor import apply_tensor_parallel, check_tensor_parallel


def parallelize(net: Transformer, parallel_dims: ParallelDims, dtype: torch.dtype, compile: bool) -> None:
    """Take a network on the meta device and leave it on the real one, with its values not yet set.

    Replication without sharding is left to Composer, which wraps such a model in DDP.
    """
    config, split = parallel_dims.config, parallel_dims.config.tensor_degree > 1
    if split:
        check_tensor_parallel(net, config.tensor_degree, parallel_dims.mesh["shard"].size())
        apply_tensor_parallel(net, parallel_dims.mesh["tensor"])
    for module in _experts(net):
        module.backend = choose_backend(net.config, parallel_dims.device, dtype, config.expert_degree)[1]
        if parallel_dims.expert_mesh is not None:
            apply_expert_parallel(module, parallel_dims.expert_mesh["expert"], config.tensor_degree, compile)
    for layer, block in enumerate(net.blocks):
        compile_and_checkpoint(block, config.recompute_in(layer), compile, split)
    if parallel_dims.fsdp_enabled:
        _shard(net, parallel_dims, dtype)
    net.to_empty(device="cpu" if config.cpu_offload else parallel_dims.device)
    net.compute_device = parallel_dims.device
    for owner in net.modules():  # FSDP fetches offloaded parameters, and knows nothing of buffers
        for name, buffer in list(owner.named_buffers(recurse=False)):
            setattr(owner, name, buffer.to(parallel_dims.device))


def _experts(root: nn.Module) -> list[Experts]:
    return [module for module in root.modules() if isinstance(module, Experts)]


def _shard(net: Transformer, parallel_dims: ParallelDims, dtype: torch.dtype) -> None:
    config, shards = parallel_dims.config, parallel_dims.mesh["shard"].size()
    if parallel_dims.device.type == "cpu":
        fix_cpu_sharding()
    options: dict[str, Any] = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    }
    if config.cpu_offload:
        options["offload_policy"] = CPUOffloadPolicy(pin_memory=parallel_dims.device.type == "cuda")
    if parallel_dims.expert_mesh is not None:
        for module in _experts(net):
            mesh = _data_axes(parallel_dims.expert_mesh)
            fully_shard(module, mesh=mesh, reshard_after_forward=config.reshard_after_forward, **options)

    def side(parameter: nn.Parameter) -> Shard:
        """FSDP cannot cut unevenly a side that tensor parallelism has cut already."""
        cut = isinstance(parameter, DTensor) and parameter.placements[0] == Shard(0)
        return Shard(1 if cut and len(parameter) % (config.tensor_degree * shards) else 0)

    options |= {"mesh": _data_axes(parallel_dims.mesh), "shard_placement_fn": side}
    for block in net.blocks:
        # The last block is needed again at once, by the backward pass.
        fully_shard(
            block, reshard_after_forward=config.reshard_after_forward and block is not net.blocks[-1], **options
        )
    fully_shard(net, reshard_after_forward=False, **options)
    if config.prefetch_blocks:
        _prefetch(net, config.prefetch_blocks)


def _prefetch(net: Transformer, count: int) -> None:
    def units(blocks: Sequence[nn.Module]) -> list[FSDPModule]:
        return [module for block in blocks for module in block.modules() if isinstance(module, FSDPModule)]

    blocks: list[Any] = list(net.blocks)
    # Validation runs only the first head. Weights fetched for another would be used, stale, by the next step.
    always_run = blocks[: len(blocks) - net.head_spec.heads + 1]
    for layer, block in enumerate(blocks):
        block.set_modules_to_forward_prefetch(units(always_run[layer + 1 : layer + 1 + count]))
        block.set_modules_to_backward_prefetch(units(blocks[:layer][::-1][:count]))


def _data_axes(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def init_weights(net: Transformer, seed: int) -> None:
    """Fill this rank's shard of every parameter and buffer with its initial values."""
    for name, tensor in [*net.named_parameters(), *net.named_buffers()]:
        local_shard(tensor).copy_(net.initial_value(name, tensor.shape, shard_slices(tensor), seed))


def reshard(net: nn.Module) -> None:
    """A forward pass without a backward one leaves some parameters gathered; put the shards back."""
    for module in net.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
