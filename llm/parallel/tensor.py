"""Tensor and sequence parallelism (Korthikanti et al., arXiv 2205.05198).

Each layer becomes a subclass that gathers the sequence, runs the one-device code on its own heads, channels or ids,
and scatters the sum. Parameters are DTensors, so that FSDP and checkpoints know their parts; `with_local_parameters`
hands the layers plain tensors.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard, distribute_tensor

from llm.errors import UserError
from llm.model.context import Context, LayerCache
from llm.model.feed_forwards.dense import FeedForward
from llm.model.feed_forwards.moe import Experts, MixtureOfExperts
from llm.model.feed_forwards.router import Routing
from llm.model.layers import Embedding
from llm.model.mixers.attention import Attention
from llm.model.mixers.masks import Mask
from llm.model.mixers.spectral import Spectral
from llm.model.transformer import OutputLayer, Readout, Transformer
from llm.parallel.collectives import ScaleGradient, TensorParallelGroup

_BY_OUTPUT = {"q", "k", "v", "gate", "up", "inputs", "embedding", "output", "output_bias"}
_BY_INPUT = {"out", "down"}


class _Attention(Attention):
    axis: TensorParallelGroup

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        return self.axis.reduce_scatter_sequence(
            super().forward(self.axis.gather_sequence(x, context.length), context, cache)
        )


class _Spectral(Spectral):
    axis: TensorParallelGroup

    def forward(self, x: Tensor, context: Context, cache: LayerCache | None) -> Tensor:
        axis = self.axis
        own = super().forward(axis.gather_sequence(x, context.length), context, cache)
        return axis.reduce_scatter_sequence(
            F.pad(own, (axis.rank * own.shape[2], (axis.size - 1 - axis.rank) * own.shape[2]))
        )


class _FeedForward(FeedForward):
    axis: TensorParallelGroup

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, None]:
        return self.axis.reduce_scatter_sequence(
            super().forward(self.axis.gather_sequence(x, context.length), context)[0]
        ), None


class _Mixture(MixtureOfExperts):
    """The router sees whole rows, as balancing needs. The experts stay whole, and take this rank's tokens."""

    axis: TensorParallelGroup

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Routing]:
        axis, whole = self.axis, self.axis.gather_sequence(x, context.length)
        weights, choices, routing = self.router(whole, context.real, dropless=context.decoding)
        weights = axis.local_chunk(weights.unflatten(0, (len(x), -1))).flatten(0, 1)
        choices = axis.local_chunk(choices.unflatten(0, (len(x), -1)), fill=self.experts.count).flatten(0, 1)
        y = self.experts(x.flatten(0, 1), weights, choices).view_as(x)
        if self.shared is not None:
            y = y + axis.reduce_scatter_sequence(FeedForward.forward(self.shared, whole, context)[0])
        # Every rank adds the routers' terms to its loss, and their gradients are then summed.
        balance, z = (
            ScaleGradient.apply(routing.balance, 1 / axis.size),
            ScaleGradient.apply(routing.router_z, 1 / axis.size),
        )
        return y, Routing(balance, z, routing.entropy, routing.load, routing.dropped)


class _Embedding(Embedding):
    axis: TensorParallelGroup

    def forward(self, ids: Tensor) -> Tensor:
        own = ids - self.axis.rank * len(self.weight)
        inside = own.clamp(0, len(self.weight) - 1)
        return self.axis.reduce_scatter_sequence(super().forward(inside) * (own == inside)[..., None])


class _Positions(Embedding):
    axis: TensorParallelGroup

    def forward(self, ids: Tensor) -> Tensor:
        return super().forward(self.axis.local_chunk(ids[..., None])[..., 0])


class _Transformer(Transformer):
    axis: TensorParallelGroup

    def forward(self, tokens: Tensor, readout: Readout = OutputLayer.logits, **options: Any) -> Any:  # type: ignore[override]
        def on_whole_rows(layer: OutputLayer, hidden: Tensor) -> Any:
            return readout(layer._replace(vocab_shard=self.axis), self.axis.gather_sequence(hidden, tokens.shape[1]))

        outside = [child for child in self.children() if child is not self.blocks]
        return with_local_parameters(super().forward, outside)(tokens, on_whole_rows, **options)

    def _context(self, *arguments: Any) -> Context:  # type: ignore[override]
        context = super()._context(*arguments)
        return context._replace(masks={kind: self._own_heads(mask) for kind, mask in context.masks.items()})

    def _own_heads(self, mask: Mask) -> Mask:
        size, rank = self.axis.size, self.axis.rank
        if mask.slopes is not None:
            return mask._replace(slopes=mask.slopes.chunk(size)[rank])
        if mask.dense is not None and mask.dense.shape[1] > 1:
            return mask._replace(dense=mask.dense.chunk(size, dim=1)[rank])
        return mask


_SPLIT: dict[type, type] = {
    Attention: _Attention,
    Spectral: _Spectral,
    FeedForward: _FeedForward,
    MixtureOfExperts: _Mixture,
    Transformer: _Transformer,
}


def placement_of(name: str) -> Placement:
    owner, leaf = name.split(".")[-2:]
    if owner in _BY_OUTPUT:
        return Shard(0)
    return Shard(1) if leaf == "mix" or (owner in _BY_INPUT and leaf == "weight") else Replicate()


def check_tensor_parallel(net: Transformer, degree: int, shards: int) -> None:
    for name, parameter in net.named_parameters():
        placement = placement_of(name)
        if degree == 1 or ".experts." in name or not isinstance(placement, Shard):
            continue
        size, uneven = parameter.shape[placement.dim], None
        if size % degree:
            uneven = degree
        elif placement.dim == 0 and size % (degree * shards) and (parameter.ndim == 1 or parameter.shape[1] % shards):
            uneven = degree * shards
        if uneven:
            cure = "model.pad_vocab_to" if name.startswith(("embedding.", "output")) else "that width"
            raise UserError(
                f"parallelism.tensor_degree: {name} has a side of {size:,}, which does not divide among {uneven} "
                f"ranks. Make {cure} a multiple of {uneven}, or choose another layout."
            )


def apply_tensor_parallel(net: Transformer, mesh: DeviceMesh) -> None:
    axis = TensorParallelGroup(mesh)
    for path, module in net.named_modules():
        if isinstance(module, Experts):
            continue
        for leaf, whole in list(module.named_parameters(recurse=False)):
            part = distribute_tensor(whole, mesh, [placement_of(f"{path}.{leaf}")], src_data_rank=None)
            module.register_parameter(leaf, nn.Parameter(part))
        if kind := {"embedding": _Embedding, "positions": _Positions}.get(path) or _SPLIT.get(type(module)):
            module.__class__, module.axis = kind, axis  # type: ignore[assignment]


def with_local_parameters(forward: Callable[..., Any], roots: list[nn.Module]) -> Callable[..., Any]:
    """While the function runs, the modules hold their parameters' local parts, through which gradients flow."""
    slots: list[tuple[Any, str, bool]] = [
        (module._parameters, leaf, path.rpartition(".")[2] in _BY_INPUT and leaf == "bias")
        for root in roots
        for path, module in root.named_modules()
        for leaf, _ in module.named_parameters(recurse=False)
        if not isinstance(module, Experts)
    ]

    @functools.wraps(forward)
    def swapped(*arguments: Any, **options: Any) -> Any:
        held = [parameters[leaf] for parameters, leaf, _ in slots]
        try:
            for (parameters, leaf, added_by_all), whole in zip(slots, held, strict=True):
                own = whole.to_local(grad_placements=[Partial()] if whole.placements[0].is_replicate() else None)
                parameters[leaf] = own / whole.device_mesh.size() if added_by_all else own
            return forward(*arguments, **options)
        finally:
            for (parameters, leaf, _), whole in zip(slots, held, strict=True):
                parameters[leaf] = whole

    return swapped
