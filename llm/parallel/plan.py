"""Turn a one-device network into this rank's share of it. The order matters: experts, compile, recompute, shard."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

from llm import compat
from llm.model.backends import choose_backend
from llm.model.moe import Experts
from llm.model.transformer import Transformer
from llm.parallel.experts import spread_experts
from llm.parallel.local import assign
from llm.parallel.mesh import Layout


def parallelize(net: Transformer, layout: Layout, dtype: torch.dtype, compile: bool) -> None:
    """Take a network on the meta device and leave it on the real one, with its values not yet set.

    Replication without sharding is left to Composer, which wraps such a model in DDP.
    """
    experts = [module for module in net.modules() if isinstance(module, Experts)]
    for module in experts:
        module.backend = choose_backend(net.config, layout.device, dtype)[1]
        if layout.expert_mesh is not None:
            spread_experts(module, layout.expert_mesh["expert"])
    for block in net.blocks:
        _tune(block, layout.config.recompute == "full", compile)
    if layout.sharded:
        if layout.device.type == "cpu":
            compat.fix_cpu_sharding()
        mesh = _data_axes(layout.mesh)
        policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        if layout.expert_mesh is not None:
            for module in experts:
                fully_shard(module, mesh=_data_axes(layout.expert_mesh), mp_policy=policy)
        for block in net.blocks:
            # The last block is needed again at once, by the backward pass.
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=block is not net.blocks[-1])
        fully_shard(net, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    net.to_empty(device=layout.device)


def _data_axes(mesh: DeviceMesh) -> DeviceMesh:
    return mesh["replicate", "shard"] if mesh["replicate"].size() > 1 else mesh["shard"]


def initialize(net: Transformer, seed: int) -> None:
    for tensor, value in net.initial_values(seed):
        assign(tensor, value)


def reshard(net: nn.Module) -> None:
    """A forward pass without a backward one leaves some parameters gathered; put the shards back."""
    for module in net.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def _tune(block: nn.Module, recompute: bool, compile: bool) -> None:
    """Replace the block's `forward`, so that parameter names stay and FSDP's hooks stay out of the compiled graph."""
    plain: Callable[..., Any] = block.forward
    training = torch.compile(plain, dynamic=False) if compile else plain
    if recompute:
        # Outside the compiled graph: inside, one break, as at an exchange of tokens, would undo the compilation.
        training = functools.partial(checkpoint, training, use_reentrant=False)

    def forward(*inputs: Any) -> Any:
        # Validation and sampling change shapes and modes, and would each pay for a compilation.
        return training(*inputs) if torch.is_grad_enabled() else plain(*inputs)

    if recompute or compile:
        block.forward = forward  # type: ignore[method-assign]
