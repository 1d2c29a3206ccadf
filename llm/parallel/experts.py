"""Expert parallelism: each rank of a group holds some experts, and tokens travel to them and back."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from llm.model.feed_forwards.backends import Backend, ExpertWeights, megablocks_experts
from llm.model.feed_forwards.dispatch import Sorting, combine, dispatch, sort_by_expert
from llm.model.feed_forwards.moe import Experts
from llm.parallel.collectives import ScaleGradient


def apply_expert_parallel(experts: Experts, mesh: DeviceMesh, tensor_degree: int, compile: bool) -> None:
    """Shard the experts over the mesh, and wrap their back end in the exchange of tokens."""
    # The experts see the tokens of the whole group, and FSDP averages only over their other holders. Among those,
    # tensor-parallel ranks hold parts of the same sequences, and should have been summed.
    gradient_scale = tensor_degree / mesh.size()
    if mesh.size() == 1:
        experts.backend = _LocalExperts(experts.backend, gradient_scale)
        return
    for name, matrix in list(experts.named_parameters()):
        shard = distribute_tensor(matrix, mesh, [Shard(0)], src_data_rank=None)
        experts.register_parameter(name, nn.Parameter(shard))
    experts.backend = _Exchange(experts.backend, gradient_scale, mesh.get_group(), compile)


class _LocalExperts:
    """A back end whose weight gradients are scaled. Under tensor parallelism alone, no token changes its rank."""

    def __init__(self, backend: Backend, gradient_scale: float) -> None:
        self.backend = backend
        self.gradient_scale = gradient_scale

    def __call__(
        self, x: Tensor, weights: Tensor, choices: Tensor, matrices: ExpertWeights, host_ends: Tensor | None = None
    ) -> Tensor:
        matrices = matrices.map(lambda matrix: ScaleGradient.apply(matrix, self.gradient_scale))
        return self.backend(x, weights, choices, matrices, host_ends)


class _Exchange:
    """A back end that sends each token to the ranks of its experts, runs them there, and sums what comes back.

    The all-to-all needs its sizes on the host, which is the layer's one wait for the device. The exchange therefore
    stays out of the block's graph, and the stages between its collectives are compiled one by one.
    """

    def __init__(self, backend: Backend, gradient_scale: float, group: dist.ProcessGroup, compile: bool) -> None:
        self.local_experts = _LocalExperts(backend, gradient_scale)
        self.group = group
        self.compile = compile and backend is not megablocks_experts

    @torch.compiler.disable
    def __call__(
        self, x: Tensor, weights: Tensor, choices: Tensor, matrices: ExpertWeights, host_ends: Tensor | None = None
    ) -> Tensor:
        ranks = self.group.size()
        sorting, outgoing = self._stage(_count_assignments)(choices, matrices.experts)
        incoming = torch.empty_like(outgoing)
        dist.all_to_all_single(incoming, outgoing, group=self.group)
        copy = _HostCopy(torch.stack([outgoing, incoming]).view(2, ranks, -1))  # [direction, rank, its expert]
        rows, row_weights = self._stage(dispatch)(x, weights, sorting)  # the device does this during the host's wait

        counts = copy.wait()
        sent, received = counts.sum(dim=2).tolist()
        rows = _AllToAll.apply(_first(rows, sum(sent)), sent, received, self.group)
        row_weights = _AllToAll.apply(_first(row_weights, sum(sent)), sent, received, self.group)
        outputs = self._run_experts(rows, row_weights, incoming, counts[1].sum(dim=0).cumsum(dim=0), matrices)
        outputs = _AllToAll.apply(outputs, received, sent, self.group)
        if unsent := len(sorting.order) - len(outputs):  # padding and dropped assignments
            outputs = F.pad(outputs, (0, 0, 0, unsent))
        return self._stage(combine)(outputs, sorting)

    def _run_experts(
        self, rows: Tensor, weights: Tensor, incoming: Tensor, host_ends: Tensor, matrices: ExpertWeights
    ) -> Tensor:
        """The rows arrive sorted by their sender, then by expert. `incoming` counts them in that order."""
        matrices = matrices.map(_local_part)
        experts = torch.arange(len(incoming), device=rows.device) % matrices.experts
        choices = experts.repeat_interleave(incoming, output_size=len(rows))[:, None]
        if len(rows) < 2:  # the compiler would make a graph for each of these sizes
            return self.local_experts(rows, weights, choices, matrices, host_ends)
        for tensor in (rows, weights, choices):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return self._stage(_LocalExperts.__call__)(self.local_experts, rows, weights, choices, matrices, host_ends)

    def _stage(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Like the blocks, the stages are compiled for training only."""
        return _compiled(function) if self.compile and torch.is_grad_enabled() else function


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False, fullgraph=True)


def _count_assignments(choices: Tensor, experts: int) -> tuple[Sorting, Tensor]:
    sorting = sort_by_expert(choices, experts)
    return sorting, sorting.ends.diff(prepend=sorting.ends.new_zeros(1)).long()


def _local_part(matrix: Any) -> Tensor:
    return matrix.to_local()


def _first(rows: Tensor, count: int) -> Tensor:
    """Even a slice of everything would cost a copy in the backward pass."""
    return rows if count == len(rows) else rows[:count]


class _HostCopy:
    """A copy to the host that has been queued. Waiting for it does not wait for work that was queued later."""

    def __init__(self, tensor: Tensor) -> None:
        self._values = tensor.to("cpu", non_blocking=True)  # into pinned memory
        self._done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait(self) -> Tensor:
        if self._done is not None:
            self._done.synchronize()
        return self._values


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
