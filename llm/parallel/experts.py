"""Expert parallelism: each rank of a group holds some experts, and tokens travel to them and back."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from llm.model.backends import Matrices, combine, sort_by_expert
from llm.model.moe import Experts
from llm.parallel.axis import ScaleGradient


def spread_experts(experts: Experts, mesh: DeviceMesh, tensor_degree: int) -> None:
    at_home, group, ranks = experts.backend, mesh.get_group(), mesh.size()

    def own_part(matrix: Any) -> Tensor:
        # These experts see the tokens of the whole group, and FSDP averages only over their other holders.
        # Among those, ranks that hold stretches of the same rows should have been summed.
        return ScaleGradient.apply(matrix.to_local() if ranks > 1 else matrix, tensor_degree / ranks)

    if ranks == 1:
        experts.backend = lambda x, weights, choices, matrices: at_home(x, weights, choices, matrices.map(own_part))
        return
    for name, matrix in list(experts.named_parameters()):
        experts.register_parameter(name, nn.Parameter(distribute_tensor(matrix, mesh, [Shard(0)], src_data_rank=None)))

    @torch.compiler.disable  # the sizes of the exchange depend on the data
    def exchange(x: Tensor, weights: Tensor, choices: Tensor, matrices: Matrices) -> Tensor:
        order, ends = sort_by_expert(choices, matrices.experts)
        outgoing = ends.diff(prepend=ends.new_zeros(1))  # [rank, its expert], flattened
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=group)
        sent, received = torch.stack([outgoing, incoming]).view(2, ranks, -1).sum(dim=2).tolist()
        order = order[: sum(sent)]
        rows = _AllToAll.apply(x.index_select(0, order // choices.shape[1]), sent, received, group)
        own = torch.arange(matrices.experts, device=x.device) % (matrices.experts // ranks)
        local_choices = own.repeat_interleave(incoming, output_size=len(rows))[:, None]
        outputs = at_home(rows, rows.new_ones(len(rows), 1), local_choices, matrices.map(own_part))
        return combine(x, _AllToAll.apply(outputs, received, sent, group), weights, order)

    experts.backend = exchange


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
